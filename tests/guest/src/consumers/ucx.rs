//! A program on UCX's own interface, UCP. `ucx_perftest` cannot use a device's mapping as a buffer.

use std::ffi::{c_char, c_uint, c_void, CStr};
use std::ptr::{null, null_mut};

use anyhow::{bail, Context, Result};

use super::{out_of_reach, BUFFER, LEN, OFFSET};
use crate::channel::check_bar;
use crate::fixture::extents;
use crate::pattern::Pattern;
use crate::sim::{Buffer, Gpu, Layout};

type Handle = *mut c_void;
type Status = i8;

const IN_PROGRESS: Status = 1;
const FEATURE_RMA: u64 = 1 << 1;

/// Any of UCP's parameter structures: a mask of the fields that are set, and the fields.
#[repr(C)]
struct Params([u64; 32]);

impl Params {
    /// Sets the first fields, each of which has 64 bits.
    fn new(fields: &[u64]) -> Self {
        let mut words = [0; 32];
        words[0] = (1 << fields.len()) - 1;
        words[1..=fields.len()].copy_from_slice(fields);
        Self(words)
    }
}

nv_peer_mem_verbs::function_table! {
    struct Ucp {
        ucp_init_version: fn(c_uint, c_uint, &Params, *const c_void, &mut Handle) -> Status,
        ucp_worker_create: fn(Handle, &Params, &mut Handle) -> Status,
        ucp_worker_get_address: fn(Handle, &mut Handle, &mut usize) -> Status,
        ucp_worker_progress: fn(Handle) -> c_uint,
        ucp_ep_create: fn(Handle, &Params, &mut Handle) -> Status,
        ucp_mem_map: fn(Handle, &Params, &mut Handle) -> Status,
        ucp_rkey_pack: fn(Handle, Handle, &mut Handle, &mut usize) -> Status,
        ucp_ep_rkey_unpack: fn(Handle, Handle, &mut Handle) -> Status,
        ucp_put_nbx: fn(Handle, u64, usize, u64, Handle, &Params) -> Handle,
        ucp_get_nbx: fn(Handle, u64, usize, u64, Handle, &Params) -> Handle,
        ucp_ep_flush_nbx: fn(Handle, &Params) -> Handle,
        ucp_request_check_status: fn(Handle) -> Status,
        ucp_request_free: fn(Handle),
        ucp_rkey_destroy: fn(Handle),
        ucp_worker_destroy: fn(Handle),
        ucp_mem_unmap: fn(Handle, Handle) -> Status,
        ucp_cleanup: fn(Handle),
        ucs_status_string: fn(Status) -> *const c_char,
    }
}

/// One side's access to a buffer of the other.
struct Link {
    ucp: Ucp,
    contexts: [Handle; 2],
    workers: [Handle; 2],
    memory: Handle,
    endpoint: Handle,
    key: Handle,
}

/// Puts a pattern from one buffer into a second, and gets it from there into a third.
pub fn program() -> Result<()> {
    let gpu = Gpu::open()?;
    let source = gpu.alloc(BUFFER, Layout::CONTIGUOUS)?;
    let remote = gpu.alloc(BUFFER, Layout::SCATTERED)?;
    let fetched = gpu.alloc(BUFFER, Layout::runs(3))?;
    // GPU memory is not cleared, so an earlier run's pattern must not pass for this one's.
    let pattern = Pattern(std::process::id().into());
    source.write(OFFSET, &pattern.bytes(LEN));

    out_of_reach(&[&source, &remote, &fetched], || {
        let link = Link::to(&remote)?;
        let (there, none) = (remote.address() + OFFSET, Params::new(&[]));
        for (operation, local) in [
            (link.ucp.ucp_put_nbx, &source),
            (link.ucp.ucp_get_nbx, &fetched),
        ] {
            let here = local.address() + OFFSET;
            // SAFETY: the handles are live, and buffers hand out no reference to their memory.
            unsafe {
                link.wait(operation(link.endpoint, here, LEN, there, link.key, &none))?;
                link.wait((link.ucp.ucp_ep_flush_nbx)(link.endpoint, &none))?;
            }
        }
        Ok(())
    })?;
    check_bar(extents(&remote, OFFSET, LEN)?, pattern).context("after the put")?;
    check_bar(extents(&fetched, OFFSET, LEN)?, pattern).context("after the get")?;
    Ok(())
}

impl Link {
    fn to(remote: &Buffer) -> Result<Self> {
        // SAFETY: the soname fixes the ABI that the table and `Params` declare.
        let ucp = unsafe { Ucp::load("libucp.so.0") }?;
        let (mut contexts, mut workers) = ([null_mut(); 2], [null_mut(); 2]);
        let [mut address, mut endpoint, mut memory, mut packed, mut key] = [null_mut(); 5];
        // SAFETY: each call gets handles that an earlier one made.
        unsafe {
            for (context, worker) in contexts.iter_mut().zip(&mut workers) {
                let features = Params::new(&[FEATURE_RMA]);
                ucp.check((ucp.ucp_init_version)(1, 18, &features, null(), context))?;
                ucp.check((ucp.ucp_worker_create)(*context, &Params::new(&[]), worker))?;
            }
            ucp.check((ucp.ucp_worker_get_address)(
                workers[1],
                &mut address,
                &mut 0,
            ))?;
            let peer = Params::new(&[address as u64]);
            ucp.check((ucp.ucp_ep_create)(workers[0], &peer, &mut endpoint))?;

            let range = Params::new(&[remote.address(), remote.size()]);
            ucp.check((ucp.ucp_mem_map)(contexts[1], &range, &mut memory))?;
            ucp.check((ucp.ucp_rkey_pack)(
                contexts[1],
                memory,
                &mut packed,
                &mut 0,
            ))?;
            ucp.check((ucp.ucp_ep_rkey_unpack)(endpoint, packed, &mut key))?;
        }
        Ok(Self {
            ucp,
            contexts,
            workers,
            memory,
            endpoint,
            key,
        })
    }

    /// # Safety
    ///
    /// `request` is what an operation on this link returned: a request, or a status in its place.
    unsafe fn wait(&self, request: Handle) -> Result<()> {
        if let Ok(status) = Status::try_from(request as isize) {
            return self.ucp.check(status);
        }
        // SAFETY: the request is live until it is freed, and so are the workers.
        unsafe {
            while (self.ucp.ucp_request_check_status)(request) == IN_PROGRESS {
                for worker in self.workers {
                    (self.ucp.ucp_worker_progress)(worker);
                }
            }
            let status = (self.ucp.ucp_request_check_status)(request);
            (self.ucp.ucp_request_free)(request);
            self.ucp.check(status)
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // SAFETY: each handle goes before what it was made from. A worker takes its endpoint along.
        unsafe {
            (self.ucp.ucp_rkey_destroy)(self.key);
            for worker in self.workers {
                (self.ucp.ucp_worker_destroy)(worker);
            }
            (self.ucp.ucp_mem_unmap)(self.contexts[1], self.memory);
            for context in self.contexts {
                (self.ucp.ucp_cleanup)(context);
            }
        }
    }
}

impl Ucp {
    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.ucs_status_string)(status)) };
        bail!("UCX: {}", text.to_string_lossy())
    }
}
