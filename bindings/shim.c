// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

/*
 * What both flavours need from the kernel's macros and inline functions.
 *
 * Nothing here may use a GPL-only symbol: the kernel would then refuse to link
 * the portable flavour to NVIDIA's proprietary driver. That rules out
 * workqueues, sysfs, debugfs, RCU, ktime_get() and get_task_comm().
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/capability.h>
#include <linux/delay.h>
#include <linux/dma-mapping.h>
#include <linux/jiffies.h>
#include <linux/kthread.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/ratelimit.h>
#include <linux/scatterlist.h>
#include <linux/sched.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/wait.h>

#include "shim.h"

MODULE_VERSION(NVPM_VERSION);

/* The companion imports this, and so cannot be loaded alone. */
extern const char nv_peer_mem_version[];
const char nv_peer_mem_version[] = NVPM_VERSION;
EXPORT_SYMBOL(nv_peer_mem_version);

static int persistent_api_support = 1;
module_param(persistent_api_support, int, 0444);
MODULE_PARM_DESC(persistent_api_support,
		 "1: memory stays pinned until deregistration (default), 0: freeing it revokes the region");

static int peerdirect_support;
module_param(peerdirect_support, int, 0444);
MODULE_PARM_DESC(peerdirect_support, "0 or 1, as for nvidia-peermem; has no effect");

static int enable_dbg;
module_param(enable_dbg, int, 0644);
MODULE_PARM_DESC(enable_dbg, "Log registrations and revocations (default 0)");

int nvpm_persistent_api_support(void)
{
	return persistent_api_support;
}

int nvpm_peerdirect_support(void)
{
	return peerdirect_support;
}

bool nvpm_may_debug(void)
{
	static DEFINE_RATELIMIT_STATE(limit, DEFAULT_RATELIMIT_INTERVAL, DEFAULT_RATELIMIT_BURST);

	return READ_ONCE(enable_dbg) && __ratelimit(&limit);
}

bool nvpm_may_warn(void)
{
	static DEFINE_RATELIMIT_STATE(limit, 60 * HZ, 1);

	return __ratelimit(&limit);
}

bool nvpm_module_try_get(void)
{
	return try_module_get(THIS_MODULE);
}

void nvpm_module_get(void)
{
	__module_get(THIS_MODULE);
}

void nvpm_module_put(void)
{
	module_put(THIS_MODULE);
}

struct task_struct *nvpm_current(void)
{
	return current;
}

u32 nvpm_current_process(u8 name[16])
{
	/* A racing rename can only mix the two names. */
	memcpy(name, current->comm, 16);
	return current->tgid;
}

bool nvpm_is_admin(void)
{
	return capable(CAP_SYS_ADMIN);
}

u32 nvpm_cpu(void)
{
	return raw_smp_processor_id();
}

u64 nvpm_seconds(void)
{
	return get_jiffies_64() / HZ;
}

void nvpm_sleep_ms(u32 ms)
{
	msleep(ms);
}

static DECLARE_WAIT_QUEUE_HEAD(worker_queue);
static atomic_t worker_woken;

int nvpm_worker_start(int (*run)(void *), void *data, struct task_struct **worker)
{
	*worker = kthread_run(run, data, KBUILD_MODNAME);
	return PTR_ERR_OR_ZERO(*worker);
}

void nvpm_worker_stop(struct task_struct *worker)
{
	kthread_stop(worker);
}

bool nvpm_worker_wait(void)
{
	wait_event_idle(worker_queue, atomic_xchg(&worker_woken, 0) || kthread_should_stop());
	return !kthread_should_stop();
}

void nvpm_worker_wake(void)
{
	atomic_set(&worker_woken, 1);
	wake_up(&worker_queue);
}

struct pci_dev *nvpm_to_pci_dev(struct device *dev)
{
	return dev && dev_is_pci(dev) ? to_pci_dev(dev) : NULL;
}

bool nvpm_dma_map_resource(struct pci_dev *nic, u64 physical, u32 length, u64 *dma)
{
	*dma = dma_map_resource(&nic->dev, physical, length, DMA_BIDIRECTIONAL, 0);
	return !dma_mapping_error(&nic->dev, *dma);
}

void nvpm_dma_unmap_resource(struct pci_dev *nic, u64 dma, u32 length)
{
	dma_unmap_resource(&nic->dev, dma, length, DMA_BIDIRECTIONAL, 0);
}

struct scatterlist *nvpm_sg_alloc(u32 entries)
{
	struct scatterlist *list;

	list = kvmalloc_array(entries, sizeof(*list), GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (list)
		sg_init_table(list, entries);
	return list;
}

void nvpm_sg_free(struct scatterlist *list)
{
	kvfree(list);
}

void nvpm_sg_set(struct scatterlist *list, u32 index, u64 dma, u32 length)
{
	struct scatterlist *entry = &list[index];

	entry->length = length;
	sg_dma_address(entry) = dma;
	sg_dma_len(entry) = length;
}

void nvpm_sg_publish(struct sg_table *table, struct scatterlist *list, u32 entries)
{
	table->sgl = list;
	table->nents = entries;
	table->orig_nents = entries;
}

struct proc_dir_entry *nvpm_proc_mkdir(void)
{
	return proc_mkdir("driver/" KBUILD_MODNAME, NULL);
}

bool nvpm_proc_create(struct proc_dir_entry *dir, const char *name, u32 mode,
		      int (*show)(struct seq_file *, void *))
{
	return proc_create_single(name, mode, dir, show);
}

void nvpm_proc_remove(struct proc_dir_entry *dir)
{
	proc_remove(dir);
}

void nvpm_seq_line(struct seq_file *file, const u8 *text, size_t length)
{
	seq_write(file, text, length);
	seq_putc(file, '\n');
}
