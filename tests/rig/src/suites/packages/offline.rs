//! What needs no running kernel, and so runs in throw-away roots at full speed.

use std::env;
use std::path::Path;

use anyhow::{ensure, Result};
use rig::{cache, files};

use super::shell::{Sandbox, Shell};
use super::{products, roots, INSTALL, PURGE, VERSION};

/// The changelog is the one file that cannot take the version from Cargo.toml.
pub fn version() -> Result<()> {
    let changelog = files::text(files::repo().join("debian/changelog"))?;
    ensure!(
        changelog.starts_with(&format!("nvidia-peer-memory ({VERSION}) ")),
        "debian/changelog needs an entry for {VERSION}"
    );
    Ok(())
}

pub fn lintian() -> Result<()> {
    let debs = products::debs()?;
    let script = format!(
        "cd '{}'; lintian --allow-root --fail-on error *.dsc *.deb",
        debs.display()
    );
    Sandbox::new(&roots::packager()?)?.ok(&script)
}

pub fn rpmlint() -> Result<()> {
    let config = products::repository()?.join("rpm/rpmlint.toml");
    let (config, rpms) = (config.display(), products::rpms()?);
    let script = format!(
        "cd '{}'; rpmlint -c '{config}' *.src.rpm modules.rpm dkms.rpm",
        rpms.display()
    );
    Sandbox::new(&roots::packager()?)?.says(&script, &["3 packages", " 0 errors"])
}

/// The package comes before the driver and OFED.
pub fn early_install() -> Result<()> {
    let [first, second] = roots::kernels()?;
    let mut node = products::dkms_node(&products::debs()?)?;
    let (driver, ofed) = ("No NVIDIA driver is installed", "has no peer-memory API");
    node.says(INSTALL, &[driver, ofed])?;
    node.says("dpkg -i /srv/driver-dkms.deb", &[ofed])?;
    node.says("dpkg -i /srv/kernel/*.deb", &["nv_peer_mem is skipped"])?;

    let log = format!("/var/lib/dkms/nv_peer_mem/{VERSION}/build/make.log");
    node.says(
        "mv /usr/bin/bindgen /srv; dpkg -i /srv/ofed.deb",
        &["was not built", &log],
    )?;
    node.says(&format!("cat {log}"), &["bindgen was not found"])?;
    node.prints("dpkg --audit", "")?;

    node.ok("mv /srv/bindgen /usr/bin; dpkg -i /srv/ofed.deb")?;
    node.has_modules(&first.release)?;
    node.has_modules(&second.release)?;
    let signer = format!(
        "modinfo -k {} -F signer nv_peer_mem{{,_alias}} | uniq",
        first.release
    );
    node.prints(&signer, "DKMS module signing key")?;
    node.prints("nv-peer-mem rebuild", "")?;
    node.ok(PURGE)?;
    node.is_clean("")
}

pub fn rpm_dkms() -> Result<()> {
    let [kernel, _] = roots::kernels()?;
    let mut node = products::dkms_node(&products::rpms()?)?;
    node.ok("dpkg -i /srv/ofed.deb; apt-get install -y --no-install-recommends rpm")?;
    node.says(
        "rpm --nodeps -i /srv/dkms.rpm",
        &["No NVIDIA driver is installed"],
    )?;
    for change in ["-i driver.rpm", "-U new-driver.rpm", "--reinstall dkms.rpm"] {
        node.says(
            &format!("cd /srv; rpm --nodeps {change}"),
            &["Building nv_peer_mem"],
        )?;
        node.has_modules(&kernel.release)?;
    }
    node.prints("systemctl is-enabled nv_peer_mem", "enabled")?;
    node.ok("rpm -e nvidia_peer_memory-dkms")?;
    node.is_clean("")
}

/// DKMS and make, with no package.
pub fn archive() -> Result<()> {
    let [kernel, _] = roots::kernels()?;
    let mut builder = products::builder()?;
    builder.ok("apt-get install -y --no-install-recommends dkms")?;
    let script = r#"ln -s "${MAKEFLAGS#*=}" /var/cache/nv_peer_mem
        dkms install . -k $kernel
        make install-utils"#;
    products::in_archive(&mut builder, &cache::scratch(), script)?;
    builder.has_modules(&kernel.release)?;
    builder.ok(&format!(
        "cd /srv/nvidia_peer_memory-{VERSION}
        ./create_nv.symvers.sh {0}
        grep -w nvidia_p2p_get_pages nv.symvers
        dkms remove nv_peer_mem/{VERSION} --all
        update-rc.d nv_peer_mem defaults
        make uninstall-utils
        rm -r /usr/src/nv_peer_mem-{VERSION} /var/cache/nv_peer_mem",
        kernel.release
    ))?;
    builder.is_clean("/etc/infiniband/nv_peer_mem.conf")
}

/// Packages from a clone. Its crates come from the host's downloads instead of the network.
pub fn git() -> Result<()> {
    let [kernel, _] = roots::kernels()?;
    let (url, out) = (products::repository()?, cache::scratch().join("git"));
    let script = format!(
        r#"mkdir -p "$out" /srv/other
        sed "s|\"vendor\"|\"$PWD/vendor\"|" .cargo/config.toml >/srv/other/config.toml
        export CARGO_TARGET_DIR=$CARGO_TARGET_DIR.git CARGO_PROFILE_RELEASE_OPT_LEVEL=0
        export CARGO_NET_OFFLINE=true GIT_URL='file://{}'
        git clone "$GIT_URL" /srv/clone
        CARGO_HOME=/srv/other make -C /srv/clone dist 2>&1 | grep 'would delete'
        test -e vendor/anyhow/Cargo.toml
        cd /srv/clone
        dpkg-buildpackage -us -uc
        test -z "$(git status --porcelain)"
        mv ../nvidia-peer-memory_*.deb "$out/main.deb"
        make deb
        mv dist/nvidia-peer-memory-dkms_{VERSION}_all.deb "$out/dkms.deb"
        TMPDIR=/srv ./build_release.sh
        rpm -qp /srv/nvidia_peer_memory-{VERSION}-1.src.rpm
        tar -tf /srv/nvidia-peer-memory_{VERSION}.orig.tar.gz nvidia-peer-memory-{VERSION}/debian"#,
        url.display()
    );
    let mut builder = products::builder()?;
    // Making the archive downloads every crate.
    products::archive()?;
    let home = env::var("HOME").map(|home| home + "/.cargo");
    let cargo_home = env::var("CARGO_HOME").or(home)?;
    for part in ["config.toml", "registry/cache", "registry/index"] {
        let from = Path::new(&cargo_home).join(part);
        if from.exists() {
            builder.add(&format!("/root/.cargo/{part}"), &from)?;
        }
    }
    products::in_archive(&mut builder, &out, &script)?;
    let mut node = products::dkms_node(&out)?;
    node.ok("dpkg -i /srv/ofed.deb /srv/driver.deb")?;
    node.ok(INSTALL)?;
    node.has_modules(&kernel.release)
}
