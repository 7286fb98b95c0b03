// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! `nv-peer-mem service`

use std::process::ExitCode;

use anyhow::{anyhow, bail, Context, Result};
use nv_peer_mem_node::module::{self, Status};
use nv_peer_mem_node::{text, Root};

use crate::config::Config;
use crate::{companion, installed, kernel, rebuild, MODULE, VERSION};

/// The LSB's status of a service that is not running.
const NOT_RUNNING: u8 = 3;

/// Makes systemd's `ExecCondition` fail the unit; lower codes only skip it.
const BAD_CONFIG: u8 = 255;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Load the module and its companion, unless they are loaded
    Start,
    /// Unload both; fails at once if a process has GPU memory registered
    Stop,
    /// Stop, then start
    Restart,
    /// Say whether the module is loaded; exits with 3 if it is not
    Status,
    /// Exit with 0 if ONBOOT is yes, 1 if it is no, and 255 if it cannot be read
    #[command(hide = true)]
    Onboot {
        /// Exit with 0 unless systemd is booting the system
        #[arg(long)]
        if_booting: bool,
    },
    /// Do the work of `modprobe nv_peer_mem`, whose install rule runs this
    #[command(hide = true)]
    Load { parameters: Vec<String> },
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Start => start(&prepare()?)?,
        Action::Stop => stop()?,
        Action::Restart => {
            // A bad file must not leave the module unloaded.
            let settings = prepare()?;
            stop()?;
            start(&settings)?;
        }
        Action::Status => return Ok(status()),
        Action::Onboot { if_booting } if if_booting && !booting() => {}
        Action::Onboot { .. } => return Ok(onboot()),
        Action::Load { parameters } => load(&prepare()?, &parameters)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// What loading needs from the configuration.
struct Settings {
    companion: bool,
}

fn prepare() -> Result<Settings> {
    kernel::require_root()?;
    let companion = Config::load()?.companion()?;
    Ok(Settings { companion })
}

fn start(settings: &Settings) -> Result<()> {
    if !kernel::loaded(MODULE) {
        companion::refuse_second_client()?;
        // Through the rules, so that a site's own `install` rule is obeyed.
        let modprobe = || kernel::modprobe(&[MODULE]).map_err(explain);
        // A driver or OFED that was installed without the package manager has run no trigger.
        modprobe().or_else(|error| {
            if !rebuild::automatic() {
                return Err(error);
            }
            let refreshed = rebuild::refresh(&kernel::release()?);
            refreshed.with_context(|| format!("cannot load or build {MODULE}"))?;
            modprobe()
        })?;
        if !kernel::loaded(MODULE) {
            bail!("a rule kept {MODULE} from loading; `modprobe -nv {MODULE}` shows it");
        }
    }
    announce(settings);
    status();
    Ok(())
}

fn load(settings: &Settings, parameters: &[String]) -> Result<()> {
    companion::refuse_second_client()?;
    let mut arguments = vec!["--ignore-install", "--", MODULE];
    arguments.extend(parameters.iter().map(String::as_str));
    kernel::modprobe(&arguments).map_err(explain)?;
    announce(settings);
    Ok(())
}

/// Adds to a failed load what the installed files say about it.
fn explain(error: anyhow::Error) -> anyhow::Error {
    let mut lines = vec![error.to_string()];
    if let Ok(release) = kernel::release() {
        let faults = installed::faults(&nv_peer_mem_kmod::Root::new("/"), &release);
        let next = match rebuild::providers(&release) {
            Err(missing) => missing.to_string(),
            Ok(()) if faults.is_empty() => "`nv-peer-mem doctor` checks the rest".to_owned(),
            Ok(()) if rebuild::registered() => "Run `nv-peer-mem rebuild`.".to_owned(),
            Ok(()) => {
                "Install a module that was built for this kernel, driver and OFED.".to_owned()
            }
        };
        lines.extend(faults.into_iter().chain([next]));
    }
    anyhow!("cannot load {MODULE}:\n{}", lines.join("\n").trim())
}

/// Takes NVIDIA's name for the loaded module. It works without, so failures are only warnings.
fn announce(settings: &Settings) {
    let companion = match settings.companion {
        // Version 1 lacks the symbol that the companion needs.
        true if loaded_version().is_some_and(|version| version.starts_with("1.")) => Ok(()),
        true => companion::load().context("NCCL may not detect the module without its companion"),
        false => companion::unload(),
    };
    for error in [companion, companion::guard()]
        .into_iter()
        .filter_map(Result::err)
    {
        eprintln!("nv-peer-mem: warning: {error:#}");
    }
}

fn stop() -> Result<()> {
    kernel::require_root()?;
    if kernel::loaded(MODULE) {
        let had_companion = companion::loaded();
        // Checked first, so that the companion never vanishes under running jobs.
        refuse_in_use()?;
        companion::unload()?;
        if let Err(error) = kernel::unload(MODULE) {
            if had_companion {
                companion::load()?;
            }
            refuse_in_use()?;
            return Err(error).context(format!("cannot unload {MODULE}"));
        }
    }
    companion::unguard()?;
    status();
    Ok(())
}

fn refuse_in_use() -> Result<()> {
    let references = kernel::attribute(MODULE, "refcnt").and_then(|text| text.parse().ok());
    let references = u64::saturating_sub(references.unwrap_or(0), companion::loaded().into());
    if references == 0 {
        return Ok(());
    }
    let root = Root::host();
    let mut users = String::new();
    for process in module::by_process(&module::regions(&root).unwrap_or_default()) {
        users += &format!("\n  {process}");
    }
    if let Ok(parked @ 1..) = Status::read(&root).map(|status| status.parked_pins) {
        let pins = text::count(parked, "pin");
        users += &format!("\n  {pins} that a process keeps until it frees the memory or exits");
    }
    if users.is_empty() {
        users += "\n  `fuser -v /dev/infiniband/uverbs*` lists the processes that use RDMA";
    }
    let references = text::count(references, "reference");
    bail!("{MODULE} is in use ({references}) and stays loaded; end these jobs first:{users}")
}

fn status() -> ExitCode {
    if !kernel::loaded(MODULE) {
        println!("{MODULE} module is NOT loaded.");
        if companion::nvidia_serves() {
            eprintln!("NVIDIA's nvidia_peermem is loaded and serves GPU memory.");
        }
        return ExitCode::from(NOT_RUNNING);
    }
    println!("{MODULE} module is loaded.");
    if let Some(other) = loaded_version().filter(|version| version != VERSION) {
        eprintln!(
            "The loaded version is {other}. {VERSION} takes over at the next boot, or after \
             `/etc/init.d/nv_peer_mem restart` when no job uses it."
        );
    }
    ExitCode::SUCCESS
}

fn loaded_version() -> Option<String> {
    kernel::attribute(MODULE, "version")
}

fn onboot() -> ExitCode {
    match Config::load().and_then(|config| Ok((config.onboot()?, config.path))) {
        Ok((true, _)) => ExitCode::SUCCESS,
        Ok((false, path)) => {
            let path = path.display();
            println!("{MODULE} is not loaded automatically: ONBOOT is not yes in {path}.");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("nv-peer-mem: {error:#}");
            ExitCode::from(BAD_CONFIG)
        }
    }
}

fn booting() -> bool {
    let state = kernel::command("systemctl")
        .arg("is-system-running")
        .output();
    state.is_ok_and(|state| matches!(state.stdout.trim_ascii(), b"initializing" | b"starting"))
}
