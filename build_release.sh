#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
#
# Runs build_module.sh for both package families in a fresh clone of GIT_URL (default: this
# checkout) at GIT_BRANCH (default: its head).

set -eu
clone=$(mktemp -d)
trap 'rm -rf "$clone"' EXIT
git clone --quiet -- "${GIT_URL:-$(dirname "$0")}" "$clone"
[ -z "${GIT_BRANCH:-}" ] || git -C "$clone" checkout --quiet "$GIT_BRANCH" --
"$clone/build_module.sh" deb rpm
