// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Reads a node's state from procfs and sysfs, for `doctor`, `topo` and `status`. Nothing here
//! writes to the node, and every path is taken below a [`Root`].

pub mod doctor;
pub mod hardware;
pub mod module;
pub mod pci;
mod root;
pub mod status;
pub mod text;
pub mod topo;

pub use root::{Root, RootArg};
