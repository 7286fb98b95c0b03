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
        let network = ["INET", "IPV6", "NETDEVICES", "NET_CORE", "DUMMY", "VETH"];
        let dropped = || network.iter().chain(&["INFINIBAND", "RDMA"]);
        let guest: String = GUEST_CONFIG
            .split_inclusive('\n')
            .filter(|line| !dropped().any(|name| line.starts_with(&format!("CONFIG_{name}"))))
            .collect();
        let board = include_str!("../../config/arm64.config");
        Self::stock("7.2")?.rebuilt("arm64", Arch::Arm64, &[&guest, board])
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
                .args([&jobs(), "NV_KERNEL_MODULES=nvidia", "modules"])
                .run()?;
            for file in ["nvidia.ko", "Module.symvers"] {
                std::fs::rename(tree.join(file), dir.join(file))?;
            }
            files::remove(&tree)
        })
    }
}
