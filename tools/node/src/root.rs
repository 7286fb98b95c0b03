// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Read-only access to the running system, a host mount or a saved tree.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

/// The most that one file may hold. Kernel symbols and a million regions both fit.
const MAX_FILE: u64 = 256 << 20;
/// The kernel's own limit.
const MAX_LINKS: usize = 40;

#[derive(clap::Args)]
pub struct RootArg {
    /// Read proc, sys, lib/modules and etc below DIR: a host mount or a saved tree
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = parse)]
    pub root: Root,
}

fn parse(dir: &str) -> io::Result<Root> {
    fs::read_dir(dir)?;
    Ok(Root::new(fs::canonicalize(dir)?))
}

/// The directory that stands for `/`. Errors name the path as the node itself sees it.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    pub fn host() -> Self {
        Self::new("/")
    }

    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    pub fn is_host(&self) -> bool {
        self.0 == Path::new("/")
    }

    /// Where `path` really is. Links are followed as after `chroot`, so an absolute link in a host
    /// mount does not lead into the container that mounted it.
    pub fn resolve(&self, path: &str) -> io::Result<PathBuf> {
        if self.is_host() {
            return Ok(path.into());
        }
        let steps = |path: &Path| -> Vec<OsString> {
            let named = |c: &Component| matches!(c, Component::Normal(_) | Component::ParentDir);
            path.components()
                .rev()
                .filter(named)
                .map(|c| c.as_os_str().into())
                .collect()
        };
        let (mut here, mut pending, mut links) = (self.0.clone(), steps(path.as_ref()), 0);
        while let Some(step) = pending.pop() {
            if step == ".." {
                if here != self.0 {
                    here.pop();
                }
                continue;
            }
            here.push(step);
            let Ok(target) = fs::read_link(&here) else {
                continue;
            };
            links += 1;
            if links > MAX_LINKS {
                return Err(io::Error::other("too many levels of symbolic links"));
            }
            here.pop();
            if target.is_absolute() {
                here.clone_from(&self.0);
            }
            pending.extend(steps(&target));
        }
        Ok(here)
    }

    pub fn exists(&self, path: &str) -> bool {
        self.resolve(path).is_ok_and(|path| path.exists())
    }

    /// Opens a regular file. A FIFO or a device in its place could block for ever.
    pub fn open(&self, path: &str) -> io::Result<File> {
        naming(path, || {
            let path = self.resolve(path)?;
            let metadata = fs::metadata(&path)?;
            if !metadata.is_file() {
                return Err(io::Error::other("not a regular file"));
            }
            if metadata.len() > MAX_FILE {
                return Err(io::Error::other("larger than 256 MiB"));
            }
            File::open(path)
        })
    }

    /// At most the first `limit` bytes.
    pub fn head(&self, path: &str, limit: u64) -> io::Result<Vec<u8>> {
        let (file, mut bytes) = (self.open(path)?, Vec::new());
        naming(path, || file.take(limit).read_to_end(&mut bytes))?;
        Ok(bytes)
    }

    /// The whole file, without the white space around it.
    pub fn text(&self, path: &str) -> io::Result<String> {
        let bytes = self.head(path, MAX_FILE + 1)?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(malformed(path, "larger than 256 MiB"));
        }
        Ok(String::from_utf8_lossy(&bytes)
            .trim_start_matches('\u{feff}')
            .trim()
            .to_owned())
    }

    /// The names in a directory, with `mlx5_2` before `mlx5_10`.
    pub fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let mut names: Vec<String> = naming(path, || {
            fs::read_dir(self.resolve(path)?)?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect()
        })?;
        names.sort_by_cached_key(|name| {
            let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
            (stem.to_owned(), name.len(), name.clone())
        });
        Ok(names)
    }

    /// The components of the path that `path` leads to.
    pub fn target(&self, path: &str) -> io::Result<Vec<String>> {
        let real = naming(path, || {
            let real = self.resolve(path)?;
            match self.is_host() {
                true => fs::canonicalize(real),
                false => fs::metadata(&real).map(|_| real),
            }
        })?;
        let below = real.strip_prefix(&self.0).unwrap_or(&real);
        Ok(below
            .iter()
            .map(|name| name.to_string_lossy().into_owned())
            .collect())
    }
}

fn naming<T>(path: &str, read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    read().map_err(|error| {
        let cause = match error.kind() {
            ErrorKind::NotFound => "no such file".to_owned(),
            ErrorKind::PermissionDenied => "permission denied".to_owned(),
            _ => error.to_string(),
        };
        io::Error::new(error.kind(), format!("cannot read {path}: {cause}"))
    })
}

/// The error for a file that was read but makes no sense.
pub(crate) fn malformed(path: &str, what: &str) -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        format!("cannot understand {path}: {what}"),
    )
}

/// Makes a missing file `None`, and keeps every other error.
pub(crate) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
