//! Loading the module: its parameters, its files, and each way to fail.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{ensure, Context, Result};

use crate::fixture::{errno_of, with_mode, Verbs};
use crate::kernel::{self, Log};
use crate::module::{self, Mode, NAME, PROC};
use crate::sim::{Counters, Gpu, Layout, Nic, Setting, GPU_PAGE};
use crate::{argument, cases, Case};

pub const CASES: &[Case] = cases!(
    "loading": registration_needs_the_module,
    bad_parameters,
    refused_client,
    missing_driver,
    old_parameters,
    debug_log,
    file_modes,
);

/// The argument is the flavour that was built.
pub const IDENTITY: &[Case] = cases!("loading": identity);

/// For a guest whose GPU driver has a proprietary licence.
pub const PROPRIETARY: &[Case] = cases!("loading": beside_proprietary_driver);

fn registration_needs_the_module() -> Result<()> {
    let buffer = Gpu::open()?.alloc(GPU_PAGE, Layout::CONTIGUOUS)?;
    let errno = errno_of(Verbs::open()?.register_all(&buffer))?;
    ensure!(errno == libc::EFAULT, "errno {errno}");
    Ok(())
}

/// The load must fail with `errno`, log `cause`, and leave nothing behind.
fn expect_failed_load(parameters: &str, errno: i32, cause: &str) -> Result<()> {
    let mut log = Log::from_now()?;
    let found = errno_of(kernel::insmod(NAME, parameters)).context(parameters.to_owned())?;
    ensure!(found == errno, "{parameters}: errno {found}, not {errno}");
    let lines = module::logged(&mut log)?;
    ensure!(
        lines.iter().any(|line| line.contains(cause)),
        "{parameters}: the log does not say {cause:?}: {lines:?}"
    );
    ensure!(!kernel::is_loaded(NAME), "the module stayed");
    ensure!(!fs::exists(PROC)?, "{PROC} stayed");
    ensure!(Counters::read()?["clients"] == 0, "a client stayed");
    Ok(())
}

fn bad_parameters() -> Result<()> {
    for name in ["persistent_api_support", "peerdirect_support"] {
        for value in ["2", "-1", "yes"] {
            expect_failed_load(&format!("{name}={value}"), libc::EINVAL, name)?;
        }
    }
    Ok(())
}

/// The RDMA core refuses a name that another client has taken.
fn refused_client() -> Result<()> {
    for (mode, client) in [
        (Mode::Persistent, "nv_mem"),
        (Mode::Revoking, "nv_mem"),
        (Mode::Revoking, "nv_mem_nc"),
    ] {
        let _core = Setting::RefuseClient(client).apply()?;
        let cause = format!("refused the client {client};");
        expect_failed_load(mode.parameters(), libc::EBUSY, &cause)?;
    }
    Ok(())
}

fn missing_driver() -> Result<()> {
    kernel::rmmod("nvidia")?;
    expect_failed_load("", libc::ENOENT, "Unknown symbol nvidia_p2p_")?;
    Ok(kernel::insmod("nvidia", "")?)
}

/// What `modprobe.d` may hold for the C modules.
fn old_parameters() -> Result<()> {
    kernel::insmod(
        NAME,
        "peerdirect_support=1 persistent_api_support=1 enable_dbg=0",
    )?;
    let buffer = Gpu::open()?.alloc(GPU_PAGE, Layout::CONTIGUOUS)?;
    Verbs::open()?.round_trip(&buffer, 0, 4096)?;
    module::unload()
}

fn debug_log() -> Result<()> {
    with_mode(Mode::Persistent, |gpu, _| {
        let buffer = gpu.alloc(GPU_PAGE, Layout::CONTIGUOUS)?;
        let mut log = Log::from_now()?;
        for (enabled, expected) in [("0", 0), ("1", 1), ("0", 0)] {
            fs::write(format!("/sys/module/{NAME}/parameters/enable_dbg"), enabled)?;
            Nic::open()?.register(buffer.address(), buffer.size())?;
            let lines = module::logged(&mut log)?;
            ensure!(lines.len() == expected, "enable_dbg={enabled}: {lines:?}");
        }
        Ok(())
    })
}

fn file_modes() -> Result<()> {
    with_mode(Mode::Persistent, |_, _| {
        for (file, expected) in [("status", 0o444), ("regions", 0o400), ("failures", 0o400)] {
            let mode = fs::metadata(format!("{PROC}/{file}"))?.permissions().mode() & 0o777;
            ensure!(mode == expected, "{file} has mode {mode:o}");
        }
        Ok(())
    })?;
    ensure!(!fs::exists(PROC)?, "{PROC} outlives the module");
    Ok(())
}

fn identity() -> Result<()> {
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    for (mode, clients) in [(Mode::Persistent, 1), (Mode::Revoking, 2)] {
        with_mode(mode, |_, _| {
            let status = module::status()?;
            let found = ["version", "flavour", "mode"].map(|key| status.text(key).ok());
            let flavour = argument(0)?;
            ensure!(
                found == [VERSION, &flavour, mode.name()].map(Some),
                "{status:?}"
            );
            let version = fs::read_to_string(format!("/sys/module/{NAME}/version"))?;
            ensure!(version.trim() == VERSION, "sysfs has version {version}");
            let registered = Counters::read()?["clients"];
            ensure!(registered == clients, "{registered} clients in {mode:?}");
            Ok(())
        })?;
    }
    Ok(())
}

/// The kernel refuses a module that uses both a proprietary module and a GPL-only symbol, and
/// marks one that it lets in.
fn beside_proprietary_driver() -> Result<()> {
    with_mode(Mode::Persistent, |_, _| {
        for name in ["nvidia", NAME] {
            let taint = fs::read_to_string(format!("/sys/module/{name}/taint"))?;
            ensure!(taint.contains('P'), "{name} has the taint {taint}");
        }
        Ok(())
    })
}
