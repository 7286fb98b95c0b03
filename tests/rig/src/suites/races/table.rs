//! `make test-races`: the same scenarios against NVIDIA's client and ours, on the debug kernel.

use anyhow::{ensure, Context, Result};
use guest::races::{scenarios, Client, Pinning, Scenario, HANG};
use rig::{cache, runner, Flavour, Guest, Kernel, Machine, Outcome};

use Subject::{Nvidia, Ours};

/// A column of the table.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    Nvidia(Pinning),
    /// In every mode.
    Ours(Flavour),
}

const SUBJECTS: [Subject; 4] = [
    Nvidia(Pinning::Revoking),
    Ours(Flavour::Portable),
    Ours(Flavour::Rfl),
    Nvidia(Pinning::Persistent),
];

/// The order in which they are printed. [`SUBJECTS`] has the slowest first.
const COLUMNS: [usize; 4] = [0, 3, 1, 2];

const KASAN: &str = "KASAN";
const PASS: &str = "pass";

/// What NVIDIA's revoking client must show, or else the rig has gone blind.
const KNOWN: &[(&str, &str)] = &[
    ("register_use_deregister", PASS),
    ("free_then_deregister", KASAN),
    ("free_before_dma_map", KASAN),
    ("free_before_dma_unmap", KASAN),
    ("deregister_before_invalidate", "hang"),
    ("deregister_after_invalidate", KASAN),
    ("deregister_from_another_process", KASAN),
    ("unload_while_registering", "hang"),
    ("larger_than_bar1", "wrong error"),
];

/// How a scenario ended for one subject.
enum Cell {
    /// This order of events does not exist in that mode.
    Absent,
    Passed,
    /// In `setup`, the first that failed.
    Failed {
        setup: String,
        cause: String,
    },
}

impl Cell {
    fn summary(&self) -> String {
        const CAUSES: &[(&str, &str)] = &[
            ("use-after-free", "KASAN use after free"),
            ("NULL pointer", "oops"),
            ("general protection fault", "oops"),
            (KASAN, "KASAN"),
            ("WARNING:", "kernel warning"),
            (HANG, "hang"),
            ("leak:", "leak"),
            ("wrong error", "wrong error"),
            ("misuse_wrong_put", "wrong pin put"),
            ("misuse_", "driver misused"),
            ("log:", "error logged"),
            ("skips", "client skipped"),
        ];
        match self {
            Self::Absent => "-".into(),
            Self::Passed => PASS.into(),
            Self::Failed { setup, cause } => {
                let known = CAUSES.iter().find(|(text, _)| cause.contains(text));
                let summary = known.map_or("failed", |(_, summary)| summary);
                // A guest that crashes cannot say how far it had come.
                match setup.rsplit_once(' ') {
                    Some((_, core)) => format!("{summary} ({core})"),
                    None => summary.into(),
                }
            }
        }
    }
}

impl Subject {
    fn client(self) -> Client {
        match self {
            Nvidia(_) => Client::Nvidia,
            Ours(_) => Client::Ours,
        }
    }

