// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! `nv-peer-mem symvers` against what each kernel's own modpost wrote.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{ensure, Context, Result};
use rig::build::programs;
use rig::process::Run;
use rig::{cache, files, Arch, Flavour, Job, Kernel, Root};

pub fn jobs() -> Vec<Job> {
    let job = |name| {
        Job::host(format!("matrix/{name}/symvers"), move || {
            let kernel = super::kernel(name, Flavour::Portable)?;
            simulated_driver(&kernel)?;
            match kernel.arch {
                Arch::Amd64 => stock_module(&kernel),
                Arch::Arm64 => Ok(()),
            }
        })
    };
    ["5.10", "6.1", "6.12", "7.2", "arm64"].map(job).into()
}

/// Fails unless the exports read from `file` are exactly those that `symvers` lists for `module`.
pub fn agrees_with_modpost(file: &Path, symvers: &Path, module: &str) -> Result<()> {
    // modpost names a module by its path.
    let lines = |text: &str| -> BTreeSet<String> {
        let own = text.lines().filter_map(|line| {
            let mut fields: Vec<_> = line.split('\t').collect();
            fields[2] = fields[2].rsplit('/').next()?;
            (fields[2] == module).then(|| fields.join("\t"))
        });
        own.collect()
    };
    let mut tool = Command::new(programs::build("nv-peer-mem", "nv-peer-mem")?);
    let printed = tool.arg("symvers").arg(file).run()?.stdout;
    let (ours, theirs) = (lines(&printed), lines(&files::text(symvers)?));
    ensure!(!theirs.is_empty(), "modpost lists nothing for {module}");
    let different: Vec<_> = ours.symmetric_difference(&theirs).collect();
    ensure!(
        different.is_empty() && printed.lines().count() == theirs.len(),
        "{} differs from modpost in {different:#?}",
        file.display()
    );
    Ok(())
}

/// As built, then stripped, then compressed by the real programs.
fn simulated_driver(kernel: &Kernel) -> Result<()> {
    let (sim, _) = super::simulators(kernel)?;
    let check = |file: &Path| agrees_with_modpost(file, &sim.symvers(), "nvidia");
    check(&sim.module("nvidia"))?;

    let root = Root::trixie()?;
    root.install(&["llvm", "zstd"])?;
    let copy = cache::scratch().join(format!("nvidia-{}.ko", kernel.name));
    files::sync(&sim.module("nvidia"), &copy)?;
    let mut strip = root.command("llvm-strip");
    strip.arg("--strip-unneeded").arg(&copy).run()?;
    check(&copy)?;
    for (program, suffix) in [("xz", "ko.xz"), ("zstd", "ko.zst"), ("gzip", "ko.gz")] {
        root.command(program).arg("-k").arg(&copy).run()?;
        check(&copy.with_extension(suffix))?;
    }
    Ok(())
}

/// Debian's own file, signed. It has exports of both kinds.
fn stock_module(kernel: &Kernel) -> Result<()> {
    let index = files::text(kernel.modules.join("modules.dep"))?;
    let mut paths = index.lines().filter_map(|line| line.split(':').next());
    let path = paths.find(|path| path.contains("/ib_core.ko"));
    let file = kernel.modules.join(path.context("there is no ib_core")?);
    agrees_with_modpost(&file, &kernel.build_file("Module.symvers"), "ib_core")
}
