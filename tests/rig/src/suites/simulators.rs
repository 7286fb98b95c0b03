//! Tests of the simulated GPU and NIC, with NVIDIA's client.

use anyhow::Result;
use guest::cases::simulators::{CASES, VERBS_CASES};
use rig::{Job, Kernel, Machine, Sim};

pub fn jobs() -> Vec<Job> {
    let job = |name, machine: fn() -> Result<Machine>, dma| {
        Job::guest(name, machine)
            .cases(CASES, &[dma])
            .cases(VERBS_CASES, &[])
    };
    vec![
        job(
            "sim/6.12",
            || machine(Kernel::stock("6.12")?, false),
            "direct",
        ),
        job(
            "sim/7.2-iommu",
            || machine(Kernel::stock("7.2")?, true),
            "iommu",
        )
        .slow(),
        job("sim/debug", || machine(Kernel::debug()?, false), "direct").slow(),
    ]
}

fn machine(kernel: Kernel, iommu: bool) -> Result<Machine> {
    let mut machine = Machine::simulated(&kernel, &Sim::with_verbs(&kernel)?)?;
    machine.iommu = iommu;
    Ok(machine)
}
