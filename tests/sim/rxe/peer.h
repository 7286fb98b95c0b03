/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The stock functions that peer.c replaces, under the names that stock_mr.c gives them. */
#ifndef NVSIM_RXE_PEER_H
#define NVSIM_RXE_PEER_H

#include <rxe.h>

#define RXE_REPLACED(X)			\
	X(rxe_mr_init_user)		\
	X(rxe_mr_cleanup)		\
	X(rxe_mr_copy)			\
	X(rxe_mr_do_atomic_op)		\
	X(rxe_mr_do_atomic_write)	\
	X(rxe_flush_pmem_iova)

#define X(name) typeof(name) stock_##name;
RXE_REPLACED(X)
#undef X

/* Kbuild makes rxe call this in place of ib_register_device(). */
typeof(ib_register_device) rxe_peer_register_device;

#endif
