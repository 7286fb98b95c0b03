//! The verdict channel: one JSON message a line on the guest's second serial port.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{bail, ensure, Context, Result};
use serde::{Deserialize, Serialize};

use crate::pattern::Pattern;

/// What the host sends.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    /// Runs a program; answered by [`ToHost::Ended`] or [`ToHost::TimedOut`].
    Exec { argv: Vec<String>, seconds: u64 },
    /// Writes this line to the kernel's log; not answered.
    Mark(String),
    /// The result of [`ToHost::CheckBar`].
    Checked(Result<(), String>),
}

/// What the guest sends.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    Ready,
    Ended(Output),
    /// The program ran out of time, having printed this.
    TimedOut(String),
    /// Asks whether the BAR's backing file holds the pattern in these pieces, joined.
    CheckBar(Vec<Extent>, Pattern),
}

/// How a program in the guest ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    /// As a shell gives it: 128 plus the signal if killed, 127 if it could not start.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A piece of the simulated GPU's BAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: usize,
}

/// Writes one message.
pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// Reads one message.
pub fn receive<T: for<'a> Deserialize<'a>>(from: &mut impl BufRead) -> Result<T> {
    let mut line = String::new();
    ensure!(from.read_line(&mut line)? > 0, "the verdict channel closed");
    serde_json::from_str(&line).with_context(|| format!("bad message {line:?}"))
}

/// Opens the guest's end.
pub(crate) fn open() -> Result<BufReader<File>> {
    let path = if cfg!(target_arch = "aarch64") {
        "/dev/ttyAMA1"
    } else {
        "/dev/ttyS1"
    };
    let port = OpenOptions::new()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NOCTTY)
        .open(path)
        .with_context(|| format!("cannot open {path}"))?;
    // SAFETY: `termios` is plain data that outlives the calls, and the descriptor is open.
    let raw = unsafe {
        let mut modes = std::mem::zeroed();
        libc::tcgetattr(port.as_raw_fd(), &mut modes) == 0 && {
            libc::cfmakeraw(&mut modes);
            libc::tcsetattr(port.as_raw_fd(), libc::TCSANOW, &modes) == 0
        }
    };
    ensure!(raw, "{path}: {}", io::Error::last_os_error());
    Ok(BufReader::new(port))
}

/// Has the host compare the BAR's backing file with `pattern`, byte for byte. The guest's kernel
/// has no part in that check. Only one thread may ask at a time.
pub fn check_bar(extents: Vec<Extent>, pattern: Pattern) -> Result<()> {
    let mut port = open()?;
    send(port.get_ref(), &ToHost::CheckBar(extents, pattern))?;
    match receive(&mut port)? {
        ToGuest::Checked(result) => result.map_err(anyhow::Error::msg),
        other => bail!("the host answered {other:?}"),
    }
}
