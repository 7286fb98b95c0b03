//! Deliberate faults, with which the rig tests itself.

use anyhow::Result;

use crate::channel::{check_bar, Extent};
use crate::pattern::Pattern;
use crate::{cases, Case};

pub const CASES: &[Case] = cases!("faults": none, wrong_bar_contents, kernel_stack_trace, hang);

fn none() -> Result<()> {
    Ok(())
}

fn wrong_bar_contents() -> Result<()> {
    check_bar(vec![Extent { offset: 0, len: 64 }], Pattern(1))
}

/// Exits successfully after making the kernel log a stack trace.
fn kernel_stack_trace() -> Result<()> {
    Ok(std::fs::write("/proc/sysrq-trigger", "l")?)
}

fn hang() -> Result<()> {
    loop {
        std::thread::park();
    }
}
