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
    /// Check whether GPUDirect RDMA works on this node, and say why not
    Doctor(nv_peer_mem_node::doctor::Args),
    /// Draw the PCIe tree of GPUs and NICs, and name each GPU's best NIC
    Topo(nv_peer_mem_node::topo::Args),
    /// Show the module's counters, its regions by process and recent failures
    Status(nv_peer_mem_node::status::Args),
    /// Move data between each GPU and a NIC, and compare every byte
    Selftest(nv_peer_mem_selftest::Args),
    /// Load or unload the module and its companion, as the service does
    Service(nv_peer_mem_service::service::Args),
    /// Build the module with DKMS for each kernel where it is missing or out of date
    Rebuild(nv_peer_mem_service::rebuild::Args),
    /// Print Module.symvers lines for modules, or for a kernel's GPU driver and RDMA core
    Symvers(nv_peer_mem_build::symvers::Args),
    /// Check that a built module can load on a kernel
    Verify(nv_peer_mem_build::verify::Args),
    /// Build the module in the current directory; `make` runs this
    #[command(hide = true)]
    Build(nv_peer_mem_build::build::Args),
    /// Build the Rust crate metadata that a kernel lacks; `make prepare-rfl` runs this
    #[command(hide = true)]
    PrepareRfl(nv_peer_mem_build::prepare_rfl::Args),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manuals(manuals::Args),
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Doctor(args) => nv_peer_mem_node::doctor::run(args),
        Command::Topo(args) => nv_peer_mem_node::topo::run(args),
        Command::Status(args) => nv_peer_mem_node::status::run(args),
        Command::Selftest(args) => nv_peer_mem_selftest::run(args),
        Command::Service(args) => nv_peer_mem_service::service::run(args),
        Command::Rebuild(args) => nv_peer_mem_service::rebuild::run(args),
        Command::Symvers(args) => nv_peer_mem_build::symvers::run(args),
        Command::Verify(args) => nv_peer_mem_build::verify::run(args),
        Command::Build(args) => nv_peer_mem_build::build::run(args),
        Command::PrepareRfl(args) => nv_peer_mem_build::prepare_rfl::run(args),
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
