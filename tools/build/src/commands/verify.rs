// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! `nv-peer-mem verify`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{ensure, Result};
use nv_peer_mem_kmod::{compare, Module, Provider};

use crate::discover::kernel::{self, Kernel};
use crate::discover::{driver, rdma, TargetArgs};
use crate::missing::Report;

#[derive(clap::Args)]
pub struct Args {
    /// Builds of nv_peer_mem and its companion, in the order of loading
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let target = args.target.resolve()?;
    let mut report = Report::default();
    let kernel = report.note(kernel::find(&target));
    let driver = report.note(driver::find(&target));
    let search = rdma::Search {
        target: &target,
        kernel: kernel.as_ref(),
        args: &Default::default(),
    };
    let core = report.note(search.core());
    let ((kernel, driver), core) = kernel.zip(driver).zip(core).ok_or(report)?;
    loadable(&args.files, &target.release, &kernel, &driver, &core)?;
    Ok(ExitCode::SUCCESS)
}

/// Fails, with every reason, unless the kernel would load each of `files` in turn.
pub(crate) fn loadable(
    files: &[impl AsRef<Path>],
    release: &str,
    kernel: &Kernel,
    driver: &Module,
    core: &Provider,
) -> Result<()> {
    let mut providers = vec![
        driver.into(),
        core.clone(),
        kernel.symvers.provider("vmlinux"),
    ];
    for file in files {
        let module = Module::open(file)?;
        let reasons = match module.release() {
            _ if Some(module.machine) != kernel.config.machine() => {
                vec!["it was built for another architecture".to_owned()]
            }
            Some(built_for) if built_for == release => {
                let mismatches = compare(&module, &providers);
                mismatches.iter().map(ToString::to_string).collect()
            }
            Some(other) => vec![format!("it was built for kernel {}", other.escape_debug())],
            None => vec!["it names no kernel, so it is not a finished module".to_owned()],
        };
        ensure!(
            reasons.is_empty(),
            "{} cannot load on kernel {release}:\n  {}\nBuild it again with `make KVER={release}`.",
            module.path.display(),
            reasons.join("\n  ")
        );
        // A module inherits the taint of a proprietary provider, and hands it on.
        providers.push(Provider {
            proprietary: module.proprietary() || driver.proprietary(),
            ..(&module).into()
        });
    }
    Ok(())
}
