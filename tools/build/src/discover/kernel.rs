// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The kernel's build tree.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nv_peer_mem_kmod::{Columns, Symvers};

use super::Target;
use crate::missing::{place, Found, Missing};

/// A tree that external modules can be built against.
pub(crate) struct Kernel {
    pub(crate) dir: PathBuf,
    pub(crate) config: Config,
    pub(crate) symvers: Symvers,
}

/// The options that are set in a kernel's configuration, without `CONFIG_` and quotes.
pub(crate) struct Config(pub(crate) BTreeMap<String, String>);

impl Config {
    pub(crate) fn read(dir: &Path) -> Option<Self> {
        let text = [".config", "include/config/auto.conf"]
            .iter()
            .find_map(|file| fs::read_to_string(dir.join(file)).ok())?;
        let options = text
            .lines()
            .filter_map(|line| line.strip_prefix("CONFIG_")?.split_once('='))
            .map(|(name, value)| (name.to_owned(), value.trim_matches('"').to_owned()));
        Some(Self(options.collect()))
    }

    pub(crate) fn get(&self, option: &str) -> Option<&str> {
        self.0.get(option).map(String::as_str)
    }

    pub(crate) fn has(&self, option: &str) -> bool {
        self.0.contains_key(option)
    }

    /// What `uname -m` prints there, if the module supports that architecture.
    pub(crate) fn machine(&self) -> Option<&'static str> {
        if self.has("X86_64") {
            Some("x86_64")
        } else if self.has("ARM64") && !self.has("CPU_BIG_ENDIAN") {
            Some("aarch64")
        } else {
            None
        }
    }
}

/// The release that the tree in `dir` builds modules for.
pub(crate) fn release(dir: &Path) -> Option<String> {
    let header = fs::read_to_string(dir.join("include/generated/utsrelease.h")).ok()?;
    Some(header.split('"').nth(1)?.to_owned())
}

/// The columns of a release whose own `Module.symvers` is not installed.
pub(crate) fn usual_columns(release: &str) -> Columns {
    let mut numbers = release.split(['.', '-']).map(str::parse::<u32>);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < (5, 4) => Columns::NoNamespace,
        (Some(Ok(5)), Some(Ok(5))) => Columns::NamespaceFirst,
        _ => Columns::NamespaceLast,
    }
}

/// Where the build tree is, or else the place that was searched.
pub(crate) fn locate(target: &Target) -> Result<PathBuf, String> {
    if let Some(kdir) = &target.kdir {
        return fs::canonicalize(kdir).map_err(|error| place(kdir, error));
    }
    let link = format!("/lib/modules/{}/build", target.release);
    let found = target.root.resolve(&link).or_else(|error| {
        let merged = target.root.resolve(format!("/usr{link}"));
        merged.map_err(|_| error)
    });
    found.map_err(|error| place(target.root.join(&link), error))
}

pub(crate) fn find(target: &Target) -> Found<Kernel> {
    let wanted = &target.release;
    let missing = |searched: String| {
        let headers = format!("linux-headers-{wanted}");
        let devel = format!("kernel-devel-uname-r = {wanted}");
        let install = target
            .distro
            .install(&headers, &headers, &format!("'{devel}'"));
        let what = format!("The headers of kernel {wanted} were not found");
        Missing::new(what, format!("{install}, or set KDIR")).searched([searched])
    };
    let dir = locate(target).map_err(missing)?;
    if let Some(other) = release(&dir).filter(|other| other != wanted) {
        return Err(missing(place(&dir, format!("belongs to kernel {other}"))));
    }
    let config = Config::read(&dir).ok_or_else(|| missing(place(&dir, "not configured")))?;
    let symvers =
        Symvers::open(dir.join("Module.symvers")).map_err(|error| missing(format!("{error:#}")))?;
    if config.machine().is_none() {
        return Err(Missing::new(
            format!("Kernel {wanted} is for neither x86-64 nor arm64"),
            "build for a kernel of one of those",
        ));
    }
    Ok(Kernel {
        dir,
        config,
        symvers,
    })
}
