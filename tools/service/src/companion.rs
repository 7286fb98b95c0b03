// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The name `nvidia_peermem`, which either NVIDIA's module or our companion holds.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{ensure, Context, Result};

use crate::{kernel, MODULE};

const NAME: &str = "nvidia_peermem";

/// The name of the companion's file, by which modprobe knows it.
pub(crate) const FILE: &str = "nv_peer_mem_alias";

/// While our module is loaded, these rules answer `modprobe nvidia-peermem`.
const RULES: &str = "/run/modprobe.d/nv_peer_mem-serves.conf";

/// Only the companion uses our module, so that tells it from NVIDIA's.
pub(crate) fn loaded() -> bool {
    Path::new(&format!("/sys/module/{MODULE}/holders/{NAME}")).exists()
}

pub(crate) fn nvidia_serves() -> bool {
    kernel::loaded(NAME) && !loaded()
}

pub(crate) fn refuse_second_client() -> Result<()> {
    ensure!(
        !nvidia_serves(),
        "NVIDIA's {NAME} is loaded and serves GPU memory, so {MODULE} was not loaded. To switch, \
         run `rmmod {NAME}`, and take it out of /etc/modules-load.d if it is listed there"
    );
    Ok(())
}

pub(crate) fn load() -> Result<()> {
    if kernel::loaded(NAME) {
        return Ok(());
    }
    kernel::modprobe(&[FILE])
}

/// Leaves NVIDIA's module alone.
pub(crate) fn unload() -> Result<()> {
    if loaded() {
        kernel::unload(NAME).context("cannot unload the companion module")?;
    }
    Ok(())
}

/// Keeps modprobe from adding NVIDIA's module as a second client.
pub(crate) fn guard() -> Result<()> {
    // modprobe reads only names that end in .conf, so it never sees half a file.
    let partial = Path::new(RULES).with_extension(std::process::id().to_string());
    fs::create_dir_all("/run/modprobe.d")
        .and_then(|()| fs::write(&partial, include_str!("serves.conf")))
        .and_then(|()| fs::rename(&partial, RULES))
        .with_context(|| format!("cannot write {RULES}"))
}

pub(crate) fn unguard() -> Result<()> {
    let absent = |error: io::Error| match error.kind() {
        ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    };
    let removed = fs::remove_file(RULES).or_else(absent);
    removed.with_context(|| format!("cannot remove {RULES}"))
}
