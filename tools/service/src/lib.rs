// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! `nv-peer-mem service` and `nv-peer-mem rebuild`: all the logic behind the unit, the init script,
//! the modprobe rules and the packages' scripts. See `docs/install.md`.

mod companion;
mod config;
mod installed;
mod kernel;
pub mod rebuild;
pub mod service;

const MODULE: &str = "nv_peer_mem";
const VERSION: &str = env!("CARGO_PKG_VERSION");
