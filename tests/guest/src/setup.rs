//! Steps that the host runs to prepare a guest.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{ensure, Context, Result};
use nv_peer_mem_verbs::Device;

use crate::{argument, cases, kernel, Case};

pub const CASES: &[Case] = cases!("setup": insmod, rmmod, rxe);

/// The RDMA device that `setup/rxe` makes.
pub const RDMA_DEVICE: &str = "rxe0";

/// Its address, on a link that leads nowhere.
pub const ADDRESS: &str = "192.0.2.1";

/// How long to wait for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Loads each argument, a module's name followed by its parameters.
fn insmod() -> Result<()> {
    for module in (0..).map_while(|index| argument(index).ok()) {
        let (name, parameters) = module.split_once(' ').unwrap_or((&module, ""));
        kernel::insmod(name, parameters).with_context(|| format!("cannot load {module}"))?;
    }
    Ok(())
}

fn rmmod() -> Result<()> {
    let name = argument(0)?;
    kernel::rmmod(&name).with_context(|| format!("cannot unload {name}"))
}

fn rxe() -> Result<()> {
    for command in [
        "ip link set lo up",
        "ip link add veth0 mtu 4200 type veth peer name veth1",
        &format!("ip address add {ADDRESS}/24 dev veth0"),
        "ip link set veth0 up",
        "ip link set veth1 up",
        &format!("rdma link add {RDMA_DEVICE} type rxe netdev veth0"),
    ] {
        run(&command.split(' ').collect::<Vec<_>>())?;
    }
    // The kernel brings the port up and fills its GID table in the background.
    wait_until("the RDMA port is active", || {
        Ok(Device::open(RDMA_DEVICE)?.port(None, None).is_ok())
    })
}

/// Polls until `ready`, for as long as a busy host may need.
pub fn wait_until(what: &str, mut ready: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !ready()? {
        ensure!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// Runs a program that must succeed, and returns its standard output.
pub fn run(argv: &[&str]) -> Result<String> {
    let output = Command::new(argv[0])
        .args(&argv[1..])
        .output()
        .with_context(|| format!("cannot start {}", argv[0]))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    ensure!(
        output.status.success(),
        "`{}` ended with {}\n{stdout}{}",
        argv.join(" "),
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(stdout)
}
