//! Tests of the rig itself: it must notice each way in which a guest can go wrong.

use std::time::Duration;

use anyhow::{ensure, Result};
use rig::{Job, Kernel, Machine, Outcome};

pub fn jobs() -> Vec<Job> {
    vec![Job::host("harness/notices_faults", notices_faults)]
}

fn notices_faults() -> Result<()> {
    let mut machine = Machine::new(&Kernel::stock("6.12")?)?;
    machine.cpus = 1;
    machine.bar_bytes = 1 << 20;
    let mut guest = machine.boot("harness")?;
    let mut outcome = |case: &str, seconds| {
        guest.timeout = Duration::from_secs(seconds);
        guest.judge(|guest| guest.case(case, &[]).map(drop))
    };

    let seen = outcome("faults/wrong_bar_contents", 300);
    ensure!(
        matches!(&seen, Outcome::Failed(why) if why.contains("backing file: byte 0 is 0x00")),
        "a BAR without the pattern gave: {seen}"
    );
    let seen = outcome("faults/kernel_stack_trace", 300);
    ensure!(matches!(seen, Outcome::Report(_)), "a trace gave: {seen}");
    let seen = outcome("faults/none", 300);
    ensure!(seen == Outcome::Passed, "a sound case gave: {seen}");
    let seen = outcome("faults/hang", 1);
    ensure!(matches!(seen, Outcome::Hung(_)), "a hang gave: {seen}");

    let log = guest.log().to_owned();
    drop(guest);
    ensure!(log.exists(), "the log of a failed guest was not kept");
    rig::files::remove(&log)
}
