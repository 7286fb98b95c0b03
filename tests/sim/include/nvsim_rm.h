/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * The resource manager, as nv-p2p.c needs it. Functions return 0 or a negative errno, and take
 * the RM lock unless noted. A page table's address is the key of its pin.
 */
#ifndef NVSIM_RM_H
#define NVSIM_RM_H

#include <linux/device.h>

struct nvidia_p2p_page_table;

/* Whether a persistent pin of this range of the calling process could be tried. */
int nvsim_rm_check_persistent(u64 address, u64 length);

int nvsim_rm_pin(struct nvidia_p2p_page_table *table, u64 address, u64 length, bool persistent,
		 u64 *physical, u32 *entries);
int nvsim_rm_set_callback(struct nvidia_p2p_page_table *table, void (*callback)(void *data),
			  void *data);

/* Grows with each pin; takes no lock. */
u64 nvsim_rm_serial(void);

/* -ENOENT if the calling process has no such pin. @serial is as it was when the put began. */
int nvsim_rm_unpin(struct nvidia_p2p_page_table *table, u64 address, u64 serial);
int nvsim_rm_unpin_persistent(struct nvidia_p2p_page_table *table);

/* Replaces physical addresses with DMA addresses. Unmapping takes no lock. */
int nvsim_rm_map(struct device *dev, u64 *addresses, u32 count, size_t page_size);
void nvsim_rm_unmap(struct device *dev, u64 address, size_t page_size);

/* Gives a finished table the version and page size that the settings ask for; takes no lock. */
void nvsim_rm_relabel(struct nvidia_p2p_page_table *table);

/* Takes over a table that nv-p2p.c has leaked; NULL if none is left. */
struct nvidia_p2p_page_table *nvsim_rm_take_orphan(void);

#endif
