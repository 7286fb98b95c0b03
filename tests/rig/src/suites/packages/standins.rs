//! Packages of the simulated driver and RDMA core, and of a stand-in for version 1.3.

use std::collections::BTreeMap;
use std::path::PathBuf;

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
        let upgraded = out.join("upgraded");
        files::write(upgraded.join("nvidia.ko"), relinked(&salted, &sims[0])?)?;
        let client = upgraded.join("nvidia-peermem.ko");
        files::sync(&salted.module("nvidia-peermem"), &client)?;

        let dirs = symvers[..2].iter().filter_map(|file| file.parent());
        let mut bash = root.command("bash");
        bash.args(["-ec", script, "standins.sh"]);
        bash.args([&first.release, &second.release]);
        bash.args(dirs.chain([&*upgraded, &nvidia.source]));
        bash.current_dir(out).run().map(drop)
    })
}

/// The driver of `salted`, made to load on the hardware of `plain`. The salt only renames a type,
/// but so changes the CRCs of the driver's imports along with those of its exports.
fn relinked(salted: &Sim, plain: &Sim) -> Result<Vec<u8>> {
    let mut driver = files::read(salted.module("nvidia"))?;
    let wanted = version_entries(plain)?;
    for (name, entry) in version_entries(salted)? {
        if let Some((at, wanted)) = find(&driver, &entry).zip(wanted.get(&name)) {
            driver[at..][..wanted.len()].copy_from_slice(wanted);
        }
    }
    Ok(driver)
}

/// For each export, the entry in `__versions` of a module that imports it.
fn version_entries(sim: &Sim) -> Result<BTreeMap<String, Vec<u8>>> {
    let entry = |line: &str| {
        let mut fields = line.strip_prefix("0x")?.split('\t');
        let crc = u64::from_str_radix(fields.next()?, 16).ok()?.to_le_bytes();
        let name = fields.next()?;
        Some((name.to_owned(), [&crc, name.as_bytes()].concat()))
    };
    let symvers = files::text(sim.symvers())?;
    Ok(symvers.lines().filter_map(entry).collect())
}

/// Relabels NVIDIA's client as nv_peer_mem 1.3, from which it descends.
fn as_version_1(mut module: Vec<u8>) -> Result<Vec<u8>> {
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

fn find(module: &[u8], bytes: &[u8]) -> Option<usize> {
    module.windows(bytes.len()).position(|part| part == bytes)
}
