//! `pacer shaper`: a provider's shaper, for many tenants.

use std::path::PathBuf;

use anyhow::Result;
use pacer_control::config::Config;
use pacer_control::{Report, supervise};
use tracing::warn;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start the hosted shaper or the shaping VM, and keep it running; SIGHUP reloads the tenants
    Run {
        /// The shaper and its tenants, in TOML
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Show a running shaper's counters, none of which depends on a secret
    Status {
        /// The file that `pacer shaper run` was given
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print libvirt's XML for the shaping VM, or for a guest's devices
    Libvirt(crate::libvirt::Args),
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Libvirt(args) => crate::libvirt::run(args).await,
        Command::Run { config } => supervise(&config, announce, crate::told_to_stop()?).await,
        Command::Status { config, json } => {
            let report = Report::fetch(&Config::load(&config)?.run_dir).await?;
            crate::print(&if json {
                serde_json::to_string_pretty(&report)? + "\n"
            } else {
                report.to_string()
            })
        }
    }
}

fn announce(report: &Report) {
    crate::systemd::notify_ready();
    let (kind, pid) = (report.kind.as_deref().unwrap_or_default(), report.pid.unwrap_or_default());
    if let Err(error) = crate::print(&format!("ready: {kind}, pid {pid}, tenants {}\n", report.tenants.len()))
    {
        warn!("cannot write to standard output: {error}");
    }
}
