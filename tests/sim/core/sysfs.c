// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* /sys/kernel/mm/memory_peers/NAME/version, which OFED has where the kernel exports mm_kobj. */
#include <linux/kobject.h>
#include <linux/slab.h>
#include <linux/sysfs.h>

#include "core.h"

#ifdef HAVE_MM_KOBJ
#define PARENT	mm_kobj
#else
#define PARENT	NULL
#endif

struct entry {
	struct kobject kobj;
	const char *version;
};

static struct kobject *directory;

static ssize_t version_show(struct kobject *kobj, struct kobj_attribute *attribute, char *buffer)
{
	return scnprintf(buffer, PAGE_SIZE, "%s\n", container_of(kobj, struct entry, kobj)->version);
}

static struct kobj_attribute version_attribute = __ATTR_RO(version);
static struct attribute *entry_attrs[] = { &version_attribute.attr, NULL };
ATTRIBUTE_GROUPS(entry);

static void entry_release(struct kobject *kobj)
{
	kfree(container_of(kobj, struct entry, kobj));
}

static struct kobj_type entry_type = {
	.release = entry_release,
	.sysfs_ops = &kobj_sysfs_ops,
	.default_groups = entry_groups,
};

/* After a failure the client must still be withdrawn. */
int client_publish(struct client *client)
{
	struct kernfs_node *twin;
	struct entry *entry;

	if (!PARENT)
		return 0;
	directory = directory ?: kobject_create_and_add("memory_peers", PARENT);
	if (!directory)
		return -ENOMEM;

	/* sysfs would refuse a second client of this name too, but with a stack dump. */
	twin = sysfs_get_dirent(directory->sd, client->ops->name);
	if (twin) {
		sysfs_put(twin);
		return -EEXIST;
	}

	entry = kzalloc(sizeof(*entry), GFP_KERNEL);
	if (!entry)
		return -ENOMEM;
	entry->version = client->ops->version;
	client->sysfs = &entry->kobj;
	return kobject_init_and_add(&entry->kobj, &entry_type, directory, "%s", client->ops->name);
}

void client_withdraw(struct client *client, bool last)
{
	kobject_put(client->sysfs);
	if (last) {
		kobject_put(directory);
		directory = NULL;
	}
}
