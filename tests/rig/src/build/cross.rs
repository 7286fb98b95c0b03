// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The `guest` program for arm64, built by Debian's toolchain since the host's may lack the target.

use std::path::PathBuf;

use anyhow::Result;

use super::programs::cargo;
use crate::process::Run;
use crate::{cache, files, Root};

const TARGET: &str = "aarch64-unknown-linux-gnu";

/// Builds it, linked statically, and returns a copy that later builds leave alone.
pub(super) fn guest() -> Result<PathBuf> {
    let root = Root::mixed()?;
    root.add_architecture("arm64")?;
    root.install(&[
        "cargo/trixie-backports",
        "gcc-aarch64-linux-gnu",
        "libc6-dev-arm64-cross",
        "libstd-rust-dev:arm64/trixie-backports",
    ])?;
    cache::workspace("guest-arm64", |dir| {
        // The root knows nothing of the host's registry settings, so it gets the crates as files.
        let mut vendor = cargo();
        vendor.args(["vendor", "--locked", "--respect-source-config"]);
        let config = vendor.arg(dir.join("vendor")).run()?.stdout;
        files::write(dir.join("config.toml"), config)?;
        cache::progress("building the guest program for arm64", || {
            root.command("cargo")
                .current_dir(files::repo())
                .env("CARGO_HOME", dir)
                .env("CARGO_TARGET_DIR", dir.join("target"))
                .env(
                    "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS",
                    "-Clinker=aarch64-linux-gnu-gcc -Ctarget-feature=+crt-static",
                )
                .args([
                    "build",
                    "--frozen",
                    "--package",
                    "guest",
                    "--target",
                    TARGET,
                ])
                .run()
        })?;
        let copy = cache::scratch().join("guest-arm64");
        files::sync(&dir.join("target").join(TARGET).join("debug/guest"), &copy)?;
        Ok(copy)
    })
}
