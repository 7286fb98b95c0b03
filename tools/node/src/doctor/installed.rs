// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The module files of every installed kernel, and the `symbols` check.
//!
//! A compressed NVIDIA driver can take seconds to unpack. Each file is therefore read on its own
//! thread, and what is not ready by the deadline is reported as unknown.

use std::cell::OnceCell;
use std::sync::{mpsc, Arc};
use std::{thread, time::Instant};

use anyhow::{anyhow, Result};
use nv_peer_mem_kmod::{
    compare, installed_kernels, Mismatch, Module, ModuleTree, NotFound, Provider, DRIVER_SYMBOL,
    RDMA_SYMBOL,
};

use super::node::{Node, OURS};
use super::report::{Findings, Verdict};
use crate::Root;

/// A value that a thread is working out.
struct Pending<T> {
    result: mpsc::Receiver<T>,
    deadline: Option<Instant>,
    value: OnceCell<Option<T>>,
}

impl<T: Send + 'static> Pending<T> {
    fn start(deadline: Option<Instant>, work: impl FnOnce() -> T + Send + 'static) -> Self {
        let (sender, result) = mpsc::channel();
        thread::spawn(move || drop(sender.send(work())));
        Self {
            result,
            deadline,
            value: OnceCell::new(),
        }
    }

    fn wait(&self) -> Option<&T> {
        let receive = || match self.deadline {
            Some(deadline) => self
                .result
                .recv_timeout(deadline.saturating_duration_since(Instant::now()))
                .ok(),
            None => self.result.recv().ok(),
        };
        self.value.get_or_init(receive).as_ref()
    }
}

/// One kernel's copy of the module, and the modules that it imports from.
struct Linked {
    ours: Module,
    providers: [(&'static str, Pending<Result<Module, NotFound>>); 2],
}

impl Linked {
    fn read(root: &Root, release: &str, deadline: Option<Instant>) -> Result<Option<Self>> {
        let tree = Arc::new(ModuleTree::open(&root.0, release)?);
        let provider = |symbol| {
            let tree = Arc::clone(&tree);
            (
                symbol,
                Pending::start(deadline, move || tree.provider(symbol)),
            )
        };
        Ok(tree.module(OURS)?.map(|ours| Self {
            ours,
            providers: [RDMA_SYMBOL, DRIVER_SYMBOL].map(provider),
        }))
    }
}

pub struct Installed {
    running: std::io::Result<String>,
    kernels: Vec<(String, Result<Option<Linked>>)>,
}

impl Installed {
    pub fn start(root: &Root, deadline: Option<Instant>) -> Self {
        // A removed kernel leaves a directory without an index behind.
        let indexed = |release: &String| {
            ["/lib", "/usr/lib"]
                .iter()
                .any(|lib| root.exists(&format!("{lib}/modules/{release}/modules.dep")))
        };
        let running = root.text("/proc/sys/kernel/osrelease");
        let kernels = installed_kernels(&root.0)
            .into_iter()
            .filter(|release| {
                indexed(release) || running.as_ref().is_ok_and(|running| running == release)
            })
            .map(|release| (release.clone(), Linked::read(root, &release, deadline)))
            .collect();
        Self { running, kernels }
    }

    pub fn running(&self) -> Result<&str> {
        self.running.as_deref().map_err(|error| anyhow!("{error}"))
    }

    /// The file that modprobe would load now.
    pub fn ours(&self) -> Result<Option<&Module>> {
        let running = self.running()?;
        match self.kernels.iter().find(|(release, _)| release == running) {
            Some((_, Ok(linked))) => Ok(linked.as_ref().map(|linked| &linked.ours)),
            Some((_, Err(error))) => Err(anyhow!("{error:#}")),
            None => Err(anyhow!("cannot read /lib/modules/{running}")),
        }
    }
}

pub fn rebuild(release: &str) -> String {
    format!("run `nv-peer-mem rebuild --kernel {release}`, or without DKMS `make install KVER={release}`")
}

pub fn symbols(node: &Node, out: &mut Findings) -> Result<()> {
    let running = node.installed.running().ok();
    for (release, linked) in &node.installed.kernels {
        // Another kernel's fault breaks nothing until it is booted.
        let severity = if running.is_none_or(|running| running == release) {
            Verdict::Fail
        } else {
            Verdict::Warn
        };
        match linked {
            Ok(Some(linked)) => check_kernel(release, linked, severity, out),
            Ok(None) if running.is_some_and(|running| order(release) > order(running)) => out.warn(
                format!(
                    "/lib/modules/{release} has no {OURS}, so booting this newer kernel loses it"
                ),
                rebuild(release),
            ),
            Ok(None) => {}
            Err(error) => out.unknown(
                format!("{error:#}"),
                format!("run as root; if the file is damaged, {}", rebuild(release)),
            ),
        }
    }
    if node.installed.ours()?.is_none() {
        let release = node.installed.running()?;
        out.unknown(
            format!("/lib/modules/{release} has no {OURS} to compare"),
            rebuild(release),
        );
    }
    Ok(())
}

/// A key that sorts `6.8.0-9` before `6.8.0-10`.
fn order(release: &str) -> Vec<u64> {
    release
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|number| number.parse().ok())
        .collect()
}

fn check_kernel(release: &str, linked: &Linked, severity: Verdict, out: &mut Findings) {
    let ours = linked.ours.path.display();
    for (symbol, pending) in &linked.providers {
        let provider = match pending.wait() {
            Some(Ok(provider)) => provider,
            Some(Err(error)) if error.unreadable.is_empty() => {
                let what = if *symbol == RDMA_SYMBOL {
                    "OFED"
                } else {
                    "the NVIDIA driver"
                };
                let fix = format!("install {what} for {release}, then {}", rebuild(release));
                out.add(severity, format!("{error}, so {ours} cannot load"), fix);
                continue;
            }
            Some(Err(error)) => {
                out.unknown(
                    error.to_string(),
                    "run as root; reinstall the file if it is damaged",
                );
                continue;
            }
            None => {
                let summary =
                    format!("{release}: the module that exports {symbol} did not unpack in time");
                out.unknown(summary, "run `nv-peer-mem doctor --thorough`");
                continue;
            }
        };
        // Imports from the kernel and from the other provider also come back as missing.
        let family = if *symbol == RDMA_SYMBOL {
            "ib_"
        } else {
            "nvidia_"
        };
        let mismatches: Vec<_> = compare(&linked.ours, &[Provider::from(provider)])
            .iter()
            .filter(|mismatch| !matches!(mismatch, Mismatch::Missing { symbol } if !symbol.starts_with(family)))
            .map(Mismatch::to_string)
            .collect();
        match mismatches.is_empty() {
            true => out.ok(format!(
                "{release}: {OURS} matches {}",
                provider.path.display()
            )),
            false => out.add(
                severity,
                format!("{ours} cannot load: {}", mismatches.join("; ")),
                rebuild(release),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unfinished_work_is_given_up_at_the_deadline() {
        let (_never, blocked) = mpsc::channel::<()>();
        assert!(Pending::start(Some(Instant::now()), move || blocked.recv())
            .wait()
            .is_none());
        assert_eq!(Pending::start(None, || 7).wait(), Some(&7));
    }
}
