/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* What the peer-memory core offers to a NIC: the direct harness, and rxe. */
#ifndef NVSIM_REGION_H
#define NVSIM_REGION_H

#include "nvsim_uapi.h"

struct peer_region;

/*
 * Offers a range to the clients and gives the NIC access to it; -EFAULT if none claims it.
 * @flags are those of NVSIM_REGISTER. @report may be NULL; it gets the client and its times.
 */
struct peer_region *peer_region_register(u64 address, u64 length, u32 flags,
					 struct nvsim_register *report);

/* Ends the region and drops the caller's reference. @ns may be NULL. */
void peer_region_deregister(struct peer_region *region, u64 *ns);

/* Moves data by DMA address; -EACCES once the region is fenced. Never sleeps. */
int peer_region_copy(struct peer_region *region, u64 offset, void *data, size_t length,
		     bool write);

#endif
