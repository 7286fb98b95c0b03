//! How a case ended.

use std::fmt;

use anyhow::{bail, Result};

/// Text by which the kernel reports that something is wrong with it.
const REPORTS: &[&str] = &[
    "BUG:",
    "WARNING:",
    "kernel BUG at",
    "Oops",
    "general protection fault",
    "Unable to handle kernel",
    "Kernel panic",
    "rust_kernel: panicked",
    "UBSAN:",
    "INFO: task",
    "INFO: trying to register non-static key",
    "new suspected memory leaks",
    "DMAR: [DMA",
    "Call Trace:",
    "Call trace:",
];

/// Where the stacks begin that the guest's init asks for after a timeout.
const STACK_DUMP: &str = "sysrq: Show Blocked State";

/// How a case ended. A kernel report outranks whatever else happened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed,
    /// The case returned this error.
    Failed(String),
    /// The kernel logged a warning, an oops, or a report of KASAN, lockdep, kmemleak, the IOMMU or
    /// the hung-task detector. This is its first telling line.
    Report(String),
    /// A program did not end in time; with what it had printed.
    Hung(String),
}

impl Outcome {
    /// The first report in a piece of the kernel's log.
    pub(super) fn report_in(log: &str) -> Option<Self> {
        log.lines()
            .take_while(|line| !line.contains(STACK_DUMP))
            .find(|line| REPORTS.iter().any(|report| line.contains(report)))
            .map(|line| line.split_once("] ").map_or(line, |(_time, text)| text))
            .map(|line| Self::Report(line.trim().to_owned()))
    }

    /// An error unless the case passed.
    pub fn into_result(self) -> Result<()> {
        match self {
            Self::Passed => Ok(()),
            other => bail!("{other}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed => f.write_str("passed"),
            Self::Failed(error) => f.write_str(error),
            Self::Report(line) => write!(f, "the kernel reported: {line}"),
            Self::Hung(printed) => write!(f, "timed out: {printed}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome;

    #[test]
    fn the_first_report_is_the_outcome() {
        for report in [
            "WARNING: CPU: 0 PID: 7 at lib/list_debug.c:29 __list_add_valid+0x1/0x2",
            "BUG: KASAN: slab-use-after-free in release+0x1/0x2",
            "WARNING: possible circular locking dependency detected",
            "kmemleak: 1 new suspected memory leaks (see /sys/kernel/debug/kmemleak)",
            "DMAR: [DMA Write NO_PASID] Request device [00:02.0] fault addr 0x1000",
        ] {
            let log = format!("[ 1.0] fine\r\n[ 2.0] {report}\r\n[ 2.1] Call Trace:\r\n");
            assert_eq!(
                Outcome::report_in(&log),
                Some(Outcome::Report(report.into()))
            );
        }
    }

    #[test]
    fn taints_and_requested_stacks_are_no_report() {
        let log = "[ 1.0] nvsim: loading out-of-tree module taints kernel.\n\
                   [ 9.0] sysrq: Show Blocked State\n\
                   [ 9.1] Call Trace:\n";
        assert_eq!(Outcome::report_in(log), None);
    }
}
