# SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
#
# The top Makefile runs this in a copy of the sources, and sets:
#
#   FLAVOUR      rfl or portable
#   NV_P2P_H     the NVIDIA driver's nv-p2p.h
#   PEER_MEM_H   the RDMA core's peer_mem.h
#   CACHE_DIR    optional: where the portable flavour keeps Rust's `core` between builds

RUSTC ?= rustc
BINDGEN ?= bindgen

export NVPM_VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' $(src)/Cargo.toml)
export NVPM_BINDINGS := $(abspath $(obj)/bindings/generated.rs)

# The companion is installed as nv_peer_mem_alias.ko.
obj-m := nv_peer_mem.o nvidia_peermem.o
nvidia_peermem-y := bindings/nv_peer_mem_alias.o
nv_peer_mem-y := bindings/shim.o
ccflags-y := -DNVPM_VERSION='"$(NVPM_VERSION)"'

# With these, Clippy rejects every way to panic.
nvpm_lints := $(addprefix -Wclippy::,arithmetic_side_effects expect_used indexing_slicing panic \
	string_slice todo unimplemented unreachable unwrap_used undocumented_unsafe_blocks) \
	$(if $(filter 1,$(CLIPPY)),-Dwarnings)

ifeq ($(FLAVOUR),rfl)
nv_peer_mem-y += src/rfl.o
rustflags-y := $(nvpm_lints)
$(obj)/src/rfl.o: $(obj)/bindings/generated.rs $(src)/Cargo.toml
else
include $(src)/src/portable/Kbuild.include
endif

# See bindings/types.h for why the #include lines go.
quiet_cmd_nvpm_vendor = GEN     $@
      cmd_nvpm_vendor = sed '/^[[:space:]]*\#[[:space:]]*include/d' $(NV_P2P_H) $(PEER_MEM_H) > $@

$(obj)/bindings/vendor.h: $(NV_P2P_H) $(PEER_MEM_H) FORCE
	$(call if_changed,nvpm_vendor)

# Debian 12 has bindgen 0.60, from before these two changed.
nvpm_bindgen_help = $(shell $(BINDGEN) --help)
nvpm_bindgen_flags = $(filter --size_t-is-usize,$(nvpm_bindgen_help)) \
	$(if $(filter --formatter,$(nvpm_bindgen_help)),--formatter none,--no-rustfmt-bindings)

quiet_cmd_nvpm_bindgen = BINDGEN $@
      cmd_nvpm_bindgen = $(BINDGEN) $< -o $@ --use-core --ctypes-prefix self::ffi \
	--no-doc-comments --no-derive-debug $(nvpm_bindgen_flags) \
	--allowlist-function 'nvpm_.*|nvidia_p2p_.*|ib_(un)?register_peer_memory_client' \
	--allowlist-var 'NVPM_.*' -- -nostdinc -std=gnu11 -I$(obj)/bindings

$(obj)/bindings/generated.rs: $(addprefix $(src)/bindings/,bindings.h shim.h types.h) \
		$(obj)/bindings/vendor.h FORCE
	$(call if_changed,nvpm_bindgen)

targets += bindings/vendor.h bindings/generated.rs
