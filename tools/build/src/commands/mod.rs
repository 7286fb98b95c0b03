// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! One module for each subcommand.

pub mod build;
pub mod prepare_rfl;
pub mod symvers;
pub mod verify;
mod workdir;
