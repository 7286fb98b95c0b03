//! Our own archive and packages, each built once for given sources.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rig::process::Run;
use rig::{cache, files, Root};

use super::shell::{Sandbox, Shell};
use super::{roots, standins, VERSION};

/// A git repository whose one commit holds the checkout's tracked files as they are now.
pub fn repository() -> Result<PathBuf> {
    let checkout = files::repo();
    let git = |dir: &Path, words: &[&str]| Command::new("git").current_dir(dir).args(words).run();
    let names = git(checkout, &["ls-files", "-z"])?.stdout;
    let names: Vec<_> = names.split_terminator('\0').collect();
    let inputs = (
        &names,
        cache::content_key(names.iter().map(|n| checkout.join(n)))?,
    );
    cache::step("packages/git", inputs, "copying the checkout", |out| {
        for name in &names {
            files::sync(&checkout.join(name), &out.join(name))?;
        }
        git(out, &["init"])?;
        git(out, &["add", "--force", "."])?;
        git(out, &["config", "user.name", "tests"])?;
        git(out, &["config", "user.email", "tests@nv-peer-mem.invalid"])?;
        git(out, &["commit", "--no-gpg-sign", "-m", "Sources"]).map(drop)
    })
}

/// What `make dist` gives.
pub fn archive() -> Result<PathBuf> {
    let repository = repository()?;
    let file = format!("nvidia_peer_memory-{VERSION}.tar.gz");
    let dir = cache::step("packages/dist", &repository, "make dist", |out| {
        Command::new("make")
            .arg("-C")
            .arg(&repository)
            .arg("dist")
            .env("SOURCE_DATE_EPOCH", "1700000000")
            .run()?;
        Ok(std::fs::rename(
            repository.join("dist").join(&file),
            out.join(&file),
        )?)
    })?;
    Ok(dir.join(file))
}

/// Runs `script` with no network, in the unpacked archive. `$out` and `$kernel` are set.
pub fn in_archive(builder: &mut Sandbox, out: &Path, script: &str) -> Result<()> {
    let archive = archive()?;
    let [kernel, _] = roots::kernels()?;
    builder.ok(&format!("tar -C /srv -xf '{}'", archive.display()))?;
    // All builds share what cargo and the module's build can keep. cargo goes by file times, which
    // the archive fixes, so it has to be told of new sources.
    cache::workspace("packages", |shared| {
        let (out, shared, kernel) = (out.display(), shared.display(), &kernel.release);
        let whole = format!(
            r#"set -e; cd /srv/nvidia_peer_memory-{VERSION}
            out='{out}' shared='{shared}' kernel={kernel}
            export CARGO_TARGET_DIR="$shared/target" MAKEFLAGS="CACHE_DIR=$shared/core"
            if ! diff -rq tools "$shared/tools"; then
                rm -rf "$shared"/{{tools,target/release/.fingerprint/nv-peer-mem*}}
                cp -r tools "$shared"
            fi
            {script}"#
        );
        files::write(builder.file("/srv/build.sh"), whole)?;
        builder.ok("unshare --net bash /srv/build.sh")
    })
}

/// A root with the packaging tools, the compiled driver and OFED.
pub fn builder() -> Result<Sandbox> {
    let mut builder = Sandbox::new(&roots::packager()?)?;
    builder.add("/srv", &standins::packages()?)?;
    let [kernel, _] = roots::kernels()?;
    builder.ok(&format!(
        "for name in machine ofed driver; do dpkg-deb --fsys-tarfile /srv/$name.deb | tar -xC /; done
        rm -rf /usr/lib/modules/*/kernel
        depmod {}",
        kernel.release
    ))?;
    Ok(builder)
}

fn built(name: &str, script: &str) -> Result<PathBuf> {
    let inputs = (archive()?, standins::packages()?, script);
    let what = format!("building the {name}");
    cache::step(&format!("packages/{name}"), inputs, &what, |out| {
        in_archive(&mut builder()?, out, script)
    })
}

/// The source package, `main.deb`, `dkms.deb` and `modules.deb`.
pub fn debs() -> Result<PathBuf> {
    built(
        "debs",
        r#"dpkg-buildpackage -us -uc
        mv ../nvidia-peer-memory_*.deb "$out/main.deb"
        mv ../nvidia-peer-memory-dkms_*.deb "$out/dkms.deb"
        mv ../nvidia-peer-memory_*.{dsc,tar.*} "$out"
        openssl req -x509 -newkey rsa:2048 -nodes -subj '/CN=Site key' -keyout ../key -out ../cert
        make deb-modules KVER=$kernel SIGN_KEY=../key SIGN_CERT=../cert
        mv dist/nvidia-peer-memory-modules-${kernel}_*.deb "$out/modules.deb""#,
    )
}

/// The source rpm, and from it `modules.rpm` and `dkms.rpm`. `modules-2.rpm` is a later release.
pub fn rpms() -> Result<PathBuf> {
    built(
        "rpms",
        r#"make rpm
        mv dist/*.src.rpm "$out"
        rpmbuild --nodeps --rebuild --define "KVERSION $kernel" "$out"/*.src.rpm
        mv ~/rpmbuild/RPMS/*/nvidia_peer_memory-[0-9]*.rpm "$out/modules.rpm"
        rpmbuild --nodeps --rebuild --with dkms "$out"/*.src.rpm
        mv ~/rpmbuild/RPMS/*/nvidia_peer_memory-dkms-*.rpm "$out/dkms.rpm"
        make rpm-modules KVER=$kernel _release=2
        mv dist/*.rpm "$out/modules-2.rpm""#,
    )
}

/// A node with the simulated hardware, and with the stand-ins' packages and `ours` in `/srv`.
pub fn node(ours: &Path) -> Result<Sandbox> {
    let mut node = Sandbox::new(&roots::node()?)?;
    node.add("/srv", &standins::packages()?)?;
    node.add("/srv", ours)?;
    node.ok("dpkg -i /srv/machine.deb")?;
    Ok(node)
}

/// As [`node`], with Rust's `core` already in DKMS's cache: under emulation it takes many minutes.
/// It comes from a real installation on such a node.
pub fn dkms_node(ours: &Path) -> Result<Sandbox> {
    const CACHE: &str = "/var/cache/nv_peer_mem";
    let recipe = ["Kbuild", "src/portable"].map(|name| repository().map(|dir| dir.join(name)));
    let recipe = cache::content_key(recipe.into_iter().collect::<Result<Vec<_>>>()?)?;
    let inputs: (String, Root, _) = (recipe, roots::node()?, roots::kernels()?);
    let seed = cache::step("packages/core", inputs, "a first build by DKMS", |out| {
        let mut node = node(&debs()?)?;
        node.ok("cd /srv; dpkg -i kernel/*.deb; dpkg -i ofed.deb driver-dkms.deb")?;
        let printed = node.ends(0, "dpkg -i /srv/main.deb /srv/dkms.deb", &[])?;
        for kernel in roots::kernels()? {
            let built = node.has_modules(&kernel.release);
            built.map_err(|error| {
                let log = node.bash("tail -n 40 /var/lib/dkms/nv_peer_mem/*/build/make.log");
                error.context(printed.clone() + &log.unwrap_or_default().1)
            })?;
        }
        files::sync(&node.file(CACHE), out).map(drop)
    })?;
    let node = node(ours)?;
    node.add(CACHE, &seed)?;
    Ok(node)
}
