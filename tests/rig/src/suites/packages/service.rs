//! The service and the companion, on a node whose image was made with the compiled packages.

use anyhow::Result;
use rig::{Guest, Job, Machine};

use super::shell::Shell;
use super::vm::{self, serves, unloaded, with_job};
use super::{products, roots, VERSION};

const LOADED: &str = "nv_peer_mem module is loaded.";
const NOT_LOADED: &str = "nv_peer_mem module is NOT loaded.";
const ONE_CLIENT: (&str, &str) = ("grep ^clients /proc/nvsim", "clients 1");

/// Each case starts and ends with the service running.
pub fn job() -> Job {
    Job::guest("packages/service", machine)
        .case("boot", boot)
        .case("init_script", init_script)
        .case("busy", busy)
        .case("modprobe", modprobe)
        .case("ours_first", ours_first)
        .case("nvidias_first", nvidias_first)
        .case("companion_off", companion_off)
        .case("bad_config", bad_config)
        .case("openibd", openibd)
        .case("files_gone", files_gone)
        .case("failed_start", failed_start)
        .case("purge", purge)
}

fn machine() -> Result<Machine> {
    let mut node = products::node(&products::debs()?)?;
    node.ok("cd /srv; dpkg -i ofed.deb driver.deb main.deb modules.deb
        rm /usr/bin/{bindgen,dkms,gcc,make,rustc} /usr/sbin/dkms -f")?;
    let [kernel, _] = roots::kernels()?;
    vm::machine(&kernel, &vm::disk(node, "service")?, ",snapshot=on")
}

fn boot(guest: &mut Guest) -> Result<()> {
    serves(guest)?;
    guest.prints(
        "systemctl is-active nv_peer_mem; cat /run/openibd",
        "active\nstart",
    )?;
    guest.prints(
        "modinfo -F signer nv_peer_mem{,_alias}",
        "Site key\nSite key",
    )
}

fn init_script(guest: &mut Guest) -> Result<()> {
    let unit = "systemctl show -P ActiveState nv_peer_mem";
    for _ in 0..2 {
        guest.prints("/etc/init.d/nv_peer_mem stop", NOT_LOADED)?;
    }
    unloaded(guest)?;
    guest.prints(unit, "inactive")?;
    guest.ends(3, "/etc/init.d/nv_peer_mem status", &[NOT_LOADED])?;
    guest.ends(2, "/etc/init.d/nv_peer_mem reload", &["Usage"])?;
    guest.ends(
        1,
        "setpriv --reuid=65534 /etc/init.d/nv_peer_mem start",
        &["needs root"],
    )?;
    // SysV init obeys ONBOOT, and a start by hand does not.
    let off = "echo ONBOOT=no >/run/off; export CONFIG=/run/off;";
    guest.ok(&format!("{off} RUNLEVEL=3 /etc/init.d/nv_peer_mem start"))?;
    unloaded(guest)?;
    for verb in ["start", "start", "status", "restart"] {
        guest.says(&format!("{off} /etc/init.d/nv_peer_mem {verb}"), &[LOADED])?;
    }
    guest.prints(unit, "active")?;
    serves(guest)
}

fn busy(guest: &mut Guest) -> Result<()> {
    with_job(guest, |guest| {
        let pid = guest.ends(0, "cat /run/job-pid", &[])?;
        let user = format!("trainer (pid {})", pid.trim());
        for command in [
            "/etc/init.d/nv_peer_mem stop",
            "/etc/init.d/nv_peer_mem restart",
            "modprobe -r nv_peer_mem",
        ] {
            guest.ends(1, command, &["in use (1 reference)", &user])?;
        }
        guest.says(
            "systemctl stop nv_peer_mem || true; journalctl --sync; journalctl -u nv_peer_mem",
            &[&user],
        )?;
        serves(guest)
    })?;
    guest.ok("systemctl start nv_peer_mem")
}

fn modprobe(guest: &mut Guest) -> Result<()> {
    guest.prints("modprobe -r nv_peer_mem; ls /run/modprobe.d", "")?;
    unloaded(guest)?;
    guest.ends(
        1,
        "modprobe nv_peer_mem persistent_api_support=7",
        &["kernel: nv_peer_mem"],
    )?;
    // The companion cannot claim support that is absent.
    guest.ends(
        1,
        "insmod $(modinfo -n nv_peer_mem_alias)",
        &["Unknown symbol"],
    )?;
    unloaded(guest)?;
    guest.prints(
        "modprobe nv_peer_mem enable_dbg=1; modprobe nv_peer_mem",
        "",
    )?;
    guest.prints(
        "cd /sys/module/nv_peer_mem/parameters; cat enable_dbg; echo 0 >enable_dbg",
        "1",
    )?;
    serves(guest)
}

fn ours_first(guest: &mut Guest) -> Result<()> {
    guest.says(
        "modprobe nvidia-peermem",
        &["nv_peer_mem is loaded and serves"],
    )?;
    guest.ends(
        1,
        "modprobe -r nvidia-peermem",
        &["modprobe -r nv_peer_mem"],
    )?;
    guest.prints(ONE_CLIENT.0, ONE_CLIENT.1)?;
    serves(guest)?;
    // rmmod leaves our rule behind, which must then step aside.
    guest.ok("rmmod nvidia_peermem nv_peer_mem; modprobe nvidia-peermem")?;
    guest.says("cat /sys/module/nvidia_peermem/version", &["550."])?;
    guest.ok("rmmod nvidia_peermem; modprobe nv_peer_mem")
}

fn nvidias_first(guest: &mut Guest) -> Result<()> {
    const SERVES: &str = "NVIDIA's nvidia_peermem is loaded and serves";
    guest.ok("systemctl stop nv_peer_mem; modprobe nvidia-peermem")?;
    guest.ends(1, "modprobe nv_peer_mem", &[SERVES])?;
    guest.ends(1, "/etc/init.d/nv_peer_mem start", &[SERVES])?;
    guest.ends(3, "/etc/init.d/nv_peer_mem status", &[NOT_LOADED, SERVES])?;
    // Its 550 series registers two clients.
    guest.prints("ls /sys/module/nvidia/holders", "nvidia_peermem")?;
    guest.ok("modprobe -r nv_peer_mem; /etc/init.d/nv_peer_mem stop")?;
    // Even when insmod has put both side by side.
    guest.ok("insmod $(modinfo -n nv_peer_mem); modprobe -r nv_peer_mem")?;
    guest.prints("ls /sys/module/nvidia/holders", "nvidia_peermem")?;
    guest.ok("modprobe -r nvidia-peermem; systemctl start nv_peer_mem")?;
    serves(guest)
}

fn companion_off(guest: &mut Guest) -> Result<()> {
    guest.ok("printf 'companion=\"No\"\\r\\n' >/run/off
        modprobe -r nv_peer_mem; CONFIG=/run/off modprobe nv_peer_mem")?;
    guest.says(
        "modprobe nvidia-peermem",
        &["nv_peer_mem is loaded and serves"],
    )?;
    guest.prints(
        "ls /sys/module/nvidia/holders; ls /sys/module/nv_peer_mem/holders",
        "nv_peer_mem",
    )?;
    guest.case("packages/transfer", &[])?;
    guest.ok("/etc/init.d/nv_peer_mem start")?;
    serves(guest)
}

fn bad_config(guest: &mut Guest) -> Result<()> {
    let restart =
        "echo 'COMPANION = no' >/run/bad; CONFIG=/run/bad /etc/init.d/nv_peer_mem restart";
    guest.ends(1, restart, &["/run/bad: line 1"])?;
    serves(guest)
}

fn openibd(guest: &mut Guest) -> Result<()> {
    let restart = "rm /run/openibd; systemctl restart openibd
        while [ \"$(systemctl list-jobs --no-legend)\" ]; do sleep 1; done; cat /run/openibd";
    guest.prints(restart, "stop\nstart")?;
    serves(guest)
}

fn files_gone(guest: &mut Guest) -> Result<()> {
    let hidden = "mount -t tmpfs none /usr/lib/modules && nv-peer-mem service start";
    guest.prints(&format!("unshare --mount sh -c '{hidden}'"), LOADED)
}

fn failed_start(guest: &mut Guest) -> Result<()> {
    guest.ok("systemctl stop nv_peer_mem; rmmod nvidia; dpkg -i /srv/new-driver.deb")?;
    guest.ends(1, "systemctl start nv_peer_mem", &[])?;
    let cause = [
        "disagrees about version",
        "was built against CRC",
        "updates/nvidia.ko has",
    ];
    guest.says("journalctl --sync; journalctl -u nv_peer_mem -n 40", &cause)?;
    guest.ok("rmmod nvidia; dpkg -i /srv/driver.deb; systemctl start nv_peer_mem")?;
    guest.prints("cat /sys/module/nv_peer_mem/version", VERSION)
}

fn purge(guest: &mut Guest) -> Result<()> {
    guest.ok("dpkg --purge nvidia-peer-memory nvidia-peer-memory-modules-$(uname -r)")?;
    unloaded(guest)?;
    guest.is_clean("")?;
    guest.says("dpkg -i /srv/main.deb /srv/modules.deb", &[LOADED])?;
    serves(guest)
}
