// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Finds what is really installed.

pub(crate) mod driver;
pub(crate) mod kernel;
pub(crate) mod rdma;
pub(crate) mod toolchain;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{ensure, Context, Result};
use nv_peer_mem_kmod::{Columns, Module, ModuleTree, Provider, Root};

use crate::missing::Distro;

/// The options that name the kernel to build for.
#[derive(clap::Args)]
pub(crate) struct TargetArgs {
    /// Kernel release [default: that of --kdir, or the running one]
    #[arg(long, value_name = "RELEASE")]
    pub(crate) kernel: Option<String>,

    /// Look for the kernel, the driver and the RDMA stack below this directory
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,

    /// The kernel's build tree [default: /lib/modules/RELEASE/build]
    #[arg(long, value_name = "DIR")]
    kdir: Option<PathBuf>,
}

/// The kernel to build for, and the system that it is installed in.
pub(crate) struct Target {
    pub(crate) release: String,
    pub(crate) root: Root,
    pub(crate) kdir: Option<PathBuf>,
    pub(crate) distro: Distro,
}

impl TargetArgs {
    pub(crate) fn resolve(self) -> Result<Target> {
        let root = std::path::absolute(self.root.unwrap_or("/".into()))?;
        ensure!(root.is_dir(), "the root {root:?} is not a directory");
        let root = Root::new(root);
        let kdir = self.kdir.map(std::path::absolute).transpose()?;
        let release = match self.kernel.or_else(|| kernel::release(kdir.as_ref()?)) {
            Some(release) => release,
            None => fs::read_to_string("/proc/sys/kernel/osrelease")
                .context("cannot tell the running kernel; name one with KVER or --kernel")?
                .trim()
                .to_owned(),
        };
        ensure!(
            Path::new(&release).file_name() == Some(release.as_ref())
                && release.bytes().all(|byte| byte.is_ascii_graphic()),
            "{release:?} is not a kernel release; `ls /lib/modules` lists them"
        );
        Ok(Target {
            distro: Distro::of(&root),
            release,
            root,
            kdir,
        })
    }
}

impl Target {
    /// The file system of a driver container, if one is mounted at `dir`.
    fn container(&self, dir: &str) -> Option<Root> {
        self.root.resolve(dir).ok().map(Root::new)
    }

    /// The module below `root` that exports `symbol`, or one line on why there is none.
    fn exporter(&self, root: &Root, symbol: &str) -> Result<Module, String> {
        let tree = ModuleTree::open(root, &self.release).map_err(|error| format!("{error:#}"))?;
        tree.provider(symbol).map_err(|error| error.to_string())
    }
}

/// The `Module.symvers` lines that modpost needs for the two providers.
pub(crate) fn symvers_lines(driver: &Provider, rdma: &Provider, columns: Columns) -> String {
    let needed = |name: &str| name.starts_with("nvidia_p2p_") || rdma::SYMBOLS.contains(&name);
    let mut lines = String::new();
    // modpost knows the kernel's own exports, and refuses to be told twice.
    for provider in [driver, rdma].into_iter().filter(|p| p.name != "vmlinux") {
        for export in provider.exports.iter().filter(|e| needed(&e.name)) {
            lines += &columns.line(&provider.name, export);
        }
    }
    lines
}
