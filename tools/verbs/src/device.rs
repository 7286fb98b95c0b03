// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Finding and opening RDMA devices.

use std::ffi::{c_void, CStr};
use std::sync::Arc;

use anyhow::{anyhow, Context as _, Result};

use crate::sys::{self, Api, Owned};

/// An open device with one protection domain. Clones share both.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Opened>);

pub(crate) struct Opened {
    pub api: &'static Api,
    name: String,
    // Dropped in this order: the domain belongs to the context.
    pub pd: Owned<c_void>,
    pub context: Owned<sys::Context>,
}

impl Device {
    /// Names the devices that this process can use.
    pub fn names() -> Result<Vec<String>> {
        Ok(List::new()?.iter().map(|(name, _)| name).collect())
    }

    /// Opens the device with a name like `mlx5_0`.
    pub fn open(name: &str) -> Result<Self> {
        let list = List::new()?;
        let api = list.api;
        let (name, device) = list.iter().find(|(n, _)| n == name).ok_or_else(|| {
            anyhow!(
                "libibverbs has no device {name:?}; check that /dev/infiniband/uverbs* exists \
                 and that the NIC's provider library is installed"
            )
        })?;
        // SAFETY: `device` is from a live list, which an opened device may outlive.
        let context = unsafe { Owned::new((api.ibv_open_device)(device), api.ibv_close_device) }
            .with_context(|| format!("cannot open {name}"))?;
        // SAFETY: the context is open, and `Opened` drops it after the domain.
        let pd = unsafe { Owned::new((api.ibv_alloc_pd)(context.raw()), api.ibv_dealloc_pd) }
            .with_context(|| format!("cannot allocate a protection domain on {name}"))?;
        Ok(Self(Arc::new(Opened {
            api,
            name,
            pd,
            context,
        })))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }
}

struct List {
    api: &'static Api,
    devices: *mut *mut c_void,
    len: usize,
}

impl List {
    fn new() -> Result<Self> {
        let api = sys::api()?;
        let mut len = 0;
        // SAFETY: `len` is writable.
        let devices = unsafe { (api.ibv_get_device_list)(&mut len) };
        if devices.is_null() {
            return Err(std::io::Error::last_os_error())
                .context("cannot list RDMA devices (is ib_uverbs loaded?)");
        }
        Ok(Self {
            api,
            devices,
            len: len as usize,
        })
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut c_void)> + '_ {
        // SAFETY: the list holds `len` devices, each with a terminated name.
        (0..self.len).map(|index| unsafe {
            let device = *self.devices.add(index);
            let name = CStr::from_ptr((self.api.ibv_get_device_name)(device));
            (name.to_string_lossy().into_owned(), device)
        })
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list came from `ibv_get_device_list` and is not used again.
        unsafe { (self.api.ibv_free_device_list)(self.devices) };
    }
}
