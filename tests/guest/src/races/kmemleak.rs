//! The kernel's search for memory that nothing points to.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{ensure, Context, Result};

const CONTROL: &str = "/sys/kernel/debug/kmemleak";

/// kmemleak reports no object that is younger than five seconds.
const MINIMUM_AGE: Duration = Duration::from_millis(5_500);

/// Fails with the leaks since the boot.
pub fn scan() -> Result<()> {
    // An object counts only once its contents have stayed the same from one scan to the next.
    let scan = || fs::write(CONTROL, "scan").context("kmemleak is off");
    scan()?;
    thread::sleep(MINIMUM_AGE);
    scan()?;
    let leaks = fs::read_to_string(CONTROL)?;
    let start: Vec<_> = leaks.lines().take(60).collect();
    ensure!(leaks.is_empty(), "kmemleak found:\n{}", start.join("\n"));
    Ok(())
}
