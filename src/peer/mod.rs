// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The peer-memory client, free of any kernel API.
//!
//! [`Driver::acquire`] turns an address range into a [`Region`], which the RDMA core maps, unmaps
//! and drops. The system is reached only through the traits in [`platform`].
//!
//! # Lock order
//!
//! 1. The RDMA core's locks.
//! 2. [`LockClass::Pins`](platform::LockClass::Pins).
//! 3. The GPU driver's lock, under which it calls [`Driver::memory_freed`].
//! 4. Our other locks, in the order of [`LockClass`](platform::LockClass).
//!
//! A revocation steps back from 3 to 1. [`revoke`] says why that cannot deadlock.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod backing;
mod driver;
pub mod failure;
pub mod format;
mod journal;
mod ledger;
pub mod platform;
pub mod range;
mod region;
mod report;
pub mod revoke;
pub mod runs;
pub mod slots;
pub mod text;
mod watchlist;

pub use driver::{Client, Driver, Mode};
pub use region::Region;
pub use report::Report;
