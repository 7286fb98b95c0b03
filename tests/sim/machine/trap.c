// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* /dev/nvsim: traps that pause, watch or fail a task at a named point. */
#include <linux/err.h>
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <linux/sched.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "machine.h"

static const struct {
	const char *name;
	bool fallible;
} points[] = {
#define X(id, name, fallible) { name, fallible },
	NVSIM_POINTS(X)
#undef X
};

static_assert(ARRAY_SIZE(points) <= 64);

/* Owned by its file and by the task that is parked in it. The fields are under traps_lock. */
struct trap {
	struct kref ref;
	struct list_head node;	/* in armed_traps while it can spring */
	struct nvsim_arm arm;
	u64 points;		/* a bit for each; 0 until it is armed */
	const char *hit;
	pid_t hit_tid;
	bool released;
	wait_queue_head_t changed;
};

static DEFINE_SPINLOCK(traps_lock);
static LIST_HEAD(armed_traps);

unsigned int nvsim_armed_traps;
EXPORT_SYMBOL(nvsim_armed_traps);

static void trap_destroy(struct kref *ref)
{
	kfree(container_of(ref, struct trap, ref));
}

static void disarm(struct trap *trap)
{
	if (list_empty(&trap->node))
		return;
	list_del_init(&trap->node);
	WRITE_ONCE(nvsim_armed_traps, nvsim_armed_traps - 1);
}

static bool springs(struct trap *trap, enum nvsim_point point)
{
	if (!(trap->points & BIT_ULL(point)) || (trap->arm.tid && trap->arm.tid != current->pid))
		return false;
	if (!trap->arm.skip)
		return true;
	trap->arm.skip--;
	return false;
}

int nvsim_spring_traps(enum nvsim_point point)
{
	struct trap *trap, *next, *pause = NULL;
	int err = 0;

	spin_lock(&traps_lock);
	list_for_each_entry_safe(trap, next, &armed_traps, node) {
		/* A second pause on one point is left for the next task. */
		if ((pause && trap->arm.action == NVSIM_PAUSE) || !springs(trap, point))
			continue;
		if (trap->arm.action == NVSIM_PAUSE) {
			pause = trap;
			kref_get(&trap->ref);
		} else if (trap->arm.action != NVSIM_WATCH) {
			err = -trap->arm.error;
		}
		if (trap->arm.action != NVSIM_FAIL_ALWAYS)
			disarm(trap);
		if (!trap->hit) {
			trap->hit_tid = current->pid;
			WRITE_ONCE(trap->hit, points[point].name);
			wake_up_all(&trap->changed);
		}
	}
	spin_unlock(&traps_lock);

	if (pause) {
		/* Idle, because a task that is being killed must park too, and is not hung. */
		wait_event_idle(pause->changed, READ_ONCE(pause->released));
		kref_put(&pause->ref, trap_destroy);
	}
	return err;
}
EXPORT_SYMBOL(nvsim_spring_traps);

static u64 matching_points(const char *pattern, bool fallible)
{
	size_t length = strcspn(pattern, "*");
	unsigned int i;
	u64 found = 0;

	for (i = 0; i < ARRAY_SIZE(points); i++)
		if (!strncmp(points[i].name, pattern, length) &&
		    (pattern[length] || !points[i].name[length]) &&
		    (points[i].fallible || !fallible))
			found |= BIT_ULL(i);
	return found;
}

static int trap_arm(struct trap *trap, const void __user *argument)
{
	struct nvsim_arm arm;
	bool fails;
	u64 found;
	int err = 0;

	if (copy_from_user(&arm, argument, sizeof(arm)))
		return -EFAULT;
	fails = arm.action == NVSIM_FAIL || arm.action == NVSIM_FAIL_ALWAYS;
	if (arm.point[NVSIM_NAME_MAX - 1] || arm.action > NVSIM_FAIL_ALWAYS ||
	    (fails && (!arm.error || arm.error > MAX_ERRNO)))
		return -EINVAL;
	found = matching_points(arm.point, fails);
	if (!found)
		return -ENOENT;

	spin_lock(&traps_lock);
	if (trap->points || trap->released) {
		err = -EBUSY;
	} else {
		trap->arm = arm;
		trap->points = found;
		list_add_tail(&trap->node, &armed_traps);
		WRITE_ONCE(nvsim_armed_traps, nvsim_armed_traps + 1);
	}
	spin_unlock(&traps_lock);
	return err;
}

static int trap_wait(struct trap *trap, void __user *argument)
{
	struct nvsim_wait wait;
	long left;

	if (copy_from_user(&wait, argument, sizeof(wait)))
		return -EFAULT;
	left = wait_event_interruptible_timeout(trap->changed, READ_ONCE(trap->hit),
						msecs_to_jiffies(wait.timeout_ms));
	if (left <= 0)
		return left ?: -ETIMEDOUT;

	spin_lock(&traps_lock);
	wait.tid = trap->hit_tid;
	strscpy(wait.point, trap->hit, sizeof(wait.point));
	spin_unlock(&traps_lock);
	return copy_to_user(argument, &wait, sizeof(wait)) ? -EFAULT : 0;
}

static void trap_release(struct trap *trap)
{
	spin_lock(&traps_lock);
	disarm(trap);
	WRITE_ONCE(trap->released, true);
	wake_up_all(&trap->changed);
	spin_unlock(&traps_lock);
}

static long trap_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	switch (command) {
	case NVSIM_ARM:
		return trap_arm(file->private_data, (void __user *)argument);
	case NVSIM_WAIT:
		return trap_wait(file->private_data, (void __user *)argument);
	case NVSIM_RELEASE:
		trap_release(file->private_data);
		return 0;
	default:
		return -ENOTTY;
	}
}

static __poll_t trap_poll(struct file *file, poll_table *table)
{
	struct trap *trap = file->private_data;

	poll_wait(file, &trap->changed, table);
	return READ_ONCE(trap->hit) ? EPOLLIN | EPOLLRDNORM : 0;
}

static int trap_open(struct inode *inode, struct file *file)
{
	struct trap *trap = kzalloc(sizeof(*trap), GFP_KERNEL);

	if (!trap)
		return -ENOMEM;
	kref_init(&trap->ref);
	INIT_LIST_HEAD(&trap->node);
	init_waitqueue_head(&trap->changed);
	file->private_data = trap;
	return 0;
}

static int trap_close(struct inode *inode, struct file *file)
{
	struct trap *trap = file->private_data;

	trap_release(trap);
	kref_put(&trap->ref, trap_destroy);
	return 0;
}

static const struct file_operations trap_operations = {
	.owner = THIS_MODULE,
	.open = trap_open,
	.release = trap_close,
	.unlocked_ioctl = trap_ioctl,
	.poll = trap_poll,
	.read = memory_read_bar,
	.llseek = default_llseek,
};

struct miscdevice trap_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "nvsim",
	.mode = 0666,
	.fops = &trap_operations,
};
