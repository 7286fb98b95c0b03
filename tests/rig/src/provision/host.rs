//! The few things that the rig needs from the machine itself.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{ensure, Context, Result};

use crate::process::Run;
use crate::{cache, files};

/// Fails at once on a machine where the rig would fail halfway.
pub fn check() -> Result<()> {
    // SAFETY: `geteuid` has no precondition.
    let user = unsafe { libc::geteuid() };
    ensure!(
        user == 0,
        "the rig installs Debian roots and enters them; run it as root"
    );
    ensure!(
        env::consts::ARCH == "x86_64" && Path::new("/etc/debian_version").exists(),
        "the rig needs Debian on x86-64; run it in a virtual machine or privileged container of that"
    );
    let dir = cache::dir();
    let plain = |path: &str| {
        path.chars()
            .all(|c| c.is_alphanumeric() || "/._-+".contains(c))
    };
    ensure!(
        dir.to_str().is_some_and(plain),
        "kernels cannot be built below {dir:?}; set NV_PEER_MEM_CACHE to a path of letters, digits and . _ - +"
    );
    Ok(())
}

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
    let uri = configured_mirror()?;
    // Debian's cloud images name a file of mirrors, which a root would not have.
    let Some(list) = uri.strip_prefix("mirror+file:") else {
        return Ok(uri);
    };
    files::text(list.trim_end_matches('/'))?
        .lines()
        .filter_map(|line| line.split_whitespace().next())
        .find(|word| !word.starts_with('#'))
        .map(str::to_owned)
        .with_context(|| format!("{list} names no mirror"))
}

fn configured_mirror() -> Result<String> {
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
