// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! `nv-peer-mem selftest` over Soft-RoCE and the stand-in libcuda, with the module loaded.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{ensure, Result};

use crate::command::{self, expect, mentions, NOBODY};
use crate::module::{self, Mode};
use crate::sim::{Counters, Setting, Trap};
use crate::{cases, kernel, setup, Case};

pub const CASES: &[Case] = cases!("selftest":
    passes_up_to_64_mib,
    takes_a_chosen_pair_without_root,
    locates_a_corrupt_write,
    locates_a_corrupt_read,
    explains_a_full_bar1,
    tells_which_module_served,
    times_out_in_a_stuck_driver,
);

fn small() -> Command {
    command::with("selftest --max-size 1 --timeout 280")
}

fn passes_up_to_64_mib() -> Result<()> {
    let before = Counters::read()?;
    expect(
        &mut command::with("selftest --timeout 280"),
        0,
        &[
            "served by nv_peer_mem, client nv_mem\n",
            "write    20 sizes from 1 B to 64 MiB",
            "read     20 sizes from 1 B to 64 MiB",
            "Gb/s (host memory ",
            "cost     ibv_reg_mr ",
            "1 of 1 GPU passed",
        ],
    )?;
    let change = Counters::read()?.since(&before);
    ensure!(
        change["dma_bytes"] > 4 * (64 << 20),
        "the NIC moved too little: {change:?}"
    );
    ensure!(
        change.held().is_empty() && change.misuse().is_empty(),
        "{change:?}"
    );
    Ok(())
}

fn takes_a_chosen_pair_without_root() -> Result<()> {
    // No udev opens the device to everyone here.
    std::fs::set_permissions(
        "/dev/infiniband/uverbs0",
        std::os::unix::fs::PermissionsExt::from_mode(0o666),
    )?;
    let pair = ["--gpu", "0", "--nic", setup::RDMA_DEVICE, "--port", "1"];
    expect(
        small().args(pair).uid(NOBODY),
        0,
        &[
            "rxe0 port 1, GID",
            "served by nv_peer_mem, going by its counters",
        ],
    )?;
    // The kernel's default limit on locked memory is 8 MiB.
    expect(
        command::with("selftest --max-size 8 --timeout 280").uid(NOBODY),
        1,
        &["ulimit -l"],
    )?;
    expect(small().args(["--gpu", "1"]), 1, &["no GPU \"1\""])?;
    expect(
        small().args(["--nic", "mlx5_0"]),
        1,
        &["no device \"mlx5_0\""],
    )?;
    expect(small().args(["--port", "2"]), 1, &["no active port 2"])?;
    expect(small().args(["--gid-index", "200"]), 1, &["no GID 200"]).map(drop)
}

fn locates_a_corrupt_write() -> Result<()> {
    let _fault = Setting::CorruptWriteAt(777_777).apply()?;
    expect(
        &mut small(),
        1,
        &[
            "fail RDMA write of ",
            "first bad byte at offset 777777 of",
            ", 1 bad in all",
        ],
    )
    .map(drop)
}

fn locates_a_corrupt_read() -> Result<()> {
    let _fault = Setting::CorruptReadAt(65_536).apply()?;
    expect(
        &mut small(),
        1,
        &[
            "ok   write",
            "fail RDMA read of ",
            "first bad byte at offset 65536 of",
            ", 1 bad in all",
        ],
    )
    .map(drop)
}

fn explains_a_full_bar1() -> Result<()> {
    let _small = Setting::Bar1Size(37 << 20).apply()?;
    expect(
        &mut small(),
        1,
        &["cannot register GPU memory", "BAR1 window had no room"],
    )?;
    expect(
        &mut command::with("status"),
        0,
        &["1 bar1_full", "nv-peer-mem (pid ", "(errno 12)"],
    )
    .map(drop)
}

fn tells_which_module_served() -> Result<()> {
    module::unload()?;
    expect(
        &mut small(),
        1,
        &["cannot register GPU memory", "nv_peer_mem is not loaded"],
    )?;
    kernel::insmod("nvidia_peermem", "")?;
    expect(&mut small(), 0, &["NOT served by nv_peer_mem"])?;
    kernel::rmmod("nvidia_peermem")?;
    module::load(Mode::Persistent)
}

fn times_out_in_a_stuck_driver() -> Result<()> {
    // The first pin never returns. On a busy host an earlier step may use up a short limit.
    for seconds in [2, 10, 50, 250] {
        let trap = Trap::at("driver.get_persistent").pause()?;
        let mut selftest = command::with(&format!("selftest --max-size 1 --timeout {seconds}"));
        let mut child = selftest
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let mut message = String::new();
        child
            .stderr
            .take()
            .map(BufReader::new)
            .map(|mut pipe| pipe.read_line(&mut message))
            .transpose()?;
        let reached = trap.hit()?.is_some();
        trap.release();
        let status = child.wait()?;
        ensure!(status.code() == Some(1), "selftest ended with {status}");
        if reached {
            return mentions(&message, &["timed out", "while registering GPU memory"]);
        }
    }
    anyhow::bail!("selftest never reached the driver")
}
