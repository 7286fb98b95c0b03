# SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
#
# The service's files, DKMS sources, archives and packages. docs/install.md describes the targets.

version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
release := scripts/release $(version)
dest = $(call quote,$(DESTDIR)$1)
config := /etc/infiniband/nv_peer_mem.conf

# Each is SOURCE:MODE:DESTINATION.
utils := \
	scripts/activate:755:/usr/libexec/nv_peer_mem/activate \
	scripts/modprobe.conf:644:/usr/lib/modprobe.d/nv_peer_mem.conf \
	scripts/nv_peer_mem.init:755:/etc/init.d/nv_peer_mem \
	scripts/nv_peer_mem.service:644:/usr/lib/systemd/system/nv_peer_mem.service
field = $(word $1,$(subst :, ,$2))

define install_util
install -D -m $(call field,2,$1) $(call field,1,$1) $(call dest,$(call field,3,$1))

endef

.PHONY: install-utils uninstall-utils install-dkms sign dist deb deb-modules rpm rpm-modules \
	rpm-dkms test-packages

install-utils: $(tool_if_absent)
	install -D -m 755 $(tool) $(call dest,/usr/bin/nv-peer-mem)
	$(tool) manuals $(call dest,/usr/share)
	$(foreach util,$(utils),$(call install_util,$(util)))
	test -e $(call dest,$(config)) || install -D -m 644 scripts/nv_peer_mem.conf $(call dest,$(config))

uninstall-utils:
	rm -f $(foreach util,$(utils),$(call dest,$(call field,3,$(util)))) \
		$(call dest,/usr/bin/nv-peer-mem) $(call dest,/usr/share/man/man1)/nv-peer-mem*.1 \
		$(call dest,/usr/share/bash-completion/completions/nv-peer-mem) \
		$(call dest,/usr/share/fish/vendor_completions.d/nv-peer-mem.fish) \
		$(call dest,/usr/share/zsh/site-functions/_nv-peer-mem) \
		$(call dest,/etc)/rc?.d/[KS]??nv_peer_mem \
		$(call dest,/etc/systemd/system/multi-user.target.wants/nv_peer_mem.service)
	@rmdir $(call dest,/usr/libexec/nv_peer_mem) 2>/dev/null || true

# These sources build with the command that install-utils installs.
install-dkms:
	install -d $(call dest,/usr/src/nv_peer_mem-$(version))
	cp -R Cargo.toml Kbuild Makefile bindings dkms.conf src $(call dest,/usr/src/nv_peer_mem-$(version))
	chmod -R u=rwX,go=rX $(call dest,/usr/src/nv_peer_mem-$(version))

# Prepares the built modules for a package. Stripping comes first, since it would undo a signature.
sign: $(all_if_absent)
	$(CROSS_COMPILE)strip --strip-debug $(call modules_in,$(BUILD_DIR))
	$(if $(SIGN_KEY)$(SIGN_CERT),for module in $(call modules_in,$(BUILD_DIR)); do \
		$(call quote,$(or $(KDIR),$(ROOT)/lib/modules/$(KVER)/build)/scripts/sign-file) sha256 \
		$(call quote,$(or $(SIGN_KEY),$(error SIGN_CERT needs SIGN_KEY))) \
		$(call quote,$(or $(SIGN_CERT),$(error SIGN_KEY needs SIGN_CERT))) "$$module" || exit; done)

dist:
	$(release) archive

deb: dist
	$(release) deb

deb-modules: all
	$(MAKE) --no-print-directory sign
	$(release) deb-modules $(call quote,$(KVER)) $(call modules_in,$(BUILD_DIR))

rpm: dist
	$(release) srpm

rpm-modules: dist
	$(release) rpm --define $(call quote,KVERSION $(KVER))

rpm-dkms: dist
	$(release) rpm --with dkms

test-packages:
	@$(RIG) test --all packages/
