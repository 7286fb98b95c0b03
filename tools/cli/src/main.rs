// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The `nv-peer-mem` command. Each subcommand's arguments and work live in a library crate.

mod manuals;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Build, load and diagnose nv_peer_mem, the kernel module behind GPUDirect RDMA
#[derive(Parser)]
#[command(name = "nv-peer-mem", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manuals(manuals::Args),
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Manuals(args) => manuals::run(args),
    }
}

fn main() -> ExitCode {
    // Rust ignores SIGPIPE, which turns `nv-peer-mem ... | head` into a panic in `println!`.
    // SAFETY: no other thread exists yet, and the default action needs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };

    run(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("nv-peer-mem: {error:#}");
        ExitCode::FAILURE
    })
}
