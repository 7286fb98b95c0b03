//! Small kernels built from Debian's source.

use anyhow::{ensure, Result};

use super::kernel::{Arch, Kernel, BUILD_TOOLS};
use crate::process::{jobs, Run};
use crate::{cache, files};

/// The options that every guest needs on top of `tinyconfig`, for any architecture.
pub const GUEST_CONFIG: &str = include_str!("../../config/guest.config");

impl Kernel {
    /// 7.2 with KASAN, lockdep, kmemleak and fault injection. It builds either flavour.
    pub fn debug() -> Result<Self> {
        let debug = include_str!("../../config/debug.config");
        Self::stock("7.2")?.rebuilt("debug", Arch::Amd64, &[GUEST_CONFIG, debug])
    }

    /// This kernel's source, built by LLVM from `tinyconfig` and the configuration `fragments`.
    /// An option that does not end up as written is an error.
    pub fn rebuilt(&self, name: &str, arch: Arch, fragments: &[&str]) -> Result<Self> {
        let source = self.source()?;
        self.root.install(BUILD_TOOLS)?;
        self.root.install(&["clang", "lld", "llvm"])?;
        let (kernel_arch, image) = match arch {
            Arch::Amd64 => ("x86_64", "arch/x86/boot/bzImage"),
            Arch::Arm64 => ("arm64", "arch/arm64/boot/Image"),
        };
        let make_vars = vec!["LLVM=1".to_owned(), format!("ARCH={kernel_arch}")];
        let options: Vec<_> = fragments
            .iter()
            .flat_map(|fragment| fragment.lines())
            .filter(|line| line.starts_with("CONFIG_"))
            .collect();

        // The tree is kept when the options change, so that only what they affect is rebuilt.
        let tree = format!("kernel-{name}-{}", cache::key((&source, arch)));
        let build = cache::dir().join("work").join(&tree);
        let what = format!("building the {name} kernel (20 to 30 core-minutes)");
        let dir = cache::step(&tree, &options, &what, |out| {
            cache::workspace(&tree, |build| {
                let make = |targets: &[&str]| {
                    let mut command = self.root.command("make");
                    command.arg("-C").arg(&source).args(&make_vars);
                    command.arg(format!("O={}", build.display())).arg(jobs());
                    command.args(targets).run()
                };
                let config = build.join(".config");
                make(&["tinyconfig"])?;
                files::write(&config, files::text(&config)? + &options.join("\n") + "\n")?;
                make(&["olddefconfig"])?;
                let lost = lost_options(&options, &files::text(&config)?);
                ensure!(lost.is_empty(), "Kconfig overrode {}", lost.join(" "));
                make(&["all"])?;
                let destination = format!("INSTALL_MOD_PATH={}", out.display());
                make(&["modules_install", "INSTALL_MOD_STRIP=1", &destination])?;
                std::fs::copy(build.join(image), out.join("image"))?;
                Ok(())
            })
        })?;
        let release = files::text(build.join("include/config/kernel.release"))?;
        let release = release.trim().to_owned();
        Ok(Self {
            name: name.into(),
            arch,
            image: dir.join("image"),
            modules: dir.join("lib/modules").join(&release),
            release,
            build,
            make_vars,
            ..self.clone()
        })
    }
}

/// Those of the `wanted` lines that the finished `config` does not honour.
fn lost_options<'a>(wanted: &[&'a str], config: &str) -> Vec<&'a str> {
    let honoured = |option: &str| match option.strip_suffix("=n") {
        Some(name) => !config.contains(&format!("\n{name}=")),
        None => config.lines().any(|line| line == option),
    };
    wanted.iter().copied().filter(|o| !honoured(o)).collect()
}
