// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Reads kernel modules and predicts whether they load.
//!
//! [`Module`] is one `.ko` file. [`ModuleTree`] finds the file that modprobe would load for a
//! symbol, and [`compare`] applies the kernel's linking rules to a module and its providers.
//! Every error is one line that names the file.

mod compare;
mod elf;
#[cfg(feature = "fixture")]
pub mod fixture;
mod module;
mod root;
mod symvers;
mod tree;
mod unpack;

pub use compare::{compare, Mismatch, Provider};
pub use module::{Export, Import, Module};
pub use root::Root;
pub use symvers::{Columns, Symvers};
pub use tree::{installed_kernels, ModuleTree, NotFound};
pub use unpack::SIZE_LIMIT;

/// The export that identifies the NVIDIA driver.
pub const DRIVER_SYMBOL: &str = "nvidia_p2p_get_pages";

/// The export that identifies an RDMA core with the peer-memory API.
pub const RDMA_SYMBOL: &str = "ib_register_peer_memory_client";
