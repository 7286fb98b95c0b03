//! One operation is paused at each point of the simulators in turn, and another runs there.

use anyhow::{bail, Context, Result};

use super::frees::{check_replaced, replace};
use super::interleave::interleave_at;
use super::stage::Stage;
use super::{Kind, Scenario};
use crate::sim::{Hit, Setting, Trap, TrapSpec};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(free_at_each_step_of_registering).kind(Kind::Long),
    scenario!(reuse_at_each_step_of_registering).kind(Kind::Long),
    scenario!(reuse_at_each_step_of_deregistering),
    scenario!(free_at_each_step_of_foreign_deregistering).kind(Kind::Long),
    scenario!(deregister_at_each_step_of_freeing),
    scenario!(foreign_deregister_at_each_step_of_freeing).kind(Kind::Long),
];

/// Calls `round` with a trap on the first point that anything comes by, then on the second and so
/// on, until it returns no hit. That must take `at_least` steps.
pub fn each_step(
    stage: &mut Stage,
    at_least: u32,
    mut round: impl FnMut(&mut Stage, TrapSpec) -> Result<Option<Hit>>,
) -> Result<()> {
    let mut last = String::from("the start");
    for step in 0.. {
        let hit = round(stage, Trap::at("*").skip(step));
        let hit = hit.and_then(|hit| stage.check_clean().map(|()| hit));
        match hit.with_context(|| format!("in step {step}, which follows {last}"))? {
            Some(hit) => last = hit.point,
            None if step >= at_least => break,
            None => bail!("there were only {step} steps"),
        }
    }
    Ok(())
}

fn free_at_each_step_of_registering(stage: &mut Stage) -> Result<()> {
    each_step(stage, 15, |stage, point| {
        let buffer = stage.buffer()?;
        let (hit, race) = interleave_at(point, || stage.register(&buffer), |_| buffer.free())?;
        race.second?;
        stage.check_raced(&race.first).map(|()| hit)
    })
}

fn reuse_at_each_step_of_registering(stage: &mut Stage) -> Result<()> {
    let _recycling = Setting::RecycleTables(true).apply()?;
    each_step(stage, 15, |stage, point| {
        let buffer = stage.buffer()?;
        let (hit, race) = interleave_at(point, || stage.register(&buffer), |_| replace(&buffer))?;
        race.second?;
        check_replaced(stage, &buffer, race.first).map(|()| hit)
    })
}

/// The memory is freed, allocated again and registered again. The new region must come to no harm.
fn reuse_at_each_step_of_deregistering(stage: &mut Stage) -> Result<()> {
    let _recycling = Setting::RecycleTables(true).apply()?;
    each_step(stage, 5, |stage, point| {
        let (buffer, region) = stage.registered()?;
        let again = |_: Option<&Hit>| replace(&buffer).map(|()| stage.register(&buffer));
        let (hit, race) = interleave_at(point, || region.deregister(), again)?;
        race.first?;
        let region = race.second??;
        stage.check_maps(&region, &buffer)?;
        buffer.free()?;
        stage.check_freed(&region).map(|()| hit)
    })
}

fn free_at_each_step_of_foreign_deregistering(stage: &mut Stage) -> Result<()> {
    each_step(stage, 5, |stage, point| {
        let (buffer, region) = stage.registered()?;
        let deregister = || stage.deregister_elsewhere(region);
        let (hit, race) = interleave_at(point, deregister, |_| buffer.free())?;
        race.second?;
        race.first.map(|()| hit)
    })
}

/// The steps include those of the worker that gives the memory back.
fn deregister_at_each_step_of_freeing(stage: &mut Stage) -> Result<()> {
    each_step(stage, 1, |stage, point| {
        let (buffer, region) = stage.registered()?;
        let (hit, race) = interleave_at(point, || buffer.free(), |_| region.deregister())?;
        Ok(race.first.and(race.second).map(|_| hit)?)
    })
}

fn foreign_deregister_at_each_step_of_freeing(stage: &mut Stage) -> Result<()> {
    each_step(stage, 1, |stage, point| {
        let (buffer, region) = stage.registered()?;
        let deregister = |_: Option<&Hit>| stage.deregister_elsewhere(region);
        let (hit, race) = interleave_at(point, || buffer.free(), deregister)?;
        race.first?;
        race.second.map(|()| hit)
    })
}
