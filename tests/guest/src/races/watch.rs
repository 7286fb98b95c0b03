//! Telling a guest that is slow from one in which nothing more will happen.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{self, Command};
use std::sync::{mpsc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{bail, Context, Result};

use crate::setup::wait_until;

/// How the error for a deadlock begins.
pub const HANG: &str = "hang:";

/// Whether every task but the caller sleeps.
///
/// With one CPU this is exact, however busy the host is. With more, a task that has just been woken
/// may be missed.
pub fn is_idle() -> Result<bool> {
    // On the debug kernel, opening it for each poll would take most of the guest's time.
    static LOAD: OnceLock<Option<File>> = OnceLock::new();
    let file = LOAD.get_or_init(|| File::open("/proc/loadavg").ok());
    let mut load = [0; 64];
    let file = file.as_ref().context("cannot open /proc/loadavg")?;
    file.read_at(&mut load, 0)?;
    let tasks = load.split(|&byte| byte == b' ').nth(3);
    Ok(tasks.context("bad /proc/loadavg")?.starts_with(b"1/"))
}

/// Retries `check` until it passes, or the guest has been idle for so long that it never will.
pub fn eventually(mut check: impl FnMut() -> Result<()>) -> Result<()> {
    const IDLE_POLLS: u32 = 200;

    let (mut last, mut idle) = (Ok(()), 0);
    let waited = wait_until("the guest came to rest", || {
        last = check();
        if last.is_ok() {
            return Ok(true);
        }
        idle += u32::from(is_idle()?);
        Ok(idle == IDLE_POLLS)
    });
    last.and(waited)
}

/// Runs `case` with our arguments in a process of its own, and fails soon if that deadlocks.
///
/// A process with a thread that is stuck in the kernel cannot exit, so it cannot report that itself.
pub fn supervise(case: &str) -> Result<()> {
    const POLL: Duration = Duration::from_millis(250);
    const STUCK_POLLS: u32 = 24;

    let mut child = Command::new("/proc/self/exe")
        .arg(case)
        .args(std::env::args().skip(2))
        .spawn()?;
    let (ended, status) = mpsc::channel();
    thread::spawn(move || ended.send(child.wait()));

    let (mut stuck, mut polls) = (Vec::new(), 0);
    while polls < STUCK_POLLS {
        if let Ok(status) = status.recv_timeout(POLL) {
            let status = status?;
            // It has printed its own error.
            process::exit(status.code().with_context(|| status.to_string())?);
        }
        if !is_idle()? {
            continue;
        }
        let now = sleepers()?;
        polls = if !now.is_empty() && now == stuck {
            polls + 1
        } else {
            0
        };
        stuck = now;
    }
    let mut places: Vec<_> = stuck.into_iter().map(|sleeper| sleeper.place).collect();
    places.sort();
    bail!("{HANG} blocked in {}", places.join(" and "))
}

/// A thread in uninterruptible sleep. One that a trap has paused is in another state.
#[derive(PartialEq, Eq)]
struct Sleeper {
    /// The kernel function that it waits in.
    place: String,
    /// Changes if it has run meanwhile.
    switches: String,
}

/// The sleepers among the processes that were started after this one.
fn sleepers() -> Result<Vec<Sleeper>> {
    let mut found = Vec::new();
    for entry in fs::read_dir("/proc")?.flatten() {
        let pid = entry.file_name().to_string_lossy().parse::<u32>();
        if !pid.is_ok_and(|pid| pid > process::id()) {
            continue;
        }
        // A task may be gone at any moment.
        let tasks = fs::read_dir(entry.path().join("task"));
        for task in tasks.into_iter().flatten().flatten() {
            let read = |file| fs::read_to_string(task.path().join(file)).unwrap_or_default();
            let status = read("status");
            if status.contains("State:\tD") {
                let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
                found.push(Sleeper {
                    place: read("wchan"),
                    switches: switches.collect(),
                });
            }
        }
    }
    Ok(found)
}
