//! Running one operation in the middle of another.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure, Context, Result};

use super::watch::is_idle;
use crate::setup::PATIENCE;
use crate::sim::{Hit, Trap, TrapSpec};

/// What two operations returned.
pub struct Race<A, B> {
    pub first: A,
    pub second: B,
    /// Whether the second ended while the first was paused, rather than waiting for it.
    pub overtook: bool,
}

pub fn require_one_cpu() -> Result<()> {
    let cpus = thread::available_parallelism()?;
    ensure!(cpus.get() == 1, "this guest has {cpus} CPUs and needs one");
    Ok(())
}

/// Pauses `first` at `point`, which it must reach, and runs `second` there.
pub fn interleave<A: Send, B: Send>(
    point: &str,
    first: impl FnOnce() -> A + Send,
    second: impl FnOnce() -> B + Send,
) -> Result<Race<A, B>> {
    let (hit, race) = interleave_at(Trap::at(point), first, |_| second())?;
    hit.with_context(|| format!("nothing came by {point}"))?;
    Ok(race)
}

/// Runs `first` until it, or the client's worker, is paused at `point`. Then runs `second` until it
/// ends or blocks, and lets both finish. If nothing comes by the point, they run one after the other.
pub fn interleave_at<A: Send, B: Send>(
    point: TrapSpec,
    first: impl FnOnce() -> A + Send,
    second: impl FnOnce(Option<&Hit>) -> B + Send,
) -> Result<(Option<Hit>, Race<A, B>)> {
    thread::scope(|scope| {
        let trap = point.pause()?;
        let first = scope.spawn(first);
        until(|| Ok((first.is_finished() || trap.hit()?.is_some()) && is_idle()?))?;
        let hit = trap.hit()?;
        let trap = hit.is_some().then_some(trap);

        let seen = hit.clone();
        let second = scope.spawn(move || second(seen.as_ref()));
        until(|| Ok(second.is_finished() || is_idle()?))?;
        let overtook = second.is_finished();
        drop(trap);

        let panicked = |_| anyhow!("a thread panicked");
        let race = Race {
            first: first.join().map_err(panicked)?,
            second: second.join().map_err(panicked)?,
            overtook,
        };
        Ok((hit, race))
    })
}

/// Polls `done`, leaving the guest's one CPU to others in between.
fn until(mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    loop {
        thread::sleep(Duration::from_millis(2));
        if done()? {
            return Ok(());
        }
        ensure!(
            start.elapsed() < PATIENCE,
            "the guest does not come to rest"
        );
    }
}
