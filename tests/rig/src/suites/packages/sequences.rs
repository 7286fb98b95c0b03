//! The life of the packages on a running node.

use anyhow::Result;

use super::shell::Shell;
use super::vm::{serves, unloaded, with_job, Node};
use super::{products, roots, CONFIG, INSTALL, PURGE, VERSION};

const EDITED: &str = "# ours\nONBOOT=\"yes\"";

pub fn deb() -> Result<()> {
    let [first, second] = roots::kernels()?;
    let mut image = products::dkms_node(&products::debs()?)?;
    image.ok("dpkg -i /srv/ofed.deb /srv/driver-dkms.deb")?;
    let mut node = Node::boot("deb", image, &first)?;

    node.step("install", |guest| {
        guest.says(INSTALL, &["nv_peer_mem module is loaded."])?;
        serves(guest)
    })?;
    node.reboot(&first)?;
    node.step("loaded at boot", serves)?;

    node.step("a driver with new CRCs", |guest| {
        with_job(guest, |guest| {
            guest.says(
                "dpkg -i /srv/new-driver-dkms.deb",
                &["was built against CRC"],
            )
        })?;
        guest.has_modules(&first.release)?;
        guest.ok(&format!("printf 'ONBOOT=\"No\" # later\\r\\n' >{CONFIG}"))
    })?;
    node.reboot(&first)?;
    node.step("ONBOOT=no, and a start by hand", |guest| {
        unloaded(guest)?;
        guest.prints("systemctl show -P ActiveState nv_peer_mem", "inactive")?;
        guest.says("journalctl -b -u nv_peer_mem", &["ONBOOT is not yes"])?;
        guest.ok(&format!(
            "systemctl start nv_peer_mem; echo ONBOOT=YES >{CONFIG}"
        ))?;
        serves(guest)
    })?;

    node.step("a second kernel", |guest| {
        let order = "succeeded for module(s) nvidia-current-open nv_peer_mem";
        guest.says("dpkg -i /srv/kernel/*.deb", &[order])
    })?;
    node.reboot(&second)?;
    node.step("loaded at boot", serves)?;

    node.step("purge", |guest| {
        guest.ok(PURGE)?;
        unloaded(guest)?;
        guest.is_clean("")
    })
}

pub fn deb_upgrade() -> Result<()> {
    let [kernel, _] = roots::kernels()?;
    let mut image = products::dkms_node(&products::debs()?)?;
    image.ok("cd /srv; dpkg -i ofed.deb driver.deb; dpkg -i old.deb old-dkms.deb")?;
    image.ok(&format!("echo '{EDITED}' >{CONFIG}"))?;
    let mut node = Node::boot("deb-upgrade", image, &kernel)?;

    node.step("upgrade from 1.3 under a job", |guest| {
        with_job(guest, |guest| {
            guest.says(INSTALL, &["The loaded version is 1.3"])
        })?;
        guest.prints("cat /sys/module/nv_peer_mem/version", "1.3")?;
        guest.prints(
            &format!("cat {CONFIG}*; ls /etc/init 2>/dev/null || true"),
            EDITED,
        )?;
        guest.prints(
            "dkms status | cut -d, -f1",
            &format!("nv_peer_mem/{VERSION}"),
        )?;
        guest.prints("systemctl is-enabled nv_peer_mem", "enabled")
    })?;
    node.step("restart", |guest| {
        guest.ok("/etc/init.d/nv_peer_mem restart")?;
        serves(guest)
    })?;
    node.step("a driver from outside dpkg", |guest| {
        guest.ok("systemctl stop nv_peer_mem; rmmod nvidia
            dpkg-deb --fsys-tarfile /srv/new-driver.deb | tar -xC /; depmod
            systemctl start nv_peer_mem")?;
        serves(guest)
    })?;
    node.step("rollback", |guest| {
        guest.ok(PURGE)?;
        guest.is_clean("")?;
        guest.ok(
            "cd /srv; rmmod nvidia; dpkg -i driver.deb old.deb old-dkms.deb
            /etc/init.d/nv_peer_mem start",
        )?;
        guest.prints("cat /sys/module/nv_peer_mem/version", "1.3")
    })
}

pub fn rpm() -> Result<()> {
    let [kernel, _] = roots::kernels()?;
    let mut image = products::node(&products::rpms()?)?;
    image.ok(
        "dpkg -i /srv/ofed.deb /srv/driver.deb; apt-get install -y --no-install-recommends rpm",
    )?;
    let mut node = Node::boot("rpm", image, &kernel)?;

    // dpkg installed the dependencies, so rpm does not know of them.
    node.step("install", |guest| {
        guest.says("rpm --nodeps -i /srv/modules.rpm", &["module is loaded."])?;
        serves(guest)
    })?;
    node.step("upgrade under a job", |guest| {
        with_job(guest, |guest| {
            guest.ok("rpm --nodeps -U /srv/modules-2.rpm")
        })?;
        guest.prints(
            "systemctl is-active nv_peer_mem; systemctl is-enabled nv_peer_mem",
            "active\nenabled",
        )?;
        serves(guest)
    })?;
    node.step("erase", |guest| {
        guest.ok("rpm -e nvidia_peer_memory")?;
        unloaded(guest)?;
        guest.is_clean("")
    })?;
    node.step("upgrade from 1.3", |guest| {
        guest.ok(&format!(
            "rpm --nodeps -i /srv/old.rpm; echo '{EDITED}' >{CONFIG}"
        ))?;
        guest.prints("cat /sys/module/nv_peer_mem/version", "1.3")?;
        guest.ok("rpm --nodeps -U /srv/modules.rpm")?;
        guest.prints(&format!("cat {CONFIG}"), EDITED)?;
        serves(guest)
    })?;
    node.reboot(&kernel)?;
    node.step("loaded at boot", serves)
}
