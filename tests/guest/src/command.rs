// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Running the `nv-peer-mem` command, and judging what it prints.

use std::process::Command;

use anyhow::{ensure, Result};

pub const PATH: &str = "/usr/bin/nv-peer-mem";
/// A user without privileges.
pub const NOBODY: u32 = 65_534;

/// The command with `arguments`, which are separated by spaces.
pub fn with(arguments: &str) -> Command {
    let mut command = Command::new(PATH);
    command.args(arguments.split(' '));
    command
}

/// Runs it, expects the exit code `code` and each of `parts`, and returns what it printed.
pub fn expect(command: &mut Command, code: i32, parts: &[&str]) -> Result<String> {
    let output = command.output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(
        output.status.code() == Some(code),
        "{command:?} ended with {}:\n{text}",
        output.status
    );
    mentions(&text, parts)?;
    Ok(text)
}

pub fn mentions(text: &str, parts: &[&str]) -> Result<()> {
    for part in parts {
        ensure!(text.contains(part), "no {part:?} in:\n{text}");
    }
    Ok(())
}

/// The report of one run of `doctor`.
pub struct Findings(serde_json::Value);

impl Findings {
    pub fn of(doctor: &mut Command) -> Result<Self> {
        let output = doctor.args(["--json", "--thorough"]).output()?;
        Ok(Self(serde_json::from_slice(&output.stdout)?))
    }

    pub fn now() -> Result<Self> {
        Self::of(&mut with("doctor"))
    }

    /// Expects each of `parts` in the findings of the check `id`, and returns those, a line
    /// `STATUS: SUMMARY; FIX` each.
    pub fn expect(&self, id: &str, parts: &[&str]) -> Result<String> {
        let checks = self.0["checks"].as_array().into_iter().flatten();
        let line = |check: &serde_json::Value| {
            let [status, summary, fix] =
                ["status", "summary", "fix"].map(|key| check[key].as_str().unwrap_or("?"));
            format!("{status}: {summary}; {fix}\n")
        };
        let text: String = checks.filter(|check| check["id"] == id).map(line).collect();
        mentions(&text, parts).map(|()| text)
    }
}
