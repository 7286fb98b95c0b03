//! The kernel memory that the module holds for a region, from a trace of the allocator.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{ensure, Context, Result};

use super::clients::labels;
use super::GIB;
use crate::module::Mode;
use crate::sim::{Gpu, Layout, Nic, Setting};

const TRACING: &str = "/sys/kernel/debug/tracing";

/// One more than a power of two, so that the module's table of regions has just doubled.
const REGIONS: u64 = 17;

pub fn measure() -> Result<u64> {
    let _only = Setting::OnlyClient(&labels(Mode::Persistent)?.ours).apply()?;
    let (buffer, nic) = (
        Gpu::open()?.alloc(GIB, Layout::CONTIGUOUS.sparse())?,
        Nic::open()?,
    );
    let set = |file: &str, value: &str| {
        fs::write(format!("{TRACING}/{file}"), value).with_context(|| format!("cannot set {file}"))
    };
    set("trace", "")?;
    // Until the kernel has gathered entropy, all hashed pointers look the same.
    set("options/hash-ptr", "0")?;
    set("set_event_pid", &std::process::id().to_string())?;
    set("set_event", "kmem:kmalloc kmem:kfree")?;
    let regions = (0..REGIONS).map(|_| nic.register(buffer.address(), GIB));
    let regions = regions.collect::<Result<Vec<_>, _>>();
    set("set_event", "")?;
    set("set_event_pid", "")?;
    let _regions = regions?;

    let held = still_held(&fs::read_to_string(format!("{TRACING}/trace"))?)?;
    ensure!(
        held.len() as u64 > 2 * REGIONS,
        "expected a context and a list for each region, and the table, but the trace has {held:?}"
    );
    Ok(held.iter().sum::<u64>().div_ceil(REGIONS))
}

/// The real sizes of the module's allocations in `trace` that were not freed again.
fn still_held(trace: &str) -> Result<Vec<u64>> {
    let mut held = BTreeMap::new();
    for line in trace.lines() {
        let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name));
        let Some((site, pointer)) = field("call_site=").zip(field("ptr=")) else {
            continue;
        };
        // `rfl` allocates through the `kernel` crate, which nothing else in the guest uses. Its
        // symbols are mangled, and its vectors come from `kvrealloc`.
        let by_rust = site.starts_with("_R") || site.contains("kvrealloc");
        let ours = by_rust || line.contains("[nv_peer_mem]");
        match field("bytes_alloc=") {
            Some(bytes) if ours => held.insert(pointer, bytes.parse()?),
            _ => held.remove(pointer),
        };
    }
    Ok(held.into_values().collect())
}
