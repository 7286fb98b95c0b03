/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Stands in for the results of NVIDIA's compile probes. */
#define NV_MLNX_IB_PEER_MEM_SYMBOLS_PRESENT
