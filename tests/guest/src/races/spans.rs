//! A range of several allocations meets failures, frees and kills while it is being pinned.

use anyhow::{ensure, Context, Result};

use super::failures::{starve_registrations, write_off_lost_pin, Counted};
use super::interleave::interleave_at;
use super::process::{linger, Child};
use super::stage::{Core, Pinning, Stage};
use super::sweeps::each_step;
use super::{Kind, Scenario};
use crate::sim::{Buffer, Gpu, Layout, Nic, Region, Trap, GPU_PAGE};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(range_of_several_allocations)
        .compared()
        .modes(Pinning::DRIVER_MAPPED),
    scenario!(span_without_persistent_pins).modes(&[Pinning::Mig]),
    on_one_core(scenario!(killed_during_a_span)),
    on_one_core(scenario!(others_register_during_a_span)).modes(&[Pinning::Persistent]),
    on_one_core(scenario!(span_on_eight_nics_is_put_in_linear_time)).modes(&[Pinning::Persistent]),
    on_one_core(scenario!(each_call_of_a_span_fails)).kind(Kind::Long),
    on_one_core(scenario!(piece_freed_at_each_step_of_a_span)).kind(Kind::Long),
    on_one_core(scenario!(each_allocation_of_a_span_fails)).kind(Kind::Injected),
];

/// A span is always persistent, so the RDMA core's generation has no part in these.
const fn on_one_core(scenario: Scenario) -> Scenario {
    scenario.modes(Pinning::DRIVER_MAPPED).cores(&[Core::G3])
}

const PAGES: [u64; 3] = [1, 2, 1];

fn span(gpu: &Gpu) -> Result<Buffer> {
    Ok(gpu.alloc_span(&PAGES.map(|pages| pages * GPU_PAGE), Layout::SCATTERED)?)
}

/// Checks that the NIC reaches both sides of every boundary.
fn check_whole(region: &Region, buffer: &Buffer) -> Result<()> {
    for &boundary in buffer.boundaries() {
        let old = buffer.read(boundary - 4, 8);
        let new: Vec<u8> = old.into_iter().map(|byte| !byte).collect();
        region.write(boundary - 4, &new)?;
        ensure!(buffer.read(boundary - 4, 8) == new, "it maps other memory");
    }
    Ok(())
}

fn range_of_several_allocations(stage: &mut Stage) -> Result<()> {
    let buffer = span(&stage.gpu)?;
    let region = stage.register(&buffer).context("a span is refused")?;
    check_whole(&region, &buffer)?;
    buffer.free()?;
    ensure!(!stage.is_revocable(&region), "the revoking client took it");
    stage.check_freed(&region)
}

fn span_without_persistent_pins(stage: &mut Stage) -> Result<()> {
    let buffer = span(&stage.gpu)?;
    let refusal = stage.register(&buffer).err().context("it was accepted")?;
    ensure!(refusal.errno == libc::EOPNOTSUPP, "{refusal}");
    stage.take_log()?;
    stage.check_released()
}

/// The signal comes in the tenth call to pin, or to map, of 64 pieces.
fn killed_during_a_span(stage: &mut Stage) -> Result<()> {
    for (point, counter) in [
        ("driver.rm_get_persistent", "total_pins"),
        ("driver.rm_dma_map", "total_mappings"),
    ] {
        let before = stage.simulator()?;
        let trap = Trap::at(point).skip(9).pause()?;
        let victim = Child::fork(|| {
            let buffer = Gpu::open()?.alloc_span(&[GPU_PAGE; 64], Layout::CONTIGUOUS)?;
            let _region = Nic::open()?.register(buffer.address(), buffer.size())?;
            linger()
        })?;
        trap.wait()?;
        victim.signal();
        trap.release();
        victim.kill()?;
        stage.check_clean()?;
        let calls = stage.simulator()?.since(&before)[counter];
        ensure!((10..=11).contains(&calls), "{counter} rose by {calls}");
    }
    stage.expect_module(&[("failures_killed", 2)])
}

