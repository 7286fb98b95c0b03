// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The kernels, compilers and drivers beyond the rig's usual ones.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::custom_kernel::GUEST_CONFIG;
use super::kernel::BUILD_TOOLS;
use crate::build::installed;
use crate::process::{jobs, Run};
use crate::{cache, files, Arch, Kernel, Nvidia, Root};

const ARM64_CONFIG: &str = include_str!("../../config/arm64.config");
const NETWORK: &str = "INET IPV6 NETDEVICES NET_CORE DUMMY VETH INFINIBAND RDMA";

/// `config` without the options that start with one of the words in `prefixes`.
fn without(config: &str, prefixes: &str) -> String {
    let dropped = |line: &str| {
        let mut prefixes = prefixes.split(' ');
        prefixes.any(|prefix| line.starts_with(&format!("CONFIG_{prefix}")))
    };
    config
        .split_inclusive('\n')
        .filter(|line| !dropped(line))
        .collect()
}

impl Root {
    /// trixie with the newest Rust that Debian offers for it, and with the packages of the two
    /// releases before, for their kernels, C compilers and NVIDIA drivers.
    pub fn mixed() -> Result<Self> {
        let more = ["trixie-backports", "bookworm", "bullseye"];
        let root = Self::new("mixed", "trixie", &more)?;
        root.install(&[
            "bindgen",
            "g++",
            "kmod",
            "make",
            "patch",
            "rust-src/trixie-backports",
            "rustc/trixie-backports",
            "xz-utils",
        ])?;
        Ok(root)
    }
}

impl Kernel {
    /// 7.2 for arm64 with 64 KiB pages, Rust and symbol versions. It has no IP stack and so no
    /// verbs, which would nearly double the time to build it.
    pub fn arm64() -> Result<Self> {
        let guest = without(GUEST_CONFIG, NETWORK);
        Self::stock("7.2")?.rebuilt("arm64", Arch::Arm64, &[&guest, ARM64_CONFIG])
    }

    /// The same with BTI, and without all that the prebuilt object does not need.
    pub fn arm64_bti() -> Result<Self> {
        let unneeded = "NET UNIX RUST DEBUG_INFO MODVERSIONS GENDWARFKSYMS IOMMU ARM_SMMU";
        let shared = without(&[GUEST_CONFIG, ARM64_CONFIG].concat(), NETWORK);
        let bti = "CONFIG_ARM64_BTI=y\nCONFIG_ARM64_BTI_KERNEL=y";
        let fragments = [&without(&shared, unneeded), bti];
        Self::stock("7.2")?.rebuilt("arm64-bti", Arch::Arm64, &fragments)
    }

    /// Debian's 6.12 for arm64, which has pointer authentication and no shadow call stack.
    pub fn stock_arm64() -> Result<Self> {
        let native = Self::stock("6.12")?;
        let base = native.release.trim_end_matches("-amd64");
        let release = format!("{base}-arm64");
        native.root.install(&["gcc-aarch64-linux-gnu"])?;
        let what = "fetching Debian's kernel 6.12 for arm64";
        let build = format!("usr/src/linux-headers-{release}");
        let dir = cache::step("kernel-6.12-arm64", &release, what, |dir| {
            let root = Root::mixed()?;
            root.add_architecture("arm64")?;
            let image = format!("linux-image-{release}-unsigned:arm64");
            let headers = format!("linux-headers-{release}:arm64");
            root.unpack(&[&image, &headers, &format!("linux-kbuild-{base}")], dir)?;
            // Without this file Kbuild leaves out BTF, and so needs no pahole.
            files::remove(&dir.join(&build).join("vmlinux"))
        })?;
        Ok(Self {
            name: "6.12-arm64".into(),
            arch: Arch::Arm64,
            image: dir.join(format!("boot/vmlinuz-{release}")),
            modules: dir.join("usr/lib/modules").join(&release),
            build: dir.join(build),
            release,
            ..native
        })
    }

    /// A copy of the build tree whose `.config` denies `option`. Only `make` is deceived: Kbuild
    /// reads other files.
    pub fn tree_without(&self, option: &str) -> Result<PathBuf> {
        let what = format!("copying the headers of kernel {}", self.name);
        let dir = cache::step("headers-without", (self, option), &what, |dir| {
            let mut copy = self.root.command("cp");
            copy.arg("-RL")
                .arg(&self.build)
                .arg(dir.join("tree"))
                .run()?;
            let config = files::text(dir.join("tree/.config"))?;
            let line = format!("CONFIG_{option}=y\n");
            files::write(dir.join("tree/.config"), config.replace(&line, ""))
        })?;
        Ok(dir.join("tree"))
    }

    /// The same stock kernel after `make prepare-rfl`, as a Debian user runs it.
    pub fn prepared(self) -> Result<Self> {
        self.root.install(BUILD_TOOLS)?;
        let what = format!("running `make prepare-rfl` for kernel {}", self.name);
        let inputs = (&self.release, &self.package_version);
        let root = cache::step(&format!("prepared-{}", self.name), inputs, &what, |root| {
            let source = format!("linux-source-{}={}", self.series, self.package_version);
            self.root.unpack(&[&source], root)?;
            let mut make = installed::make(&self, files::repo(), root)?;
            make.arg("prepare-rfl").run()?;
            files::remove(&root.join("usr"))
        })?;
        let build = root.join("var/cache/nv_peer_mem/rfl").join(&self.release);
        Ok(Self { build, ..self })
    }
}

impl Nvidia {
    /// The driver in one of bookworm's DKMS packages.
    pub fn bookworm(package: &str) -> Result<Self> {
        Self::from_package(&Root::mixed()?, &format!("{package}/bookworm"))
    }

    /// Builds the real driver. The returned directory holds `nvidia.ko` and `Module.symvers`.
    pub fn build(&self, kernel: &Kernel) -> Result<PathBuf> {
        let what = "building NVIDIA's driver (about 5 core-minutes)";
        cache::step("nvidia-built", (self, &kernel.release), what, |dir| {
            let tree = dir.join("tree");
            Command::new("cp")
                .arg("-a")
                .args([&self.source, &tree])
                .run()?;
            kernel
                .root
                .command("make")
                .current_dir(&tree)
                .arg(format!("KERNEL_UNAME={}", kernel.release))
                .args([
                    &jobs(),
                    "NV_KERNEL_MODULES=nvidia",
                    "KCFLAGS=-g0",
                    "modules",
                ])
                .run()?;
            for file in ["nvidia.ko", "Module.symvers"] {
                std::fs::rename(tree.join(file), dir.join(file))?;
            }
            files::remove(&tree)
        })
    }
}
