//! Packages of the simulated driver and RDMA core, and of a stand-in for version 1.3.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rig::process::Run;
use rig::{cache, files, Nvidia, Sim};

use super::roots;

/// Builds these, each with its modules for both kernels:
///
/// | File | Holds |
/// |---|---|
/// | `machine.deb` | The simulated hardware |
/// | `ofed.deb` | The RDMA core, compiled |
/// | `driver.deb`, `driver.rpm` | The driver, compiled |
/// | `driver-dkms.deb` | The driver for DKMS, under a name that sorts after ours |
/// | `new-driver.deb`, `new-driver-dkms.deb`, `new-driver.rpm` | The same with other CRCs |
/// | `old.deb`, `old-dkms.deb`, `old.rpm` | Version 1.3's names, files and scripts |
pub fn packages() -> Result<PathBuf> {
    let (root, nvidia) = (roots::packager()?, Nvidia::open()?);
    let [first, second] = roots::kernels()?;
    let sims = [Sim::with_verbs(&first)?, Sim::with_verbs(&second)?];
    let salted = Sim::build(&first, &["NV_CRC_SALT=upgraded"])?;
    let script = include_str!("standins.sh");
    let symvers = [&sims[0], &sims[1], &salted].map(Sim::symvers);
    let inputs = (script, &symvers, &root);
    cache::step("stand-ins", inputs, "packaging the simulators", |out| {
        let client = files::read(sims[0].module("nvidia-peermem"))?;
        files::write(out.join("nv_peer_mem.ko"), as_version_1(client)?)?;
        let dirs = symvers.iter().filter_map(|file| file.parent());
        let mut bash = root.command("bash");
        bash.args([
            "-ec",
            script,
            "standins.sh",
            &first.release,
            &second.release,
        ]);
        bash.args(dirs.chain([Path::new(&nvidia.source)]));
        bash.current_dir(out).run().map(drop)
    })
}

/// Relabels NVIDIA's client as nv_peer_mem 1.3, from which it descends.
fn as_version_1(mut module: Vec<u8>) -> Result<Vec<u8>> {
    let find = |module: &[u8], text: &[u8]| module.windows(text.len()).position(|w| w == text);
    while let Some(at) = find(&module, b"nvidia_peermem\0") {
        module[at..][..14].copy_from_slice(b"nv_peer_mem\0\0\0");
    }
    let at = find(&module, b"\0version=").context("NVIDIA's client has no version")?;
    let version = module[at + 9..].split_mut(|&byte| byte == 0).next();
    let version = version.context("NVIDIA's client is truncated")?;
    version.fill(0);
    version[..3].copy_from_slice(b"1.3");
    Ok(module)
}
