// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * G2, OFED 5.1 to 5.4-2, and G3, its successor and Ubuntu's: a mapping lock for each region. G3
 * trims the scatterlist, and leaves unmapping to a client that sets PEER_MEM_INVALIDATE_UNMAPS.
 */
#include "core.h"

/*
 * A client takes the RM lock under the mapping lock, and the mapping lock, here, under the RM
 * lock. Only its state keeps the two apart, which lockdep cannot see: hence a class of its own.
 */
#define LOCKED_BY_INVALIDATION	SINGLE_DEPTH_NESTING

static void unmap(struct peer_region *region)
{
	table_untrim(region);
	client_dma_unmap(region);
	client_put_pages(region);
	memset(&region->sg, 0, sizeof(region->sg));
}

/* Entered with the mapping lock, which it drops. */
static void tear_down(struct peer_region *region)
{
	bool was_mapped = region->mapped;

	region->mapped = false;
	if (was_mapped && !region->client_unmaps)
		unmap(region);
	mutex_unlock(&region->mapping_lock);
	if (was_mapped && region->client_unmaps)
		unmap(region);

	ticket_destroy(region);
	client_release(region->client, region->context, region->ns);
	WRITE_ONCE(region->released, true);
}

static int start(struct peer_region *region, bool g3)
{
	unsigned long page_size = 0;
	int separate_nmap = 0, err;
	int *nmap = g3 ? (int *)&region->sg.nents : &separate_nmap;

	region->client_unmaps = g3 && client_has_flag(region->client);
	mutex_lock(&region->mapping_lock);
	err = ticket_create(region, 0) ?: client_get_pages(region, NULL);
	if (err)
		goto fail;

	if (!g3)
		page_size = client_page_size(region);
	err = client_dma_map(region, nmap);
	if (err) {
		client_put_pages(region);
		goto fail;
	}
	if (g3)
		page_size = client_page_size(region);
	region->mapped = true;

	err = table_load(region, *nmap, page_size, g3);
	if (err)
		goto fail;
	table_enable(region);
	mutex_unlock(&region->mapping_lock);
	return 0;

fail:
	tear_down(region);
	return err;
}

static int g2_start(struct peer_region *region)
{
	return start(region, false);
}

static int g3_start(struct peer_region *region)
{
	return start(region, true);
}

static void stop(struct peer_region *region)
{
	table_fence(region);
	nvsim_point(AT_CORE_DEREGISTER);
	core_lock(&region->mapping_lock, 0);
	tear_down(region);
}

static void invalidate(struct client *client, u64 ticket)
{
	struct peer_region *region = ticket_find(client, ticket);

	if (!region)
		return;
	nvsim_point(AT_CORE_INVALIDATE_FOUND);
	core_lock(&region->mapping_lock, LOCKED_BY_INVALIDATION);
	nvsim_point(AT_CORE_INVALIDATE_LOCKED);
	/* Here OFED follows the region's pointer to its client, which it clears after release. */
	if (region->generation == &generation_3 && READ_ONCE(region->released))
		nvsim_count(misuse_early_release, 1);
	if (region->mapped) {
		table_fence(region);
		region->mapped = false;
		if (region->client_unmaps) {
			table_untrim(region);
			memset(&region->sg, 0, sizeof(region->sg));
		} else {
			unmap(region);
		}
	}
	mutex_unlock(&region->mapping_lock);
	region_put(region);
}

const struct generation generation_2 = {
	.start = g2_start,
	.stop = stop,
	.invalidate = invalidate,
};

const struct generation generation_3 = {
	.start = g3_start,
	.stop = stop,
	.invalidate = invalidate,
};
