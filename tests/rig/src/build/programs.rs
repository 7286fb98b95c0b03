//! The workspace's own programs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

use crate::process::Run;
use crate::{cache, files, Arch};

/// These run under emulation, where a little optimisation saves more time than it takes.
const EMULATED: [&str; 3] = ["guest", "nv-peer-mem", "nv-peer-mem-system"];

/// The host's `cargo`, at the top of the checkout.
pub fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(files::repo());
    // `cargo run` describes the rig in these. A build script that watches one would run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// Builds `package` for the host, once a run, and returns a copy of its output `file`
/// (`nv-peer-mem`, `libcuda.so`) that later builds leave alone.
pub fn build(package: &str, file: &str) -> Result<PathBuf> {
    static BUILT: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(copy) = built.get(file) {
        return Ok(copy.clone());
    }
    let messages = cargo()
        .args(["build", "--message-format=json-render-diagnostics"])
        .args(EMULATED.map(|name| format!("--config=profile.dev.package.{name}.opt-level=1")))
        .args(["--package", package])
        .run()?;
    let output = serde_json::Deserializer::from_str(&messages.stdout)
        .into_iter::<serde_json::Value>()
        .map_while(Result::ok)
        .filter_map(|message| message["filenames"].as_array().cloned())
        .flatten()
        .filter_map(|name| name.as_str().map(PathBuf::from))
        .find(|path| path.ends_with(file))
        .with_context(|| format!("{package} builds no {file}"))?;
    let copy = cache::scratch().join(file);
    files::sync(&output, &copy)?;
    built.insert(file.into(), copy.clone());
    Ok(copy)
}

/// The `guest` program.
pub fn guest(arch: Arch) -> Result<PathBuf> {
    match arch {
        Arch::Amd64 => build("guest", "guest"),
        Arch::Arm64 => super::cross::guest(),
    }
}
