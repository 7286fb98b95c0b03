//! Building `nv_peer_mem.ko`.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use crate::process::Run;
use crate::{cache, files, Kernel, Nvidia};

/// What a build of the module reads from the checkout.
const SOURCES: &[&str] = &["Cargo.toml", "Kbuild", "src", "bindings"];

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Flavour {
    Portable,
    Rfl,
}

impl Flavour {
    pub const ALL: [Self; 2] = [Self::Portable, Self::Rfl];

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Rfl => "rfl",
        }
    }

    /// The stock kernel on which `make test` runs it.
    pub fn usual_kernel(self) -> Result<Kernel> {
        match self {
            Self::Portable => Kernel::stock("6.12"),
            Self::Rfl => Kernel::stock("7.2")?.with_rust(),
        }
    }
}

impl fmt::Display for Flavour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A finished build.
#[derive(Clone, Debug)]
pub struct Module {
    /// `nv_peer_mem.ko`. Any other module that the build made lies beside it.
    pub path: PathBuf,
    /// All that the build printed.
    pub log: String,
    /// The build directory. A build of other sources for the same kernel reuses it.
    pub tree: PathBuf,
}

/// Builds the module against the providers whose exports are in `symvers`. `variables` go to
/// `make`, as in `CLIPPY=1`. Equal inputs are built once.
pub fn build(
    kernel: &Kernel,
    flavour: Flavour,
    symvers: &Path,
    variables: &[&str],
) -> Result<Module> {
    let nvidia = Nvidia::open()?;
    let label = format!("{flavour}-{}", kernel.name);
    let tree = format!("module-{label}-{}", cache::key((kernel, variables)));
    let out = cache::workspace(&tree, |dir| {
        let sources = files::mirror(files::repo(), SOURCES, dir)?;
        let inputs = (
            &tree,
            &nvidia,
            files::read(symvers)?,
            cache::content_key(&sources)?,
        );
        let what = format!("building the module: {flavour} on {}", kernel.name);
        cache::step(&format!("modules/{label}"), inputs, &what, |out| {
            // All of our code is compiled again, so that the log holds every warning. Only Rust's
            // `core` is left from earlier builds.
            for source in sources.iter().filter(|path| !path.ends_with("Kbuild")) {
                File::open(source)?.set_modified(SystemTime::now())?;
            }
            let printed = kernel
                .make(dir)
                .arg(format!("FLAVOUR={flavour}"))
                .arg(format!("NV_P2P_H={}", nvidia.nv_p2p_h().display()))
                .arg(format!("PEER_MEM_H={}", nvidia.peer_mem_h().display()))
                .arg(format!("KBUILD_EXTRA_SYMBOLS={}", symvers.display()))
                .args(variables)
                .arg("modules")
                .run()?;
            super::collect_modules(dir, out)?;
            files::write(out.join("log"), printed.stdout + &printed.stderr)
        })
    })?;
    Ok(Module {
        path: out.join("nv_peer_mem.ko"),
        log: files::text(out.join("log"))?,
        tree: cache::dir().join("work").join(tree),
    })
}
