//! NVIDIA's driver sources, from Debian's package.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::root::Root;
use crate::{cache, files};

/// The unpacked source of an NVIDIA kernel driver.
#[derive(Clone, Debug, Hash)]
pub struct Nvidia {
    /// The directory that holds `nvidia/` and `nvidia-peermem/`.
    pub source: PathBuf,
}

impl Nvidia {
    /// trixie's open driver, which the simulator is built from.
    pub fn open() -> Result<Self> {
        Self::from_package(&Root::trixie()?, "nvidia-open-kernel-dkms")
    }

    /// The driver in any DKMS package that `root` can download.
    pub fn from_package(root: &Root, package: &str) -> Result<Self> {
        let what = format!("fetching {package}");
        let dir = cache::step("nvidia", (root, package), &what, |dir| {
            root.unpack(&[package], dir)
        })?;
        let source = files::below(&dir.join("usr/src"))?
            .into_iter()
            .find(|file| file.ends_with("nvidia/nv-p2p.h"))
            .and_then(|header| Some(header.ancestors().nth(2)?.to_owned()))
            .with_context(|| format!("{package} holds no nvidia/nv-p2p.h"))?;
        Ok(Self { source })
    }

    /// The header of the driver's peer-to-peer API.
    pub fn nv_p2p_h(&self) -> PathBuf {
        self.source.join("nvidia/nv-p2p.h")
    }

    /// NVIDIA's copy of the RDMA core's peer-memory header.
    pub fn peer_mem_h(&self) -> PathBuf {
        self.source.join("nvidia-peermem/peer_mem.h")
    }
}
