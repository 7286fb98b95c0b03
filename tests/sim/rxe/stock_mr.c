// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * The kernel's rxe_mr.c, unmodified. The functions that peer.c replaces are made weak, so that
 * calls within that file reach the replacements too, and keep their bodies under a second name.
 */
#include "peer.h"

#define X(name) __weak typeof(name) name;
RXE_REPLACED(X)
#undef X

#include <rxe_mr.c>

#define X(name) typeof(name) stock_##name __alias(name);
RXE_REPLACED(X)
#undef X
