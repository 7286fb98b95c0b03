// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! `/etc/infiniband/nv_peer_mem.conf`

mod shell;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure, Context, Result};

const PATH: &str = "/etc/infiniband/nv_peer_mem.conf";
const SIZE_LIMIT: u64 = 64 << 10;

/// The settings. A bad value is an error only for those who ask for it.
pub(crate) struct Config {
    pub(crate) path: PathBuf,
    /// `None` if there is no file.
    variables: Option<BTreeMap<String, shell::Variable>>,
}

impl Config {
    /// Reads the file that `CONFIG` names, or the usual one.
    pub(crate) fn load() -> Result<Self> {
        let chosen = std::env::var_os("CONFIG").filter(|path| !path.is_empty());
        Self::read(Path::new(&chosen.unwrap_or(PATH.into())))
    }

    fn read(path: &Path) -> Result<Self> {
        let parse = || text(path)?.map(|text| shell::variables(&text)).transpose();
        Ok(Self {
            variables: parse().with_context(|| path.display().to_string())?,
            path: path.to_owned(),
        })
    }

    /// Whether to load the module at boot. As in nv_peer_mem 1.3, commenting the line out means no.
    pub(crate) fn onboot(&self) -> Result<bool> {
        Ok(self.switch("ONBOOT")?.unwrap_or(self.variables.is_none()))
    }

    /// Whether to load the companion too.
    pub(crate) fn companion(&self) -> Result<bool> {
        Ok(self.switch("COMPANION")?.unwrap_or(true))
    }

    fn switch(&self, name: &str) -> Result<Option<bool>> {
        let Some(variable) = self.variables.as_ref().and_then(|all| all.get(name)) else {
            return Ok(None);
        };
        match variable.value.trim().to_lowercase().as_str() {
            "" => Ok(None),
            "yes" => Ok(Some(true)),
            "no" => Ok(Some(false)),
            _ => bail!(
                "{}: line {}: {name} is {:?}; write {name}=yes or {name}=no",
                self.path.display(),
                variable.line,
                variable.value
            ),
        }
    }
}

/// The file's text with Unix line ends, if there is a file.
fn text(path: &Path) -> Result<Option<String>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        // Opening a FIFO would block the boot.
        metadata => ensure!(metadata?.is_file(), "not a regular file"),
    }
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(SIZE_LIMIT + 1);
    file.read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= SIZE_LIMIT,
        "larger than 64 KiB; it needs only the line ONBOOT=yes"
    );
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]]));
        String::from_utf16_lossy(&units.collect::<Vec<_>>())
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    Ok(Some(text.replace("\r\n", "\n").replace('\r', "\n")))
}
