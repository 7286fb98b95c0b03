// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* The clients: their registration, their tickets, and each call into them. */
#include <linux/module.h>
#include <linux/slab.h>

#include "core.h"

static DEFINE_MUTEX(clients_lock);
static LIST_HEAD(clients);

static int invalidate(void *handle, u64 ticket)
{
	nvsim_point(AT_CORE_INVALIDATE);
	nvsim_count(invalidations, 1);
	current_generation()->invalidate(handle, ticket);
	nvsim_point(AT_CORE_INVALIDATE_DONE);
	return 0;
}

void *ib_register_peer_memory_client(const struct peer_memory_client *ops,
				     invalidate_peer_memory *invalidate_callback)
{
	struct client *client;
	int err;

	if (!ops->acquire || !ops->get_pages || !ops->dma_map || !ops->dma_unmap ||
	    !ops->put_pages || !ops->get_page_size)
		return NULL;
	if (nvsim_point(AT_CORE_REGISTER) || !strcmp(ops->name, nvsim_settings.refuse_client))
		return NULL;
	client = kzalloc(sizeof(*client), GFP_KERNEL);
	if (!client)
		return NULL;

	client->ops = ops;
	scnprintf(client->label, sizeof(client->label), "%s/%s", ops->name, ops->version);
	refcount_set(&client->users, 1);
	init_completion(&client->unused);
	xa_init_flags(&client->tickets, XA_FLAGS_ALLOC);
	mutex_init(&client->ticket_lock);
	if (invalidate_callback) {
		*invalidate_callback = invalidate;
		client->revokes = true;
	}

	mutex_lock(&clients_lock);
	err = client_publish(client);
	if (err)
		client_withdraw(client, list_empty(&clients));
	else
		list_add_tail(&client->node, &clients);
	mutex_unlock(&clients_lock);
	if (err) {
		kfree(client);
		return NULL;
	}

	nvsim_count(clients, 1);
	nvsim_point(AT_CORE_REGISTER_DONE);
	return client;
}
EXPORT_SYMBOL(ib_register_peer_memory_client);

static void client_put(struct client *client)
{
	if (refcount_dec_and_test(&client->users))
		complete(&client->unused);
}

void ib_unregister_peer_memory_client(void *handle)
{
	struct client *client = handle;

	nvsim_point(AT_CORE_UNREGISTER);
	mutex_lock(&clients_lock);
	list_del(&client->node);
	mutex_unlock(&clients_lock);

	nvsim_point(AT_CORE_UNREGISTER_WAIT);
	client_put(client);
	wait_for_completion(&client->unused);

	/* The name is taken until its last region has gone. */
	mutex_lock(&clients_lock);
	client_withdraw(client, list_empty(&clients));
	mutex_unlock(&clients_lock);
	xa_destroy(&client->tickets);
	kfree(client);
	nvsim_count(clients, -1);
}
EXPORT_SYMBOL(ib_unregister_peer_memory_client);

/* G3 trusts the extension only if the last byte of the version announces it. */
bool client_has_flag(const struct client *client)
{
	const struct peer_memory_client_ex *extended = (const void *)client->ops;

	if (nvsim_settings.force_flag)
		return true;
	return client->ops->version[IB_PEER_MEMORY_VER_MAX - 1] &&
	       extended->ex_size >= offsetofend(struct peer_memory_client_ex, flags) &&
	       (extended->flags & PEER_MEM_INVALIDATE_UNMAPS);
}

static bool is_eligible(const struct client *client, u32 flags)
{
	if (client->revokes && ((flags & NVSIM_NO_INVALIDATION) || nvsim_settings.skip_revoking))
		return false;
	if (!strstarts(client->label, nvsim_settings.only_client))
		return false;
	/*
	 * G1's structure is longer, and a client that sets its next pointer is a private one. The
	 * read is hidden from KASAN, whose report would end every run with a shorter client.
	 */
	return current_generation() != &generation_1 ||
	       !READ_ONCE_NOCHECK(*(const unsigned long *)(client->ops + 1));
}

/* Returns the first client that claims the range, or NULL. Errors count as "not mine". */
struct client *client_acquire(u64 address, u64 length, u32 flags, void **context, u64 *ns)
{
	struct client *client, *owner = NULL;
	int claimed;

	mutex_lock(&clients_lock);
	list_for_each_entry(client, &clients, node) {
		if (!is_eligible(client, flags))
			continue;
		nvsim_point(AT_CORE_ACQUIRE);
		timed(ns, ACQUIRE,
		      claimed = client->ops->acquire(address, length, NULL, NULL, context));
		nvsim_point(AT_CORE_ACQUIRE_DONE);
		if (claimed > 0) {
			refcount_inc(&client->users);
			owner = client;
			break;
		}
	}
	mutex_unlock(&clients_lock);
	return owner;
}

void client_release(struct client *client, void *context, u64 *ns)
{
	nvsim_point(AT_CORE_RELEASE);
	if (client->ops->release)
		timed(ns, RELEASE, client->ops->release(context));
	nvsim_point(AT_CORE_RELEASE_DONE);
	client_put(client);
}

int ticket_create(struct peer_region *region, u32 lowest)
{
	struct client *client = region->client;
	int err;

	if (!client->revokes)
		return 0;
	err = nvsim_point(AT_CORE_TICKET) ?:
	      xa_alloc_cyclic(&client->tickets, &region->ticket, region,
			      XA_LIMIT(lowest, NO_TICKET - 1), &client->next_ticket, GFP_KERNEL);
	if (err >= 0)
		return 0;
	region->ticket = NO_TICKET;
	return err;
}

void ticket_destroy(struct peer_region *region)
{
	if (region->ticket != NO_TICKET)
		xa_erase(&region->client->tickets, region->ticket);
}

/* Returns a reference to the ticket's region, or NULL. */
struct peer_region *ticket_find(struct client *client, u64 ticket)
{
	struct peer_region *region;

	xa_lock(&client->tickets);
	region = xa_load(&client->tickets, ticket);
	if (region)
		kref_get(&region->ref);
	xa_unlock(&client->tickets);
	return region;
}

/* OFED always asks for writable pages, and sets `force` for a region that is not. */
int client_get_pages(struct peer_region *region, struct sg_table *sg)
{
	int err;

	nvsim_point(AT_CORE_GET_PAGES);
	timed(region->ns, GET_PAGES,
	      err = region->client->ops->get_pages(region->address, region->length, 1,
						   region->read_only, sg, region->context,
						   region->ticket));
	return err;
}

int client_dma_map(struct peer_region *region, int *nmap)
{
	int err;

	nvsim_point(AT_CORE_DMA_MAP);
	timed(region->ns, DMA_MAP,
	      err = region->client->ops->dma_map(&region->sg, region->context, region->device, 0,
						 nmap));
	if (!err) {
		nvsim_count(total_regions, 1);
		nvsim_count(total_region_bytes, region->length);
	}
	return err;
}

unsigned long client_page_size(struct peer_region *region)
{
	unsigned long size;

	timed(region->ns, GET_PAGE_SIZE, size = region->client->ops->get_page_size(region->context));
	return size;
}

void client_dma_unmap(struct peer_region *region)
{
	nvsim_point(AT_CORE_DMA_UNMAP);
	timed(region->ns, DMA_UNMAP,
	      region->client->ops->dma_unmap(&region->sg, region->context, region->device));
}

void client_put_pages(struct peer_region *region)
{
	nvsim_point(AT_CORE_PUT_PAGES);
	timed(region->ns, PUT_PAGES, region->client->ops->put_pages(&region->sg, region->context));
}
