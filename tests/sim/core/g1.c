// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * G1, OFED 4.0 to 5.0: no lock over the client's calls. An invalidation holds the client's
 * ticket lock and tears the whole region down itself, release included.
 */
#include "core.h"

static void drop_ticket(struct peer_region *region, bool locked)
{
	if (!locked)
		core_lock(&region->client->ticket_lock, 0);
	ticket_destroy(region);
	if (!locked)
		mutex_unlock(&region->client->ticket_lock);
	complete_all(&region->ticket_gone);
}

static void tear_down(struct peer_region *region, bool locked)
{
	drop_ticket(region, locked);
	client_dma_unmap(region);
	client_put_pages(region);
	client_release(region->client, region->context, region->ns);
}

static void core_wait(struct completion *completion)
{
	if (!completion_done(completion))
		nvsim_point(AT_CORE_BLOCKED);
	wait_for_completion(completion);
}

static int arm(struct peer_region *region)
{
	core_lock(&region->client->ticket_lock, 0);
	region->armed = !region->invalidated_early;
	mutex_unlock(&region->client->ticket_lock);
	return region->armed ? 0 : -EINVAL;
}

static int g1_start(struct peer_region *region)
{
	unsigned long page_size;
	int nmap = 0, err;

	core_lock(&region->client->ticket_lock, 0);
	err = ticket_create(region, 1);
	mutex_unlock(&region->client->ticket_lock);
	if (err)
		goto release;

	err = client_get_pages(region, &region->sg);
	if (err)
		goto release;
	page_size = client_page_size(region);
	err = client_dma_map(region, &nmap);
	if (err) {
		client_put_pages(region);
		goto release;
	}

	/* OFED arms before the MR can fail, and then uses it after freeing it. */
	err = table_load(region, nmap, page_size, false) ?: arm(region);
	if (err) {
		tear_down(region, false);
		return err;
	}
	table_enable(region);
	complete_all(&region->ready);
	return 0;

release:
	drop_ticket(region, false);
	client_release(region->client, region->context, region->ns);
	return err;
}

static bool claim(struct peer_region *region)
{
	return atomic_inc_return(&region->claims) == 1;
}

static void g1_stop(struct peer_region *region)
{
	bool mine = claim(region);

	table_fence(region);
	nvsim_point(AT_CORE_DEREGISTER);
	if (mine)
		tear_down(region, false);
	else
		core_wait(&region->invalidated);
}

/* Returns whether a deregistration has the region, so that the caller must wait for it. */
static bool revoke(struct peer_region *region)
{
	if (!region->armed) {
		region->invalidated_early = true;
		return false;
	}
	core_wait(&region->ready);
	if (!claim(region))
		return true;

	nvsim_point(AT_CORE_INVALIDATE_LOCKED);
	table_fence(region);
	tear_down(region, true);
	complete_all(&region->invalidated);
	return false;
}

static void g1_invalidate(struct client *client, u64 ticket)
{
	struct peer_region *region;
	bool must_wait;

	core_lock(&client->ticket_lock, 0);
	region = ticket_find(client, ticket);
	must_wait = region && revoke(region);
	mutex_unlock(&client->ticket_lock);

	if (must_wait)
		core_wait(&region->ticket_gone);
	if (region)
		region_put(region);
}

const struct generation generation_1 = {
	.start = g1_start,
	.stop = g1_stop,
	.invalidate = g1_invalidate,
};
