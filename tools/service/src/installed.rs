// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Whether the module that is installed for a kernel fits its driver and RDMA core.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nv_peer_mem_kmod::{
    compare, Mismatch, Module, ModuleTree, Provider, Root, Symvers, DRIVER_SYMBOL, RDMA_SYMBOL,
};

use crate::{companion, MODULE, VERSION};

/// Why the module needs building for `release`, one reason a line. Empty if it does not.
///
/// Equal symbol versions prove that a new provider has the old one's interface. Without them,
/// every newer provider counts as changed.
pub(crate) fn faults(root: &Root, release: &str) -> Vec<String> {
    let open = || {
        let tree = ModuleTree::open(root, release)?;
        anyhow::Ok((tree.module(MODULE)?, tree))
    };
    let (ours, tree) = match open() {
        Ok((Some(ours), tree)) => (ours, tree),
        Ok((None, _)) => return vec![format!("{MODULE} is not installed for kernel {release}")],
        Err(error) => return vec![format!("{error:#}")],
    };
    if ours.info("version") != Some(VERSION) {
        return vec![format!("{} is not version {VERSION}", ours.path.display())];
    }
    let mut faults = Vec::new();
    if !matches!(tree.module(companion::FILE), Ok(Some(_))) {
        faults.push(format!("{} is not installed", companion::FILE));
    }

    let mut providers = Vec::new();
    for symbol in [DRIVER_SYMBOL, RDMA_SYMBOL] {
        let Ok(provider) = tree.provider(symbol) else {
            continue;
        };
        let versioned = provider.export(symbol).is_some_and(|e| e.crc.is_some());
        if !versioned && installed_at(&provider) > installed_at(&ours) {
            faults.push(format!("{} is newer", provider.path.display()));
        }
        providers.push(Provider::from(&provider));
    }
    let symvers = root.resolve(format!("/lib/modules/{release}/build/Module.symvers"));
    let symvers = symvers.ok().and_then(|file| Symvers::open(file).ok());
    providers.extend(symvers.map(|symvers| symvers.provider("vmlinux")));

    // No build makes up for a provider that is missing.
    let mut mismatches = compare(&ours, &providers);
    mismatches.retain(|mismatch| !matches!(mismatch, Mismatch::Missing { .. }));
    faults.extend(mismatches.iter().map(ToString::to_string));
    faults
}

/// Package managers keep a file's time of modification, but cannot keep this one.
fn installed_at(module: &Module) -> Option<(i64, i64)> {
    let file = fs::metadata(&module.path).ok()?;
    Some((file.ctime(), file.ctime_nsec()))
}

#[cfg(test)]
mod tests {
    use nv_peer_mem_kmod::fixture::Fixture;

    use super::*;

    /// The faults after installing our module of `version`, and then a driver.
    fn after(version: &str, built_against: u32, driver_has: u32) -> String {
        let dir = tempfile::tempdir().unwrap();
        let path = |name| dir.path().join(format!("lib/modules/K/updates/{name}.ko"));
        let module = |name| Fixture::new(name, "Dual BSD/GPL", "K");
        let ours = module(MODULE).info("version", version);
        ours.import(DRIVER_SYMBOL, built_against)
            .write(&path(MODULE));
        module("nvidia_peermem").write(&path(companion::FILE));

        let driver = module("nvidia").export(DRIVER_SYMBOL, driver_has, false);
        let time = |name| installed_at(&Module::open(path(name)).unwrap());
        driver.write(&path("nvidia"));
        while time("nvidia") <= time(MODULE) {
            driver.write(&path("nvidia"));
        }
        faults(&Root::new(dir.path()), "K").join("\n")
    }

    #[test]
    fn a_new_driver_with_the_same_interface_needs_no_build() {
        assert_eq!(after(VERSION, 0x11, 0x11), "");
    }

    #[test]
    fn a_changed_interface_is_shown_with_both_versions() {
        let faults = after(VERSION, 0x11, 0x22);
        assert!(faults.contains("0x00000011") && faults.ends_with("0x00000022"));
    }

    #[test]
    fn without_symbol_versions_any_new_driver_counts() {
        assert!(after(VERSION, 0, 0).ends_with("nvidia.ko is newer"));
    }

    #[test]
    fn an_old_module_is_replaced() {
        assert!(after("1.3", 0x11, 0x11).contains("is not version"));
    }
}
