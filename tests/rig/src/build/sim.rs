//! Building the simulated kernel parts in `tests/sim`.

use std::path::PathBuf;

use anyhow::Result;

use crate::process::Run;
use crate::{cache, files, Kernel, Nvidia};

/// The simulators' modules for one kernel.
#[derive(Clone, Debug)]
pub struct Sim {
    dir: PathBuf,
}

impl Sim {
    /// The simulators with the Soft-RoCE NIC, for 6.12 and 7.2.
    pub fn with_verbs(kernel: &Kernel) -> Result<Self> {
        let rxe = kernel.source()?.join("drivers/infiniband/sw/rxe");
        Self::build(kernel, &[&format!("RXE_DIR={}", rxe.display())])
    }

    /// The simulators as `variables` ask (see `tests/sim/README.md`). With none, the direct
    /// harness is the only NIC.
    pub fn build(kernel: &Kernel, variables: &[&str]) -> Result<Self> {
        let nvidia = Nvidia::open()?;
        let tree = format!(
            "sim-{}-{}",
            kernel.name,
            cache::key((kernel, &nvidia, variables))
        );
        let dir = cache::workspace(&tree, |dir| {
            let mut sources = files::mirror(&files::repo().join("tests/sim"), &["."], dir)?;
            sources.retain(|path| !path.ends_with("README.md"));
            let inputs = (&tree, cache::content_key(&sources)?);
            let what = format!("building the simulated GPU and NIC for {}", kernel.name);
            cache::step(&format!("sim/{}", kernel.name), inputs, &what, |out| {
                kernel
                    .make(dir)
                    .arg(format!("NV_DIR={}", nvidia.source.display()))
                    .args(variables)
                    .arg("CONFIG_DEBUG_INFO_BTF_MODULES=")
                    .arg("modules")
                    .run()?;
                files::sync(&dir.join("Module.symvers"), &out.join("Module.symvers"))?;
                super::collect_modules(dir, out)
            })
        })?;
        Ok(Self { dir })
    }

    /// The file of a module such as `nvidia` or `nvidia-peermem`.
    pub fn module(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.ko"))
    }

    /// The exports of all its modules.
    pub fn symvers(&self) -> PathBuf {
        self.dir.join("Module.symvers")
    }
}
