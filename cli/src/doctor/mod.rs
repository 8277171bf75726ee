//! `pacer doctor`: checks what `serve` or `connect` would do with the same flags, or a provider's host, and
//! says how to fix it.

#[cfg(target_os = "linux")]
mod backend;
mod carrier;
mod checks;
mod connect;
#[cfg(target_os = "linux")]
mod device;
mod handshake;
#[cfg(target_os = "linux")]
mod interfaces;
#[cfg(target_os = "linux")]
mod launch;
mod mtu;
mod ports;
#[cfg(target_os = "linux")]
mod provider;
mod report;
#[cfg(target_os = "linux")]
mod serve;
#[cfg(target_os = "linux")]
mod tun;
#[cfg(target_os = "linux")]
mod xdp;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tracing::subscriber::{NoSubscriber, set_default};
use tracing::{Level, enabled};

use self::report::Report;

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    arg_required_else_help = true
)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Check this host for `pacer shaper run`: the IOMMU, the VF, the shaper's cores and the kernel's limits
    #[arg(long, required = true)]
    provider: bool,
    /// The shaper and its tenants, in TOML [default: /etc/pacer/shaper.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Check a server, given the flags of `pacer serve`, whether or not it is running
    #[cfg(target_os = "linux")]
    Serve(crate::serve::Args),
    /// Check a client, given the flags of `pacer connect`
    Connect(connect::Args),
}

impl Command {
    pub(crate) async fn check(&self, report: &mut Report) -> Result<()> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Serve(args) => serve::check(args, report).await,
            Self::Connect(args) => connect::check(args, report).await,
        }
    }
}

#[cfg(target_os = "linux")]
pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    examine(async |report| match &args.command {
        Some(command) => command.check(report).await,
        None => {
            provider::check(args.config.as_deref(), report);
            Ok(())
        }
    })
    .await
}

/// Makes the checks, and prints what they found.
pub(crate) async fn examine(check: impl AsyncFnOnce(&mut Report) -> Result<()>) -> Result<ExitCode> {
    // The log would only repeat the findings.
    let _quiet = (!enabled!(Level::DEBUG)).then(|| set_default(NoSubscriber::new()));
    let mut report = Report::default();
    check(&mut report).await?;
    crate::output::print(&report.to_string())?;
    Ok(report.exit_code())
}
