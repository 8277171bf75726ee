//! `pacer shaper`: a provider's shaper, for many tenants.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use pacer_control::admin::{self, Reply, Request};
use pacer_control::config::{DEFAULT_PATH, Directories};
use pacer_control::{Report, supervise_with};
use tracing::warn;

use crate::drain::{self, DrainArgs};
use crate::output::print;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start the hosted shaper or the shaping VM, and keep it running; SIGHUP reloads, and SIGTERM drains
    Run {
        /// The shaper and its tenants, in TOML
        #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
        config: PathBuf,
        #[command(flatten)]
        drain: DrainArgs,
    },
    /// Show a running shaper's public counters, and which guests are cut off
    Status {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Have a running shaper read its file's tenants again
    Reload(Target),
    /// Take no new work, let running exchanges finish, tell the clients, and stop the shaper
    Drain {
        #[command(flatten)]
        target: Target,
        /// How long running exchanges have
        #[arg(long, value_name = "TIME", default_value = "30s", value_parser = drain::parse_time_limit)]
        timeout: Duration,
    },
    /// Run a tenant's guest in a mitigation domain, where its time follows its instruction count
    Domain(crate::domain::Args),
    /// Measure this host under load, and derive the margins and the batch limit
    Calibrate(crate::calibrate::Args),
    /// Print libvirt's XML for the shaping VM, or for a guest's devices
    Libvirt(crate::libvirt::Args),
}

// Which running shaper a command is for.
#[derive(clap::Args)]
pub(crate) struct Target {
    /// The file that `pacer shaper run` was given, which need not be valid
    #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
    /// Its `run_dir`, if the file is gone or names another by now
    #[arg(long, value_name = "DIR", conflicts_with = "config")]
    run_dir: Option<PathBuf>,
}

impl Target {
    pub(crate) async fn report(&self) -> Result<Report> {
        Report::fetch(&self.run_dir()?).await
    }

    /// Sends a request for a change, and prints the supervisor's reply.
    pub(crate) async fn send(&self, request: &Request) -> Result<()> {
        match admin::ask(&self.run_dir()?, request).await? {
            Reply::Done(done) => print(&format!("{done}\n")),
            Reply::Status(_) => bail!("the supervisor answered another request"),
        }
    }

    fn run_dir(&self) -> Result<PathBuf> {
        self.run_dir.clone().map_or_else(|| Ok(Directories::load(&self.config)?.run_dir), Ok)
    }
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Calibrate(args) => crate::calibrate::run(&args),
        Command::Domain(args) => crate::domain::run(args).await,
        Command::Libvirt(args) => crate::libvirt::run(args).await,
        Command::Run { config, drain } => {
            let signal = crate::runtime::stop_signal()?;
            let stop = async {
                signal.await;
                drain.time_limit
            };
            supervise_with(&config, report_ready, stop).await
        }
        Command::Reload(target) => target.send(&Request::Reload).await,
        Command::Drain { target, timeout } => {
            target.send(&Request::Drain { timeout_ms: timeout.as_millis().try_into()? }).await
        }
        Command::Status { target, json: false } => print(&target.report().await?.to_string()),
        Command::Status { target, json: true } => {
            print(&(serde_json::to_string_pretty(&target.report().await?)? + "\n"))
        }
    }
}

fn report_ready(report: &Report) {
    crate::systemd::notify_ready();
    let (kind, pid) = (report.kind.as_deref().unwrap_or_default(), report.pid.unwrap_or_default());
    if let Err(error) = print(&format!("ready: {kind}, pid {pid}, tenants {}\n", report.tenants.len())) {
        warn!("cannot write to standard output: {error}");
    }
}
