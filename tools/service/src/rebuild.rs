// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! `nv-peer-mem rebuild`

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{ensure, Context, Result};
use nv_peer_mem_kmod::{installed_kernels, Root};

use crate::{installed, kernel, MODULE, VERSION};

#[derive(clap::Args)]
pub struct Args {
    /// Kernel release [default: every one that has headers]
    #[arg(long, value_name = "RELEASE")]
    kernel: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    kernel::require_root()?;
    ensure!(
        registered(),
        "DKMS does not know {MODULE} {VERSION}; install nvidia-peer-memory-dkms (rpm: \
         nvidia_peer_memory-dkms), or build without DKMS by `make install`"
    );
    let mut releases = installed_kernels(&Root::new("/"));
    match &args.kernel {
        Some(wanted) => {
            releases.retain(|release| release == wanted);
            ensure!(
                !releases.is_empty(),
                "kernel {wanted:?} is not installed; `ls /lib/modules` lists those that are"
            );
        }
        None => {
            let running = kernel::release().ok();
            releases.retain(|release| has_headers(release) || running.as_ref() == Some(release));
            ensure!(
                !releases.is_empty(),
                "no kernel has headers, so {MODULE} was not built; install linux-headers-RELEASE \
                 (rpm: kernel-devel)"
            );
        }
    }
    let mut code = ExitCode::SUCCESS;
    for release in releases {
        if let Err(error) = refresh(&release) {
            eprintln!("nv-peer-mem: {MODULE} was not built for kernel {release}: {error:#}");
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}

/// Whether DKMS has the source of this version.
pub(crate) fn registered() -> bool {
    state().join("source").exists()
}

/// Whether DKMS may build without being asked.
pub(crate) fn automatic() -> bool {
    registered() && !Path::new("/etc/dkms/no-autoinstall").exists()
}

/// Builds and installs the module for `release`, unless the installed one fits. The loaded module
/// is left alone.
pub(crate) fn refresh(release: &str) -> Result<()> {
    let faults = installed::faults(&Root::new("/"), release);
    if faults.is_empty() {
        return Ok(());
    }
    providers(release)?;
    ensure!(
        has_headers(release),
        "its headers are missing; install linux-headers-{release} (rpm: kernel-devel)"
    );
    println!("Building {MODULE} for kernel {release}: {}", faults[0]);
    if state().join(release).exists() {
        dkms(&["unbuild"], release)?;
    }
    // The providers are there, even if DKMS has others registered that it did not build.
    dkms(&["install", "--force"], release)
        .with_context(|| format!("see {}", state().join("build/make.log").display()))
}

/// Fails unless `release` has the driver and the RDMA core, saying how to get them.
pub(crate) fn providers(release: &str) -> Result<()> {
    let mut symvers = Command::new(std::env::current_exe()?);
    let output = symvers.args(["symvers", "--kernel", release]).output()?;
    let report = String::from_utf8_lossy(&output.stderr);
    let report = report.trim().trim_start_matches("nv-peer-mem: ");
    ensure!(output.status.success(), "{report}");
    Ok(())
}

fn has_headers(release: &str) -> bool {
    Path::new(&format!("/lib/modules/{release}/build/include")).exists()
}

fn state() -> PathBuf {
    ["/var/lib/dkms", MODULE, VERSION].iter().collect()
}

fn dkms(action: &[&str], release: &str) -> Result<()> {
    let mut dkms = kernel::command("dkms");
    dkms.args(action);
    dkms.args(["-m", MODULE, "-v", VERSION, "-k", release]);
    let status = dkms.status().context("cannot run dkms")?;
    ensure!(status.success(), "`dkms {}` failed", action[0]);
    Ok(())
}
