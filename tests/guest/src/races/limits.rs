//! One user who holds very much, and what that means for the others.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::{ensure, Context, Result};

use super::process::{become_user, elsewhere, linger, Child};
use super::stage::{Core, Pinning, Stage, SIZE};
use super::{Kind, Scenario};
use crate::module;
use crate::sim::{Buffer, Gpu, Layout, Nic, GPU_PAGE};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(user_at_the_limit).cores(&[Core::G3]),
    scenario!(user_namespaces_gain_nothing)
        .kind(Kind::StockOnly)
        .cores(&[Core::G3]),
    scenario!(one_buffer_again_and_again)
        .kind(Kind::StockOnly)
        .modes(&[Pinning::Persistent])
        .cores(&[Core::G3]),
    scenario!(long_list_of_regions)
        .modes(&[Pinning::Persistent])
        .cores(&[Core::G3]),
];

pub(super) const GREEDY: u32 = 1000;
pub(super) const MODEST: u32 = 1001;

/// Registers a buffer of `size` until it meets a limit, and keeps the regions.
pub(super) fn hoard(size: u64) -> Result<(Buffer, Nic)> {
    let buffer = Gpu::open()?.alloc(size, Layout::CONTIGUOUS.sparse())?;
    let nic = Nic::open()?;
    let refusal = loop {
        match nic.register(buffer.address(), size) {
            Ok(region) => region.abandon(),
            Err(refusal) => break refusal,
        };
    };
    ensure!(refusal.errno == libc::EDQUOT, "{refusal}");
    Ok((buffer, nic))
}

/// A process that has done so.
fn hoarder(size: u64) -> Result<Child> {
    let prepare = || become_user(GREEDY).and_then(|()| hoard(size));
    Child::once_ready(prepare, |_held| linger())
}

/// A figure of `/proc/meminfo`.
pub(super) fn kibibytes(key: &str) -> Result<u64> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let line = text.lines().find_map(|line| line.strip_prefix(key));
    let figure = line.context("no such key")?;
    Ok(figure.trim_matches([' ', 'k', 'B']).parse()?)
}

/// The errno of one registration of `size` by this process.
fn register_once(size: u64) -> Result<i32> {
    let buffer = Gpu::open()?.alloc(size, Layout::CONTIGUOUS.sparse())?;
    let refusal = Nic::open()?.register(buffer.address(), size).err();
    Ok(refusal.map_or(0, |refusal| refusal.errno))
}

pub(super) fn expect_as(user: u32, size: u64, errno: i32) -> Result<()> {
    elsewhere(|| {
        become_user(user)?;
        let found = register_once(size)?;
        ensure!(found == errno, "user {user} got errno {found}");
        Ok(())
    })
}

fn user_at_the_limit(stage: &mut Stage) -> Result<()> {
    stage.reload()?;
    module::set("user_limit_mib", 10)?;
    module::status()?.expect(&[("user_limit_bytes", 10 << 20)])?;
    let hoarder = hoarder(SIZE)?;
    let listed = module::failures()?.pop().context("nothing is listed")?;
    ensure!(listed.text("reason")? == "user_limit", "{listed:?}");
    listed.expect(&[("uid", GREEDY.into())])?;
    expect_as(GREEDY, SIZE, libc::EDQUOT)?;
    expect_as(MODEST, SIZE, 0)?;

    hoarder.kill()?;
    expect_as(GREEDY, SIZE, 0)?;
    let log = stage.take_log()?;
    ensure!(log[0].contains("user_limit_mib"), "the log is {log:?}");
    module::set("user_limit_mib", 0)
}

