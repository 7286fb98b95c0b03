// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The `conflict` check: NVIDIA's module beside ours, now or at the next boot.

use std::collections::BTreeMap;

use anyhow::Result;

use super::node::{Node, OURS, PEERMEM};
use super::report::{Findings, Verdict};
use crate::root::optional;
use crate::Root;

/// A file hides those of the same name further right.
const CONFIG_PREFIXES: [&str; 5] = ["/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"];

pub fn check(node: &Node, out: &mut Findings) -> Result<()> {
    let ours_loaded = node.is_loaded(OURS)?;
    if ours_loaded && node.nvidias_module_is_loaded()? {
        out.fail(
            format!("NVIDIA's {PEERMEM} is loaded beside {OURS}, so load order decides which one serves a registration"),
            format!("run `rmmod {PEERMEM} && modprobe {OURS}_alias`, and find what loaded it: insmod, `modprobe -i` and driver containers bypass modprobe's guard"),
        );
    }

    node.root.list("/etc")?;
    let severity = if ours_loaded {
        Verdict::Fail
    } else {
        Verdict::Warn
    };
    let mut boot_lists = config_files(&node.root, "modules-load.d")?;
    if !boot_lists
        .iter()
        .any(|path| path.ends_with("/modules.conf"))
    {
        boot_lists.push("/etc/modules".into());
    }
    for path in boot_lists
        .into_iter()
        .chain(config_files(&node.root, "modprobe.d")?)
    {
        // A link to /dev/null masks a file.
        if !node.root.0.resolve(&path).is_ok_and(|file| file.is_file()) {
            continue;
        }
        let text = match node.root.text(&path) {
            Ok(text) => text,
            Err(error) => {
                out.unknown(error.to_string(), "run as root");
                continue;
            }
        };
        for rule in rules(&text) {
            let words: Vec<_> = rule.iter().map(String::as_str).collect();
            let loads_theirs = match words[..] {
                [module, ..] if !path.contains("modprobe.d") => is_nvidias(module),
                ["softdep", _, ref modules @ ..] => modules.iter().any(|module| is_nvidias(module)),
                ["blacklist", OURS, ..]
                | ["install", OURS, "/bin/false" | "/bin/true" | "/usr/bin/false" | "/usr/bin/true"] =>
                {
                    out.warn(
                        format!("{path} blocks {OURS}, so it may not load at boot"),
                        format!("remove the `{}` line", words[0]),
                    );
                    false
                }
                _ => false,
            };
            if loads_theirs {
                let summary = format!(
                    "{path} loads NVIDIA's {PEERMEM}, which keeps {OURS} out if it comes first"
                );
                out.add(severity, summary, "remove nvidia-peermem from that file");
            }
        }
    }
    out.otherwise_ok(format!(
        "NVIDIA's {PEERMEM} is neither loaded beside {OURS} nor set to load at boot"
    ));
    Ok(())
}

/// Debian renames the file, to `nvidia-current-peermem` for one.
fn is_nvidias(module: &str) -> bool {
    module.starts_with("nvidia_") && module.ends_with("_peermem")
}

fn config_files(root: &Root, dir: &str) -> Result<Vec<String>> {
    let mut files = BTreeMap::new();
    for prefix in CONFIG_PREFIXES {
        let names = optional(root.list(&format!("{prefix}/{dir}")))?.unwrap_or_default();
        for name in names.into_iter().filter(|name| name.ends_with(".conf")) {
            let path = format!("{prefix}/{dir}/{name}");
            files.entry(name).or_insert(path);
        }
    }
    Ok(files.into_values().collect())
}

/// The words of each line, without comments and quotes, and spelled as module names are.
fn rules(text: &str) -> Vec<Vec<String>> {
    let text = text.replace('\r', "").replace("\\\n", " ");
    let words = |line: &str| {
        let words = line
            .split(['#', ';'])
            .next()
            .unwrap_or_default()
            .split_whitespace();
        words
            .map(|word| {
                word.trim_matches(['"', '\''])
                    .replace('-', "_")
                    .to_lowercase()
            })
            .collect()
    };
    text.lines().map(words).collect()
}
