// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The modules installed for one kernel, as modprobe sees them.

use std::collections::HashSet;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{ensure, Context, Result};

use crate::module::name_of_file;
use crate::{Module, Root};

const MODULE_DIRS: [&str; 2] = ["/lib/modules", "/usr/lib/modules"];
const CONFIG_DIRS: [&str; 3] = ["/etc/modprobe.d", "/run/modprobe.d", "/lib/modprobe.d"];
const SUFFIXES: [&str; 4] = [".ko", ".ko.xz", ".ko.zst", ".ko.gz"];

/// The order in which the distributions' depmod prefers files of one name.
const SEARCH_ORDER: [&str; 4] = ["updates", "extra", "kernel", "weak-updates"];

/// The releases that have a module directory below `root`.
pub fn installed_kernels(root: &Root) -> Vec<String> {
    let mut releases: Vec<_> = MODULE_DIRS.iter().flat_map(|dir| root.list(dir)).collect();
    releases.sort();
    releases.dedup();
    releases
}

/// `/lib/modules/RELEASE`.
#[derive(Debug)]
pub struct ModuleTree {
    root: Root,
    dir: PathBuf,
    /// Each module's name and its path inside the root.
    files: Vec<(String, PathBuf)>,
}

/// No module exports a symbol.
#[derive(Debug)]
pub struct NotFound {
    pub symbol: String,
    pub dir: PathBuf,
    /// One line for each candidate that could not be read.
    pub unreadable: Vec<String>,
}

impl fmt::Display for NotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dir = self.dir.display();
        write!(f, "no module in {dir} exports {}", self.symbol)?;
        self.unreadable
            .iter()
            .try_for_each(|error| write!(f, "; cannot read {error}"))
    }
}

impl std::error::Error for NotFound {}

impl ModuleTree {
    /// Reads `modules.dep`, or lists the files itself where depmod has yet to run.
    pub fn open(root: &Root, release: &str) -> Result<Self> {
        ensure!(
            Path::new(release).file_name() == Some(release.as_ref()),
            "{release:?} is not a kernel release"
        );
        let dirs = MODULE_DIRS.map(|dir| Path::new(dir).join(release));
        let dir = dirs.iter().find(|dir| root.resolve(dir).is_ok());
        let dir = dir.with_context(|| format!("{} is missing", root.join(&dirs[0]).display()))?;
        let mut tree = Self {
            root: root.clone(),
            dir: dir.clone(),
            files: Vec::new(),
        };
        let paths = match tree.text(dir.join("modules.dep")) {
            Some(index) => index
                .lines()
                .filter_map(|line| Some(dir.join(line.split_once(':')?.0)))
                .collect(),
            None => tree.scan(),
        };
        let mut seen = HashSet::new();
        tree.files = paths
            .into_iter()
            .map(|path| (name_of_file(&path), path))
            .filter(|(name, _)| seen.insert(name.clone()))
            .collect();
        Ok(tree)
    }

    /// The module that `modprobe --ignore-install NAME` would load, if there is one.
    pub fn module(&self, name: &str) -> Result<Option<Module>> {
        let name = name.replace('-', "_");
        let file = self.files.iter().find(|(known, _)| *known == name);
        file.map(|(_, path)| self.read(path)).transpose()
    }

    /// The module that supplies `symbol`, judged by its exports and not by its name.
    ///
    /// Names only decide the order of reading: first the driver that `modprobe nvidia` is
    /// redirected to, then depmod's choice, then the usual names. Without depmod's index of
    /// symbols, every other module follows.
    pub fn provider(&self, symbol: &str) -> Result<Module, NotFound> {
        let index = self.text(self.dir.join("modules.symbols"));
        let alias = format!("alias symbol:{symbol} ");
        let indexed: Vec<_> = index
            .iter()
            .flat_map(|index| index.lines())
            .filter_map(|line| Some(line.strip_prefix(&alias)?.trim().replace('-', "_")))
            .collect();
        let family = symbol.split('_').next().unwrap_or(symbol);
        let redirected = self.redirections(family);
        let rank = |name: &String| match name.as_str() {
            _ if redirected.contains(name) => 0,
            _ if indexed.contains(name) => 1,
            "ib_core" | "ib_uverbs" if family == "ib" => 2,
            _ if name == family => 2,
            _ if name.starts_with(family) => 3,
            _ => 4,
        };
        let mut candidates: Vec<_> = self
            .files
            .iter()
            .map(|(name, path)| (rank(name), path))
            .filter(|&(rank, _)| rank < 3 || index.is_none() || rank == 3 && family != "ib")
            .collect();
        candidates.sort_by_key(|&(rank, _)| rank);

        let mut unreadable = Vec::new();
        for (rank, path) in candidates {
            match self.read(path) {
                Ok(module) if module.export(symbol).is_some() => return Ok(module),
                Ok(_) => {}
                Err(error) => {
                    unreadable.push(format!("{error:#}"));
                    // This is the file that modprobe would try; another one is no substitute.
                    if rank < 2 {
                        break;
                    }
                }
            }
        }
        Err(NotFound {
            symbol: symbol.to_owned(),
            dir: self.root.join(&self.dir),
            unreadable,
        })
    }

    /// The words of the `alias` and `install` rules for `name`. Debian selects one of several
    /// installed drivers with `install nvidia modprobe -i nvidia-current`.
    fn redirections(&self, name: &str) -> Vec<String> {
        let mut words = Vec::new();
        for dir in CONFIG_DIRS {
            let files = self.root.list(dir).into_iter();
            for file in files.filter(|file| file.ends_with(".conf")) {
                let rules = self.text(Path::new(dir).join(file)).unwrap_or_default();
                for rule in rules.lines() {
                    let rule: Vec<_> = rule.split_whitespace().collect();
                    if matches!(rule[..], ["alias" | "install", module, ..] if module == name) {
                        let targets = rule[2..].iter().map(|word| word.trim_end_matches(';'));
                        words.extend(targets.map(|word| word.replace('-', "_")));
                    }
                }
            }
        }
        words
    }

    fn read(&self, path: &Path) -> Result<Module> {
        let file = self.root.resolve(path);
        Module::open(file.with_context(|| self.root.join(path).display().to_string())?)
    }

    fn text(&self, path: PathBuf) -> Option<String> {
        let file = self.root.resolve(path).ok().filter(|file| file.is_file())?;
        Some(String::from_utf8_lossy(&fs::read(file).ok()?).into_owned())
    }

    /// Every module file, the preferred ones first.
    fn scan(&self) -> Vec<PathBuf> {
        let mut found = Vec::new();
        let mut pending = vec![self.dir.clone()];
        while let Some(dir) = pending.pop() {
            let Ok(real) = self.root.resolve(&dir) else {
                continue;
            };
            for name in self.root.list(&dir) {
                if SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
                    found.push(dir.join(name));
                } else if name != "build"
                    && name != "source"
                    && fs::symlink_metadata(real.join(&name)).is_ok_and(|file| file.is_dir())
                {
                    pending.push(dir.join(name));
                }
            }
        }
        found.sort_by_cached_key(|path| {
            let mut tops = SEARCH_ORDER.iter();
            let rank = tops.position(|top| path.starts_with(self.dir.join(top)));
            (rank.unwrap_or(SEARCH_ORDER.len()), path.clone())
        });
        found
    }
}