fn user_namespaces_gain_nothing(stage: &mut Stage) -> Result<()> {
    module::set("user_limit_mib", 10)?;
    let hoarder = hoarder(SIZE)?;
    as_other_id_of_a_namespace()?;
    for file in ["regions", "failures"] {
        elsewhere(|| {
            // SAFETY: there is no precondition.
            ensure!(unsafe { libc::unshare(libc::CLONE_NEWUSER) } == 0);
            let read = File::open(format!("{}/{file}", module::PROC))?.read(&mut [0]);
            let errno = read.err().and_then(|error| error.raw_os_error());
            ensure!(errno == Some(libc::EACCES), "{file} gave {errno:?}");
            Ok(())
        })?;
    }
    hoarder.kill()?;
    stage.take_log()?;
    module::set("user_limit_mib", 0)
}

/// A rootless container has many user ids, and all count as the user who made it.
fn as_other_id_of_a_namespace() -> Result<()> {
    let (mut ours, mut theirs) = UnixStream::pair()?;
    let child = Child::fork(move || {
        become_user(GREEDY)?;
        // SAFETY: there is no precondition.
        ensure!(unsafe { libc::unshare(libc::CLONE_NEWUSER) } == 0);
        theirs.write_all(&std::process::id().to_ne_bytes())?;
        theirs.read_exact(&mut [0])?;
        // SAFETY: there is no precondition.
        ensure!(unsafe { libc::setuid(1) } == 0);
        ensure!(
            register_once(SIZE)? == libc::EDQUOT,
            "it has a limit of its own"
        );
        Ok(())
    })?;
    let mut id = [0; 4];
    ours.read_exact(&mut id)?;
    let map = format!("/proc/{}/uid_map", u32::from_ne_bytes(id));
    fs::write(map, "1 100000 65536")?;
    ours.write_all(b"m")?;
    child.join()
}

/// Pins of one buffer share BAR1, so only the default limit stands before the OOM killer.
fn one_buffer_again_and_again(stage: &mut Stage) -> Result<()> {
    const LARGE: u64 = 8 << 30;

    let before = kibibytes("MemAvailable:")?;
    let hoarder = hoarder(LARGE)?;
    let taken = before.saturating_sub(kibibytes("MemAvailable:")?);
    ensure!(taken < kibibytes("MemTotal:")? / 5, "it took {taken} KiB");
    ensure!(stage.counted("live_bytes")? > 100 * 1024 * kibibytes("MemTotal:")?);
    // A smaller one would also fit in what the hoarder has left of its own limit.
    expect_as(MODEST, LARGE, 0)?;
    hoarder.kill()?;
    stage.take_log().map(drop)
}

/// The file is made in parts, which no size of read and no rewind may show.
fn long_list_of_regions(stage: &mut Stage) -> Result<()> {
    const REGIONS: u64 = 600;

    let buffer = stage.gpu.alloc(GPU_PAGE, Layout::CONTIGUOUS)?;
    let regions = (1..=REGIONS).map(|length| stage.nic.register(buffer.address(), length));
    let mut regions = regions.collect::<Result<Vec<_>, _>>()?;
    // Leaves many parts empty.
    regions.drain(100..400);

    let lengths = module::regions()?.into_iter().map(|r| r.number("length"));
    let lengths = lengths.collect::<Result<Vec<_>>>()?;
    ensure!(lengths == Vec::from_iter((1..=100).chain(401..=REGIONS)));

    let path = format!("{}/regions", module::PROC);
    let (whole, mut file) = (fs::read(&path)?, File::open(&path)?);
    // The ages may grow between two reads. This makes sure that they do.
    thread::sleep(Duration::from_secs(1));
    for size in [37, 4096] {
        let (mut text, mut piece) = (Vec::<u8>::new(), vec![0; size]);
        while let read @ 1.. = file.read(&mut piece)? {
            text.extend(&piece[..read]);
        }
        ensure!(
            without_ages(&text).eq(without_ages(&whole)),
            "reads of {size} bytes give another text"
        );
        file.rewind()?;
    }
    Ok(())
}

/// Every word of `regions` but the value of each `age`.
fn without_ages(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut previous: &[u8] = b"";
    let words = text.split(|&byte| byte == b' ');
    words.filter(move |word| std::mem::replace(&mut previous, word) != b"age")
}
