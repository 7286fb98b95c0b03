/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Inside nvidia.ko. p2p.c gives NVIDIA's functions these names, and exports.c wraps them. */
#ifndef NVSIM_DRIVER_H
#define NVSIM_DRIVER_H

#include <linux/pci.h>

#include "nv-p2p.h"
#include "nvsim.h"
#include "nvsim_rm.h"

typeof(nvidia_p2p_get_pages) vendor_get_pages;
typeof(nvidia_p2p_get_pages_persistent) vendor_get_pages_persistent;
typeof(nvidia_p2p_put_pages) vendor_put_pages;
typeof(nvidia_p2p_put_pages_persistent) vendor_put_pages_persistent;
typeof(nvidia_p2p_dma_map_pages) vendor_dma_map_pages;
typeof(nvidia_p2p_dma_unmap_pages) vendor_dma_unmap_pages;
typeof(nvidia_p2p_free_page_table) vendor_free_page_table;
typeof(nvidia_p2p_free_dma_mapping) vendor_free_dma_mapping;

int p2p_init(void);
void p2p_exit(void);

#endif
