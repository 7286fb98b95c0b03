//! What freeing GPU memory does to a live region in each mode.

use anyhow::{bail, ensure, Result};
use nv_peer_mem_verbs::TransferError;

use crate::channel::check_bar;
use crate::fixture::{extents, with_mode, Verbs};
use crate::module::{self, Mode};
use crate::pattern::Pattern;
use crate::setup::wait_until;
use crate::sim::{Counters, Gpu, Layout, Nic, Request, Setting, GPU_PAGE};
use crate::{cases, Case};

pub const CASES: &[Case] = cases!(
    "freeing": persistent_pin_outlives_free,
    free_revokes,
    free_revokes_without_persistent_pins,
    queues_get_the_persistent_client,
);

const LEN: usize = 4 * GPU_PAGE as usize;

/// `IBV_WC_REM_ACCESS_ERR`
const REMOTE_ACCESS_ERROR: u32 = 10;

fn persistent_pin_outlives_free() -> Result<()> {
    with_mode(Mode::Persistent, |gpu, _| {
        let mut verbs = Verbs::open()?;
        let buffer = gpu.alloc(LEN as u64, Layout::SCATTERED)?;
        let memory = extents(&buffer, 0, LEN)?;
        let region = verbs.register_all(&buffer)?;
        buffer.free()?;

        verbs.write(&region, LEN, Pattern(5))?;
        check_bar(memory, Pattern(5))?;
        ensure!(
            Counters::read()?["memory_pages"] == 4,
            "the pin holds nothing"
        );
        module::status()?.expect(&[("revocations", 0), ("live_registrations", 1)])?;
        drop(region);
        ensure!(Counters::read()?["memory_pages"] == 0, "the memory is lost");
        Ok(())
    })
}

fn free_revokes() -> Result<()> {
    with_mode(Mode::Revoking, |gpu, _| write_after_free(gpu).map(drop))
}

/// As on MIG and vGPU before driver 555.
fn free_revokes_without_persistent_pins() -> Result<()> {
    let _driver = Setting::RefusePersistent(true).apply()?;
    free_revokes()
}

/// Frees the memory under a live region of the revoking client. The next write must fail and
/// change nothing, and the memory must return before deregistration. Gives the NIC's error.
pub fn write_after_free(gpu: &Gpu) -> Result<String> {
    let mut verbs = Verbs::open()?;
    let buffer = gpu.alloc(LEN as u64, Layout::SCATTERED)?;
    let memory = extents(&buffer, 0, LEN)?;
    let region = verbs.register_all(&buffer)?;
    verbs.write(&region, LEN, Pattern(6))?;
    buffer.free()?;

    let Err(error) = verbs.write(&region, LEN, Pattern(7)) else {
        bail!("a write to freed memory succeeded");
    };
    let text = match error.downcast()? {
        TransferError::Completion {
            status: REMOTE_ACCESS_ERROR,
            text,
            ..
        } => text,
        other => bail!("the write failed for another reason: {other}"),
    };
    check_bar(memory, Pattern(6))?;
    wait_until("the freed memory is given back", || {
        Ok(Counters::read()?["memory_pages"] == 0)
    })?;
    module::status()?.expect(&[("revocations", 1)])?;
    let regions = module::regions()?;
    ensure!(
        matches!(&regions[..], [region] if region.text("state")? == "revoked"),
        "listed: {regions:?}"
    );
    Ok(text)
}

/// Buffers of CQs and QPs cannot be revoked, so in the revoking mode `nv_mem_nc` serves them.
fn queues_get_the_persistent_client() -> Result<()> {
    with_mode(Mode::Revoking, |gpu, _| {
        let buffer = gpu.alloc(LEN as u64, Layout::CONTIGUOUS)?;
        let request = Request::new(buffer.address(), buffer.size()).without_invalidation();
        let region = Nic::open()?.submit(request)?;
        ensure!(region.client == "nv_mem_nc", "served by {}", region.client);
        buffer.free()?;
        ensure!(region.is_live()?, "the region was revoked");
        Ok(())
    })
}
