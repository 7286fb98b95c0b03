//! Tests of the simulated GPU and NIC, with NVIDIA's client.

use anyhow::Result;
use guest::cases::simulators::{CASES, SYSFS_CASES, VERBS_CASES};
use rig::{Job, Kernel, Machine, Nvidia, Root, Sim};

pub fn jobs() -> Vec<Job> {
    let job = |name, machine: fn() -> Result<Machine>, dma| {
        Job::guest(name, machine)
            .cases(CASES, &[dma])
            .cases(VERBS_CASES, &[])
    };
    vec![
        job(
            "sim/6.12",
            || with_verbs(Kernel::stock("6.12")?, false),
            "direct",
        ),
        job(
            "sim/7.2",
            || with_verbs(Kernel::stock("7.2")?, true),
            "iommu",
        )
        .slow(),
        job(
            "sim/debug",
            || with_verbs(Kernel::debug()?, false),
            "direct",
        )
        .slow(),
        Job::guest("sim/5.10-driver-535", oldest)
            .cases(CASES, &["direct"])
            .cases(SYSFS_CASES, &[])
            .slow(),
    ]
}

fn with_verbs(kernel: Kernel, iommu: bool) -> Result<Machine> {
    let mut machine = Machine::simulated(&kernel, &Sim::with_verbs(&kernel)?)?;
    machine.iommu = iommu;
    Ok(machine)
}

fn oldest() -> Result<Machine> {
    let kernel = Kernel::stock_in(&Root::mixed()?, "5.10")?;
    let driver = Nvidia::bookworm("nvidia-open-kernel-dkms")?;
    let source = format!("NV_DIR={}", driver.source.display());
    Machine::simulated(&kernel, &Sim::build(&kernel, &[&source])?)
}
