// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The build-time subcommands of `nv-peer-mem`. See `docs/building.md`.
//!
//! `discover` finds the kernel, the providers, their headers and the compilers, or describes what
//! is missing. `commands` turns that into a run of Kbuild and checks the result.

mod commands;
mod discover;
mod kbuild;
mod missing;

pub use commands::{build, prepare_rfl, symvers, verify};
