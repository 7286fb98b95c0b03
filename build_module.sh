#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
#
# Makes the source package for this distribution, under the name that version 1's automation
# expects: /tmp/nvidia-peer-memory_VERSION.orig.tar.gz or a source rpm in /tmp.
# `make deb` and `make rpm` are the direct ways.
#
# usage: build_module.sh [deb] [rpm]

set -eu
cd "$(dirname "$0")"
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
out=${TMPDIR:-/tmp}

if [ $# = 0 ]; then
	if [ -f /etc/debian_version ]; then set -- deb; else set -- rpm; fi
fi

work=$(mktemp -d "$out/nv_peer_mem.XXXXXX")
trap 'rm -rf "$work"' EXIT
for family; do
	case $family in
	deb)
		make dist
		file=nvidia-peer-memory_$version.orig.tar.gz
		tar -xf "dist/nvidia_peer_memory-$version.tar.gz" -C "$work"
		mv "$work/nvidia_peer_memory-$version" "$work/nvidia-peer-memory-$version"
		tar -czf "$work/$file" -C "$work" "nvidia-peer-memory-$version"
		next="unpack it and run dpkg-buildpackage -us -uc"
		;;
	rpm)
		make rpm
		file=nvidia_peer_memory-$version-${_release:-1}.src.rpm
		cp "dist/$file" "$work"
		next="run rpmbuild --rebuild on it"
		;;
	*) echo "usage: $0 [deb] [rpm]" >&2 && exit 2 ;;
	esac
	mv -T "$work/$file" "$out/$file"
	printf 'Built: %s\nNext, %s.\n' "$out/$file" "$next"
done
