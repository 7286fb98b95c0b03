// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* Makes Soft-RoCE fall back to peer memory, which it then reaches only by DMA address. */
#include "nvsim.h"
#include "nvsim_region.h"
#include "peer.h"

/* An int in 6.12, an enum in 7.2. */
typedef typeof(stock_rxe_mr_do_atomic_write(NULL, 0, 0)) atomic_result;

/* Stands where an MR keeps its umem. A real one always names its device; this one is all zero. */
struct peer_umem {
	struct ib_umem umem;
	struct peer_region *region;
};

static bool pci_parent;
module_param(pci_parent, bool, 0444);
MODULE_PARM_DESC(pci_parent, "Show the RDMA device below the simulated NIC's PCI device");

static struct peer_umem *peer_of(struct rxe_mr *mr)
{
	if (!mr || !mr->umem || mr->umem->ibdev)
		return NULL;
	return container_of(mr->umem, struct peer_umem, umem);
}

int rxe_mr_init_user(struct rxe_dev *rxe, u64 start, u64 length, int access, struct rxe_mr *mr)
{
	struct peer_umem *peer;
	int err;

	err = stock_rxe_mr_init_user(rxe, start, length, access, mr);
	if (err != -EFAULT)
		return err;

	peer = kzalloc(sizeof(*peer), GFP_KERNEL);
	if (!peer)
		return -ENOMEM;
	peer->region = peer_region_register(start, length,
					    ib_access_writable(access) ? 0 : NVSIM_READ_ONLY, NULL);
	err = PTR_ERR_OR_ZERO(peer->region);
	if (err) {
		kfree(peer);
		return err;
	}

	mr->umem = &peer->umem;
	mr->ibmr.type = IB_MR_TYPE_USER;
	mr->state = RXE_MR_STATE_VALID;
	return 0;
}

void rxe_mr_cleanup(struct rxe_pool_elem *elem)
{
	struct rxe_mr *mr = container_of(elem, struct rxe_mr, elem);
	struct peer_umem *peer = peer_of(mr);

	if (peer) {
		mr->umem = NULL;
		peer_region_deregister(peer->region, NULL);
		kfree(peer);
	}
	stock_rxe_mr_cleanup(elem);
}

int rxe_mr_copy(struct rxe_mr *mr, u64 iova, void *data, unsigned int length,
		enum rxe_mr_copy_dir direction)
{
	struct peer_umem *peer = peer_of(mr);

	if (!peer || !length)
		return stock_rxe_mr_copy(mr, iova, data, length, direction);
	return peer_region_copy(peer->region, iova - mr->ibmr.iova, data, length,
				direction == RXE_TO_MR_OBJ);
}

/* Atomics and flushes work on struct page, which peer memory lacks. */

atomic_result rxe_mr_do_atomic_op(struct rxe_mr *mr, u64 iova, int opcode, u64 compare,
				  u64 operand, u64 *previous)
{
	if (peer_of(mr))
		return RESPST_ERR_UNSUPPORTED_OPCODE;
	return stock_rxe_mr_do_atomic_op(mr, iova, opcode, compare, operand, previous);
}

atomic_result rxe_mr_do_atomic_write(struct rxe_mr *mr, u64 iova, u64 value)
{
	if (peer_of(mr))
		return RESPST_ERR_UNSUPPORTED_OPCODE;
	return stock_rxe_mr_do_atomic_write(mr, iova, value);
}

int rxe_flush_pmem_iova(struct rxe_mr *mr, u64 iova, unsigned int length)
{
	return peer_of(mr) ? -EFAULT : stock_rxe_flush_pmem_iova(mr, iova, length);
}

int rxe_peer_register_device(struct ib_device *device, const char *name, struct device *dma_device)
{
	if (pci_parent)
		device->dev.parent = nvsim_nic();
	return ib_register_device(device, name, dma_device);
}
