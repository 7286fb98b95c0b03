/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Stands in for NVIDIA's header of this name; nv-linux.h has all that nv-p2p.c needs. */
