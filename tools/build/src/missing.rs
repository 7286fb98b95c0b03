// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Missing prerequisites, and the packages that supply them.

use std::fmt;
use std::fs;
use std::path::Path;

use nv_peer_mem_kmod::Root;

/// Something that the build needs and did not find.
#[derive(Debug)]
pub(crate) struct Missing {
    what: String,
    searched: Vec<String>,
    fix: String,
}

/// The outcome of a search.
pub(crate) type Found<T> = Result<T, Missing>;

impl Missing {
    pub(crate) fn new(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            searched: Vec::new(),
            fix: fix.into(),
        }
    }

    pub(crate) fn searched(mut self, places: impl IntoIterator<Item = String>) -> Self {
        self.searched.extend(places);
        self
    }
}

/// A place that was searched, and why it did not serve.
pub(crate) fn place(path: impl AsRef<Path>, verdict: impl fmt::Display) -> String {
    format!("{} ({verdict})", path.as_ref().display())
}

/// Every missing prerequisite of one run.
#[derive(Debug, Default)]
pub(crate) struct Report(Vec<Missing>);

impl Report {
    /// Records a failure, so that the search can go on.
    pub(crate) fn note<T>(&mut self, found: Found<T>) -> Option<T> {
        found.map_err(|missing| self.0.push(missing)).ok()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<Missing> for anyhow::Error {
    fn from(missing: Missing) -> Self {
        Report(vec![missing]).into()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.len() {
            1 => write!(f, "a prerequisite is missing")?,
            count => write!(f, "{count} prerequisites are missing")?,
        }
        for missing in &self.0 {
            write!(f, "\n\n* {}", missing.what)?;
            for place in &missing.searched {
                write!(f, "\n  searched: {place}")?;
            }
            write!(f, "\n  fix: {}", missing.fix)?;
        }
        Ok(())
    }
}

impl std::error::Error for Report {}

/// The family of distributions whose package names apply.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Distro {
    Debian,
    Ubuntu,
    RedHat,
    Other,
}

impl Distro {
    pub(crate) fn of(root: &Root) -> Self {
        let text = ["/etc/os-release", "/usr/lib/os-release"]
            .iter()
            .find_map(|file| root.resolve(file).and_then(fs::read_to_string).ok())
            .unwrap_or_default()
            .to_lowercase();
        let ids: Vec<_> = text
            .lines()
            .filter_map(|line| line.trim().split_once('='))
            .filter(|(key, _)| ["id", "id_like"].contains(key))
            .flat_map(|(_, ids)| ids.split(['"', '\'', ' ']))
            .collect();
        let is = |id| ids.contains(&id);
        if is("ubuntu") {
            Self::Ubuntu
        } else if is("debian") {
            Self::Debian
        } else if is("rhel") || is("fedora") || is("centos") {
            Self::RedHat
        } else {
            Self::Other
        }
    }

    /// The command that installs a package, given its name in each family.
    pub(crate) fn install(self, debian: &str, ubuntu: &str, red_hat: &str) -> String {
        match self {
            Self::Debian => format!("apt install {debian}"),
            Self::Ubuntu => format!("apt install {ubuntu}"),
            Self::RedHat => format!("dnf install {red_hat}"),
            Self::Other => format!("install what Debian calls {debian}, and Fedora {red_hat}"),
        }
    }
}
