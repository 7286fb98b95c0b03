#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
#
# Writes nv.symvers beside this script, for the given kernel or the running one.

exec make -C "$(dirname "$0")" gen_nv_symvers ${1:+"KVER=$1"}
