// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* The driver's exports: NVIDIA's functions between two trap points. */
#include <linux/export.h>

#include "driver.h"

#ifdef NVSIM_PROPRIETARY
#define DRIVER_EXPORT	EXPORT_SYMBOL
#else
#define DRIVER_EXPORT	EXPORT_SYMBOL_GPL
#endif

static int enter(enum nvsim_point point)
{
	might_sleep();
	nvsim_count(driver_calls, 1);
	return nvsim_point(point);
}

static int leave(enum nvsim_point point, int err)
{
	nvsim_point(point);
	return err;
}

int nvidia_p2p_get_pages(uint64_t token, uint32_t space, uint64_t address, uint64_t length,
			 struct nvidia_p2p_page_table **table, void (*callback)(void *data),
			 void *data)
{
	int err = enter(AT_GET_PAGES) ?:
		  vendor_get_pages(token, space, address, length, table, callback, data);

	return leave(AT_GET_PAGES_DONE, err);
}
DRIVER_EXPORT(nvidia_p2p_get_pages);

int nvidia_p2p_get_pages_persistent(uint64_t address, uint64_t length,
				    struct nvidia_p2p_page_table **table, uint32_t flags)
{
	int err = enter(AT_GET_PERSISTENT) ?:
		  vendor_get_pages_persistent(address, length, table, flags);

	if (!err)
		nvsim_rm_relabel(*table);
	return leave(AT_GET_PERSISTENT_DONE, err);
}
DRIVER_EXPORT(nvidia_p2p_get_pages_persistent);

int nvidia_p2p_put_pages(uint64_t token, uint32_t space, uint64_t address,
			 struct nvidia_p2p_page_table *table)
{
	/* A pin made from here on cannot be the one that the caller means. */
	u64 serial = nvsim_rm_serial();
	int err = enter(AT_PUT_PAGES) ?: vendor_put_pages(serial, space, address, table);

	return leave(AT_PUT_PAGES_DONE, err);
}
DRIVER_EXPORT(nvidia_p2p_put_pages);

int nvidia_p2p_put_pages_persistent(uint64_t address, struct nvidia_p2p_page_table *table,
				    uint32_t flags)
{
	int err = enter(AT_PUT_PERSISTENT) ?: vendor_put_pages_persistent(address, table, flags);

	return leave(AT_PUT_PERSISTENT_DONE, err);
}
DRIVER_EXPORT(nvidia_p2p_put_pages_persistent);

int nvidia_p2p_dma_map_pages(struct pci_dev *peer, struct nvidia_p2p_page_table *table,
			     struct nvidia_p2p_dma_mapping **mapping)
{
	int err = enter(AT_DMA_MAP) ?: vendor_dma_map_pages(peer, table, mapping);

	if (!err && nvsim_settings.mapping_version)
		(*mapping)->version = nvsim_settings.mapping_version;
	return leave(AT_DMA_MAP_DONE, err);
}
DRIVER_EXPORT(nvidia_p2p_dma_map_pages);

int nvidia_p2p_dma_unmap_pages(struct pci_dev *peer, struct nvidia_p2p_page_table *table,
			       struct nvidia_p2p_dma_mapping *mapping)
{
	enter(AT_DMA_UNMAP);
	return leave(AT_DMA_UNMAP_DONE, vendor_dma_unmap_pages(peer, table, mapping));
}
DRIVER_EXPORT(nvidia_p2p_dma_unmap_pages);

int nvidia_p2p_free_page_table(struct nvidia_p2p_page_table *table)
{
	return vendor_free_page_table(table);
}
DRIVER_EXPORT(nvidia_p2p_free_page_table);

int nvidia_p2p_free_dma_mapping(struct nvidia_p2p_dma_mapping *mapping)
{
	return vendor_free_dma_mapping(mapping);
}
DRIVER_EXPORT(nvidia_p2p_free_dma_mapping);
