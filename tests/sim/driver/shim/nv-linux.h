/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Stands in for NVIDIA's header of this name: what nv-p2p.c expects from the rest of the driver. */
#ifndef NVSIM_NV_LINUX_H
#define NVSIM_NV_LINUX_H

#include <linux/semaphore.h>
#include <linux/slab.h>

#include "../driver.h"

typedef u8 NvU8;
typedef u32 NvU32;
typedef u64 NvU64;
typedef bool NvBool;
typedef void nvidia_stack_t;

typedef struct {
	struct {
		u64 limit;
	} addressable_range;
	struct device *dev;
} nv_dma_device_t;

/* A status is the RM's errno, so the two need no table. Those that it never gives are positive. */
typedef int NV_STATUS;

enum {
	NV_OK = 0,
	NV_ERR_GENERIC = -EIO,
	NV_ERR_NO_MEMORY = -ENOMEM,
	NV_ERR_INVALID_ARGUMENT = -EINVAL,
	NV_ERR_NOT_SUPPORTED = -ENOTSUPP,
	NV_ERR_OBJECT_NOT_FOUND = -ENOENT,
	NV_ERR_STATE_IN_USE = -EBUSY,
	NV_ERR_GPU_UUID_NOT_FOUND = -ENODEV,
	NV_ERR_INSUFFICIENT_RESOURCES = 1,
	NV_ERR_INVALID_OBJECT_HANDLE,
	NV_ERR_INVALID_STATE,
};

#define NV_TRUE				true
#define NV_FALSE			false
#define NV_API_CALL
#define NV_EXPORT_SYMBOL(name)		extern typeof(name) name
#define NV_INIT_MUTEX(lock)		sema_init(lock, 1)
#define NV_KMEM_CACHE_ALLOC(cache)	\
	(nvsim_point(AT_DRIVER_ALLOC) ? NULL : kmem_cache_alloc(cache, GFP_KERNEL))
#define NV_KMEM_CACHE_FREE(page, cache)	kmem_cache_free(cache, page)

/* These tell a page table's allocation from the others, for the recycle_tables setting. */
#define os_alloc_mem(out, size)	\
	p2p_alloc(out, size, __builtin_constant_p(size) && (size) == sizeof(struct nv_p2p_mem_info))
#define os_free_mem(memory)	\
	p2p_free(memory, __same_type(memory, (struct nv_p2p_mem_info *)NULL))
#define os_mem_copy			memcpy

/* The open driver has no stacks of its own, and the one GPU never goes away. */
#define nv_kmem_cache_alloc_stack(sp)	0
#define nv_kmem_cache_free_stack(sp)	((void)(sp))
#define nvidia_dev_get_uuid(uuid, sp)	0
#define nvidia_dev_put_uuid(uuid, sp)	((void)(uuid))

#define rm_p2p_get_gpu_info(sp, address, length, uuid, info)	\
	p2p_gpu_info(address, length, uuid)
#define rm_p2p_get_pages(sp, token, space, address, length, pages, wr, rd, entries, uuid, table) \
	p2p_pin(table, address, length, pages, wr, rd, entries, uuid)
#define rm_p2p_get_pages_persistent(sp, address, length, object, pages, entries, table, info) \
	((void)(info), nvsim_rm_pin(table, address, length, true, pages, entries))
#define rm_p2p_register_callback(sp, token, address, length, table, callback, data)	\
	nvsim_rm_set_callback(table, callback, data)
/* exports.c passes the RM's serial in place of the token, which clients leave 0. */
#define rm_p2p_put_pages(sp, token, space, address, table)	\
	nvsim_rm_unpin(table, address, token ?: U64_MAX)
#define rm_p2p_put_pages_persistent(sp, object, table)	\
	((void)READ_ONCE(object), nvsim_rm_unpin_persistent(table))
#define rm_p2p_dma_map_pages(sp, peer, uuid, page_size, count, addresses, private)	\
	(*(private) = NULL, nvsim_rm_map((peer)->dev, addresses, count, page_size))
#define nv_dma_unmap_peer(peer, pages, address)	\
	nvsim_rm_unmap((peer)->dev, address, (pages) * PAGE_SIZE)

/* Reached only on coherent and POWER9 systems, which are not simulated. */
#define _NV_IBMNPU_H_
#define _NV_RSYNC_H_
#define nv_dma_unmap_alloc(...)		NV_ERR_NOT_SUPPORTED
#define nv_register_rsync_driver(...)	(-ENOTSUPP)
#define nv_unregister_rsync_driver(...)	((void)0)
#define nv_get_ibmnpu_genreg_info(...)	NV_ERR_NOT_SUPPORTED
#define nv_get_ibmnpu_chip_id(nv)	((void)(nv), 0)
#define nv_ioremap_nocache(...)		NULL
#define nv_iounmap(...)			((void)0)
#define nv_linux_devices		NULL
#define NV_STATE_PTR(nvl)		(nvl)
#define LOCK_NV_LINUX_DEVICES()		((void)0)
#define UNLOCK_NV_LINUX_DEVICES()	((void)0)

typedef struct nv_linux_state {
	struct nv_linux_state *next;
	struct pci_dev *pci_dev;
} nv_linux_state_t, nv_state_t;

void nv_p2p_free_platform_data(void *data);

static int p2p_alloc(void **out, u64 size, bool is_table);
static void p2p_free(void *memory, bool is_table);
static int p2p_gpu_info(u64 address, u64 length, u8 **uuid);
static int p2p_pin(struct nvidia_p2p_page_table *table, u64 address, u64 length, u64 *physical,
		   u32 *write_mailboxes, u32 *read_mailboxes, u32 *entries, u8 **uuid);

#endif
