//! Pausing, watching and failing the simulators at named points.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::uapi;

pub(super) const CONTROL_DEVICE: &str = "/dev/nvsim";

/// Long enough for a debug kernel under emulation on a busy host.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
enum Action {
    Pause,
    Watch,
    Fail,
    FailAlways,
}

/// Where a trap is to spring.
#[derive(Clone, Copy, Debug)]
pub struct TrapSpec<'a> {
    point: &'a str,
    tid: u32,
    skip: u32,
}

impl TrapSpec<'_> {
    /// Only for the thread with this kernel id.
    pub fn thread(self, tid: u32) -> Self {
        Self { tid, ..self }
    }

    /// Lets this many matches pass first.
    pub fn skip(self, skip: u32) -> Self {
        Self { skip, ..self }
    }

    /// Parks one task until the trap is released.
    pub fn pause(self) -> io::Result<Trap> {
        self.arm(Action::Pause, 0)
    }

    /// Only notes that a task came by.
    pub fn watch(self) -> io::Result<Trap> {
        self.arm(Action::Watch, 0)
    }

    /// Fails one call with a positive errno.
    pub fn fail(self, errno: i32) -> io::Result<Trap> {
        self.arm(Action::Fail, errno)
    }

    /// Fails every call until the trap is released.
    pub fn fail_always(self, errno: i32) -> io::Result<Trap> {
        self.arm(Action::FailAlways, errno)
    }

    fn arm(self, action: Action, errno: i32) -> io::Result<Trap> {
        let file = uapi::open(CONTROL_DEVICE)?;
        let request = uapi::Arm {
            point: uapi::Name::new(self.point)?,
            action: action as u32,
            tid: self.tid,
            skip: self.skip,
            error: errno.unsigned_abs(),
        };
        request
            .send(&file)
            .map_err(|error| uapi::about(self.point, error))?;
        Ok(Trap {
            file,
            point: self.point.to_owned(),
        })
    }
}

/// The first task that sprang a trap.
#[derive(Clone, Debug)]
pub struct Hit {
    pub tid: u32,
    pub point: String,
}

/// An armed trap. Dropping it releases it. Its file polls readable once it has sprung.
#[derive(Debug)]
pub struct Trap {
    file: File,
    point: String,
}

impl Trap {
    /// Starts a trap on a point, or on a prefix such as `driver.*`. An unknown name fails to arm.
    pub fn at(point: &str) -> TrapSpec<'_> {
        TrapSpec {
            point,
            tid: 0,
            skip: 0,
        }
    }

    /// Waits for a hit that must come.
    pub fn wait(&self) -> io::Result<Hit> {
        let never = || uapi::about(&self.point, io::ErrorKind::TimedOut.into());
        self.wait_for(PATIENCE)?.ok_or_else(never)
    }

    pub fn wait_for(&self, timeout: Duration) -> io::Result<Option<Hit>> {
        let timeout_ms = timeout.as_millis().try_into().unwrap_or(u32::MAX);
        let request = uapi::Wait {
            timeout_ms,
            ..Default::default()
        };
        match request.send(&self.file) {
            Ok(reply) => Ok(Some(Hit {
                tid: reply.tid,
                point: reply.point.text(),
            })),
            Err(error) if error.raw_os_error() == Some(libc::ETIMEDOUT) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The hit so far, without waiting.
    pub fn hit(&self) -> io::Result<Option<Hit>> {
        self.wait_for(Duration::ZERO)
    }

    /// Disarms the trap and lets a parked task go on.
    pub fn release(self) {}
}

impl AsFd for Trap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        // Closing would not do: a forked child may hold the file too. The request cannot fail.
        let _ = uapi::Release {}.send(&self.file);
    }
}
