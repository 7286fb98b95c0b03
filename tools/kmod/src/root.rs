// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! A directory that stands for `/`: a host mount, a driver container or a saved tree.

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

/// As many links as the kernel follows in one path.
const LINK_LIMIT: u32 = 40;

/// Resolves paths as a process confined to the directory would.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    /// Where `path` is spelled below the root, with no link followed. For messages.
    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The existing file that `path` names. Absolute links start again at the root.
    pub fn resolve(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let mut inside = PathBuf::new();
        self.walk(&mut inside, path.as_ref(), &mut 0)?;
        Ok(self.0.join(inside))
    }

    /// The names in a directory, sorted; none if it cannot be read.
    pub fn list(&self, dir: impl AsRef<Path>) -> Vec<String> {
        let entries = self.resolve(dir).and_then(fs::read_dir).into_iter();
        let mut names: Vec<_> = entries
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    fn walk(&self, inside: &mut PathBuf, path: &Path, links: &mut u32) -> io::Result<()> {
        for component in path.components() {
            match component {
                Component::RootDir | Component::Prefix(_) => inside.clear(),
                Component::CurDir => {}
                Component::ParentDir => drop(inside.pop()),
                Component::Normal(name) => {
                    let file = self.0.join(&inside).join(name);
                    if !fs::symlink_metadata(&file)?.is_symlink() {
                        inside.push(name);
                        continue;
                    }
                    *links += 1;
                    if *links > LINK_LIMIT {
                        return Err(io::Error::other("too many levels of links"));
                    }
                    let target = fs::read_link(&file)?;
                    self.walk(inside, &target, links)
                        .map_err(|error| match error.kind() {
                            kind @ io::ErrorKind::NotFound => {
                                io::Error::new(kind, format!("dangling link to {target:?}"))
                            }
                            _ => error,
                        })?;
                }
            }
        }
        Ok(())
    }
}