    fn variant(self) -> &'static str {
        match self {
            Nvidia(mode) => mode.name(),
            Ours(flavour) => flavour.name(),
        }
    }

    fn name(self) -> String {
        format!("{} {}", self.client().name(), self.variant())
    }

    fn machine(self) -> Result<Machine> {
        let flavour = match self {
            Nvidia(_) => Flavour::Portable,
            Ours(flavour) => flavour,
        };
        let mut machine = super::without_verbs(super::machine(&Kernel::debug()?, flavour)?);
        if self.client() == Client::Nvidia {
            // Each kernel report costs a boot, and this shortens it.
            machine.cmdline.push("kmemleak=off".into());
        }
        Ok(machine)
    }

    /// Runs every scenario, and returns its column.
    fn run(self, rows: &[&Scenario]) -> Result<Vec<Cell>> {
        let machine = self.machine()?;
        let mut running: Option<Guest> = None;
        let mut cells = Vec::new();
        for scenario in rows {
            if matches!(self, Nvidia(mode) if !scenario.modes.contains(&mode)) {
                cells.push(Cell::Absent);
                continue;
            }
            let mut guest = running
                .take()
                .map_or_else(|| machine.boot(&self.name()), Ok)?;
            let (cell, usable) = self.play(&mut guest, scenario);
            eprintln!(
                "[rig] {}, {}: {}",
                self.name(),
                scenario.name,
                cell.summary()
            );
            cells.push(cell);
            running = usable.then_some(guest);
        }
        if let (Ours(_), Some(guest)) = (self, &mut running) {
            guest.judge(super::find_leaks).into_result()?;
        }
        Ok(cells)
    }

    /// Also returns whether the guest can go on.
    fn play(self, guest: &mut Guest, scenario: &Scenario) -> (Cell, bool) {
        let mut argv = vec!["/init", "races/run", scenario.name, self.client().name()];
        if let Nvidia(mode) = self {
            argv.push(mode.name());
        }
        let mut setup = String::new();
        let outcome = guest.judge(|guest| {
            let output = guest.exec(&argv)?;
            setup = output.stdout.lines().last().unwrap_or_default().into();
            let words: Vec<_> = output.stderr.split_whitespace().collect();
            ensure!(
                output.code == 0,
                "{}",
                words.join(" ").trim_start_matches("Error: ")
            );
            Ok(())
        });
        let (cause, usable) = match outcome {
            Outcome::Passed => return (Cell::Passed, true),
            Outcome::Failed(cause) if !cause.contains(HANG) => {
                let recover =
                    |guest: &mut Guest| guest.case("races/recover", &argv[3..4]).map(drop);
                (cause, guest.judge(recover) == Outcome::Passed)
            }
            Outcome::Failed(cause) | Outcome::Report(cause) => (cause, false),
            Outcome::Hung(_) => (outcome.to_string(), false),
        };
        if self.client() == Client::Nvidia {
            guest.discard_log();
        }
        (Cell::Failed { setup, cause }, usable)
    }
}

pub fn compare() -> Result<()> {
    let rows: Vec<_> = scenarios().filter(|scenario| scenario.compared).collect();
    let columns = cache::progress("running the scenarios against both clients", || {
        let run = |subject: Subject| subject.run(&rows).with_context(|| subject.name());
        runner::parallel(SUBJECTS.into(), run)
            .into_iter()
            .collect::<Result<Vec<_>>>()
    })?;
    let columns = COLUMNS.map(|index| (SUBJECTS[index], &columns[index][..]));
    print!("{}", render(&rows, &columns));

    for (subject, cells) in columns {
        for (scenario, cell) in rows.iter().zip(cells) {
            let known = KNOWN.iter().find(|(name, _)| *name == scenario.name);
            let expected = match (subject, known) {
                (Ours(_), _) => PASS,
                (Nvidia(Pinning::Revoking), Some((_, expected))) => expected,
                _ => continue,
            };
            let (subject, found) = (subject.name(), cell.summary());
            ensure!(
                found.starts_with(expected),
                "{subject}, {}: expected {expected}, found {found}",
                scenario.name
            );
        }
    }
    Ok(())
}

/// The table in Markdown, and below it the cause of each failure.
fn render(rows: &[&Scenario], columns: &[(Subject, &[Cell])]) -> String {
    let mut texts = vec![vec!["Scenario".to_owned()]];
    texts[0].extend(rows.iter().map(|scenario| scenario.name.to_owned()));
    let mut causes = String::new();
    for (subject, cells) in columns {
        let summaries = cells.iter().map(Cell::summary);
        texts.push([subject.name()].into_iter().chain(summaries).collect());
        for (scenario, cell) in rows.iter().zip(*cells) {
            if let Cell::Failed { setup, cause } = cell {
                causes += &format!(
                    "{}, {}, {setup}: {cause}\n",
                    scenario.name,
                    subject.client().name()
                );
            }
        }
    }
    for column in &mut texts {
        let width = column.iter().map(String::len).max().unwrap_or(0);
        column
            .iter_mut()
            .for_each(|text| *text = format!("{text:width$}"));
        column.insert(1, "-".repeat(width));
    }
    let line = |row: usize| {
        let cells: Vec<_> = texts.iter().map(|column| column[row].as_str()).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let table: String = (0..rows.len() + 2).map(line).collect();
    format!("\n{table}\n{causes}\n")
}
