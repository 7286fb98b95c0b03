//! The Debian installations in which packages are built and installed.

use anyhow::Result;
use rig::process::Run;
use rig::{cache, files, Kernel, Root};

/// What a node has besides our packages' dependencies.
const SYSTEM: &[&str] = &[
    "ibverbs-providers",
    "iproute2",
    "systemd-sysv",
    "tiny-initramfs",
];

/// Leaves out the kernel's unused modules: under emulation, depmod takes minutes to read them.
const FEW_MODULES: &str = "\
path-exclude=/usr/lib/modules/*/kernel/*.ko*
path-include=/usr/lib/modules/*/kernel/crypto/crc32*
path-include=/usr/lib/modules/*/kernel/drivers/infiniband/core/ib_[cu][ov][re][er]*
path-include=/usr/lib/modules/*/kernel/drivers/net/veth.ko*
path-include=/usr/lib/modules/*/kernel/net/*udp_tunnel.ko*
";

/// The kernel that a node starts with, and the one that it is upgraded to.
pub fn kernels() -> Result<[Kernel; 2]> {
    Ok([Kernel::stock("6.12")?, Kernel::stock("7.2")?])
}

/// A minimal system with a kernel, its headers and the dependencies that `debian/control`
/// declares. It has no cargo.
pub fn node() -> Result<Root> {
    let [kernel, second] = kernels()?;
    let declared = dependencies(&files::text(files::repo().join("debian/control"))?);
    let name = format!("node-{}", cache::key((&declared, &kernel.release)));
    let root = Root::new(&name, "trixie", &["trixie-backports"])?;
    cache::step(&name, &root, "installing the declared dependencies", |_| {
        files::write(root.file("/etc/dpkg/dpkg.cfg.d/few-modules"), FEW_MODULES)?;
        root.command("apt-get")
            .args(["satisfy", "-y", "--no-install-recommends"])
            .args(&declared)
            .args(SYSTEM)
            .arg(format!("linux-headers-{}", kernel.release))
            .env("INITRD", "No")
            .run()?;
        root.command("apt-get").arg("clean").run().map(drop)
    })?;
    let inputs = (&root, &second.release);
    cache::step(&name, inputs, "fetching a second kernel", |_| {
        stage_kernel(&root, &second.release)
    })?;
    Ok(root)
}

/// Leaves the packages of kernel `release` in `/srv/kernel`, and installs what they depend on.
fn stage_kernel(root: &Root, release: &str) -> Result<()> {
    let script = "apt-get update
        apt-get install -dy --no-install-recommends -t trixie-backports linux-{image,headers}-$0
        rm -rf /srv/kernel && mkdir /srv/kernel && cd /var/cache/apt/archives
        mv ./*$0*.deb /srv/kernel
        dpkg -i ./*.deb
        apt-get clean";
    let mut bash = root.command("bash");
    bash.args(["-ec", script, release]).run().map(drop)
}

/// The `Depends` of all binary packages in `control`, without our own and debhelper's.
fn dependencies(control: &str) -> Vec<String> {
    let unfolded = control.replace("\n ", " ");
    let fields = unfolded.lines().filter_map(|l| l.strip_prefix("Depends:"));
    fields
        .flat_map(|field| field.split(','))
        .map(|relation| relation.trim().to_owned())
        .filter(|relation| !relation.is_empty() && !relation.contains("${"))
        .collect()
}

/// The rig's own root, with the tools that build and check packages.
pub fn packager() -> Result<Root> {
    let root = Root::trixie()?;
    root.install(&[
        "build-essential",
        "busybox-static",
        "cargo",
        "debhelper",
        "e2fsprogs",
        "git",
        "lintian",
        "rpm",
        "rpmlint",
    ])?;
    Ok(root)
}
