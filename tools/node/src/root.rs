// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Read-only access to the running system, a host mount or a saved tree.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

/// The most that one file may hold. Kernel symbols and a million regions both fit.
const MAX_FILE: u64 = 256 << 20;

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
pub struct Root(pub(crate) nv_peer_mem_kmod::Root);

impl Root {
    pub fn host() -> Self {
        Self::new("/")
    }

    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self(nv_peer_mem_kmod::Root::new(dir))
    }

    pub fn is_host(&self) -> bool {
        self.0.join("/") == Path::new("/")
    }

    pub fn exists(&self, path: &str) -> bool {
        self.0.resolve(path).is_ok()
    }

    /// Opens a regular file. A FIFO or a device in its place could block for ever.
    pub fn open(&self, path: &str) -> io::Result<File> {
        naming(path, || {
            let path = self.0.resolve(path)?;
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
            fs::read_dir(self.0.resolve(path)?)?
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
        let real = naming(path, || self.0.resolve(path))?;
        let below = real.strip_prefix(self.0.join("/")).unwrap_or(&real);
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