fn others_register_during_a_span(stage: &mut Stage) -> Result<()> {
    let (long, short) = (span(&stage.gpu)?, stage.buffer()?);
    let midway = Trap::at("driver.get_persistent.done").skip(3);
    let (hit, race) = interleave_at(midway, || stage.register(&long), |_| stage.register(&short))?;
    ensure!(hit.is_some() && race.overtook, "it waited for the span");
    stage.check_maps(&race.second?, &short)?;
    check_whole(&race.first?, &long)
}

/// Put one region after another, they would make the driver walk 7 × 128 × 128 / 2 allocations.
fn span_on_eight_nics_is_put_in_linear_time(stage: &mut Stage) -> Result<()> {
    const PIECES: usize = 128;

    let sizes = [2 << 20; PIECES];
    let buffer = stage.gpu.alloc_span(&sizes, Layout::CONTIGUOUS.hollow())?;
    let regions = (0..8).map(|_| stage.register(&buffer));
    let mut regions = regions.collect::<Result<Vec<_>, _>>()?;
    let before = stage.simulator()?;
    regions.drain(..7);
    let (midway, kept) = (stage.simulator()?, stage.counted("kept_pins"));
    drop(regions);

    let steps = stage.simulator()?.since(&before)["put_steps"];
    ensure!(steps == 8 * PIECES as i64, "the driver took {steps} steps");
    ensure!(kept? == 7 * PIECES as u64, "kept_pins is wrong");
    ensure!(midway["mapped_pages"] * 8 == before["mapped_pages"]);
    Ok(())
}

fn each_call_of_a_span_fails(stage: &mut Stage) -> Result<()> {
    stage.reload()?;
    each_step(stage, 60, |stage, point| {
        let buffer = span(&stage.gpu)?;
        let trap = point.fail(libc::EIO)?;
        let registration = stage.register(&buffer);
        let hit = trap.hit()?;
        trap.release();
        let at = hit.as_ref().map_or("", |hit| &hit.point);
        match registration {
            Ok(region) => {
                // A failed put, or any failure as the revoking client lets go, costs only that pin.
                let harmless = at == "driver.put_persistent" || stage.mode == Pinning::Revoking;
                let harmless = harmless || stage.is_unwatched()?;
                ensure!(at.is_empty() || harmless, "{at} was ignored");
                check_whole(&region, &buffer)?;
            }
            Err(refusal) => {
                let errno = if at == "driver.alloc" {
                    libc::ENOMEM
                } else {
                    libc::EIO
                };
                ensure!(refusal.errno == errno, "{at}: {refusal}");
                stage.check_released()?;
            }
        }
        if at == "driver.put_persistent" {
            write_off_lost_pin(stage, buffer)?;
        }
        stage.take_log().map(|_| hit)
    })
}

/// With revocation it is the piece that holds the tripwire, and otherwise one in the middle.
fn piece_freed_at_each_step_of_a_span(stage: &mut Stage) -> Result<()> {
    let piece = usize::from(stage.mode.is_persistent());
    let mut outcomes = [0; 2];
    each_step(stage, 60, |stage, point| {
        let buffer = span(&stage.gpu)?;
        let free = |_: Option<&_>| buffer.free_piece(piece);
        let (hit, race) = interleave_at(point, || stage.register(&buffer), free)?;
        race.second?;
        outcomes[usize::from(race.first.is_ok())] += 1;
        match race.first {
            // The simulator counts DMA to any page that is not pinned as a misuse.
            Ok(region) => drop(region.read(0, buffer.size() as usize)?),
            Err(refusal) => ensure!(refusal.errno == libc::EFAULT, "{refusal}"),
        }
        stage.check_released().map(|()| hit)
    })?;
    ensure!(!outcomes.contains(&0), "lost and won: {outcomes:?}");
    Ok(())
}

fn each_allocation_of_a_span_fails(stage: &mut Stage) -> Result<()> {
    stage.reload()?;
    let refusals = starve_registrations(stage, Counted::Slab, "core.acquire", &PAGES)?;
    ensure!(refusals > 30, "only {refusals} allocations failed it");
    ensure!(stage.counted("failures_no_memory")? > 0, "none was ours");
    Ok(())
}
