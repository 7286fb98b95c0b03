// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The part of libibverbs that loopback RDMA needs. The library is loaded at run time, so neither
//! building nor starting a program needs it.
//!
//! Open a [`Device`], make a [`HostBuffer`] or [register](Device::register) any address, connect a
//! [`Loopback`], and move data between two [`Span`]s.

mod device;
mod loopback;
mod memory;
mod port;
mod sys;

pub use device::Device;
pub use loopback::{Loopback, Operation, TransferError};
pub use memory::{HostBuffer, Region, Span};
pub use port::Port;
