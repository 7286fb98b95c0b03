//! The packages, from the release archive to the purge.

mod offline;
mod products;
mod roots;
mod sequences;
mod service;
mod shell;
mod standins;
mod vm;

use rig::Job;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CONFIG: &str = "/etc/infiniband/nv_peer_mem.conf";
const INSTALL: &str = "dpkg -i /srv/main.deb /srv/dkms.deb";
const PURGE: &str = "dpkg --purge nvidia-peer-memory-dkms nvidia-peer-memory";

pub fn jobs() -> Vec<Job> {
    let slow = [
        Job::host("packages/deb/life", sequences::deb),
        service::job(),
        Job::host("packages/rpm/life", sequences::rpm),
        Job::host("packages/deb/upgrade", sequences::deb_upgrade),
        Job::host("packages/deb/early_install", offline::early_install),
        Job::host("packages/deb/lintian", offline::lintian),
        Job::host("packages/rpm/dkms", offline::rpm_dkms),
        Job::host("packages/rpm/rpmlint", offline::rpmlint),
        Job::host("packages/archive", offline::archive),
        Job::host("packages/git", offline::git),
    ];
    let mut jobs = Vec::from(slow.map(Job::slow));
    jobs.push(Job::host("packages/version", offline::version));
    jobs
}
