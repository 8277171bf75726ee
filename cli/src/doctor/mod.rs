//! `pacer doctor`: checks what `serve` or `connect` would do with the same flags, or a provider's host, and
//! says how to fix it.

mod backend;
mod checks;
mod connect;
mod device;
mod handshake;
mod mtu;
mod provider;
mod report;
mod serve;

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
enum Command {
    /// Check a server, given the flags of `pacer serve`, whether or not it is running
    Serve(crate::serve::Args),
    /// Check a client, given the flags of `pacer connect`
    Connect(connect::Args),
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    // The log would only repeat the findings.
    let _quiet = (!enabled!(Level::DEBUG)).then(|| set_default(NoSubscriber::new()));
    let mut report = Report::default();
    match args.command {
        Some(Command::Serve(args)) => serve::check(&args, &mut report).await?,
        None => provider::check(args.config.as_deref(), &mut report),
        Some(Command::Connect(args)) => connect::check(&args, &mut report).await?,
    }
    crate::output::print(&report.to_string())?;
    Ok(report.exit_code())
}
