/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Stands in for the kernel headers when bindgen reads the vendor headers, whose
 * own #include lines are removed. They need only scalars and opaque pointers, and
 * libclang cannot parse the headers of every kernel that gcc can build.
 */
#ifndef NV_PEER_MEM_TYPES_H
#define NV_PEER_MEM_TYPES_H

typedef _Bool bool;
typedef unsigned long size_t;
typedef unsigned char u8, uint8_t;
typedef unsigned int u32, uint32_t;
typedef unsigned long long u64, uint64_t;

struct device;
struct sg_table;

#endif
