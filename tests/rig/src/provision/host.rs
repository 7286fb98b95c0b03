//! The few things that the rig needs from the machine itself.

use std::env;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cache;
use crate::process::Run;

/// Installs the Debian `package` on the host unless `program` is already on the `PATH`.
pub fn require(program: &str, package: &str) -> Result<()> {
    let present = || {
        env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .any(|dir| dir.join(program).exists())
    };
    if present() {
        return Ok(());
    }
    let _lock = cache::lock("host-apt")?;
    if present() {
        return Ok(());
    }
    cache::progress(&format!("installing {package}"), || {
        update_lists();
        Command::new("apt-get")
            .args(["install", "-y", "--no-install-recommends", package])
            .env("DEBIAN_FRONTEND", "noninteractive")
            .run()
            .with_context(|| format!("the rig needs {program}; install it, or run as root"))
    })?;
    Ok(())
}

/// Refreshes apt's lists. An unreachable third-party source fails the command without harming
/// Debian's lists, so it is the next step that reports what is missing.
fn update_lists() {
    let _ = Command::new("apt-get").arg("update").run();
}

/// The Debian mirror in the machine's apt configuration.
pub fn mirror() -> Result<String> {
    let find = || -> Result<Option<String>> {
        let targets = Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
            .run()?;
        Ok(targets.stdout.lines().next().map(str::to_owned))
    };
    if let Some(mirror) = find()? {
        return Ok(mirror);
    }
    let _lock = cache::lock("host-apt")?;
    update_lists();
    find()?.context("apt knows no Debian mirror; add one to its sources and run `apt-get update`")
}

/// The machine's apt settings for reaching that mirror (proxies, validity checks).
pub fn apt_settings() -> Result<String> {
    let dump = Command::new("apt-config").args(["dump", "Acquire"]).run()?;
    let wanted = ["Acquire::http", "Acquire::Check-", "Acquire::Retries"];
    Ok(dump
        .stdout
        .split_inclusive('\n')
        .filter(|line| wanted.iter().any(|prefix| line.starts_with(prefix)))
        .collect())
}
