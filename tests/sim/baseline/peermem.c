// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* NVIDIA's client, unmodified. */
#include <nvidia-peermem.c>
