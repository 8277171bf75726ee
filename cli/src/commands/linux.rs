//! The commands on Linux: all of them.

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};
use pacer_control::hosted;

use crate::runtime::{block_on, run_service, run_stdio};
use crate::{Cli, connect, doctor, init, issue, manual, serve, shaper, status, tenant, usage};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write the files for a kind of service, and print the commands that use them
    Init(init::Args),
    /// Make a server's own key, or a key for one client and its server to share
    Keygen(issue::KeygenArgs),
    /// Make a client's credential from a server's key
    Issue(issue::IssueArgs),
    /// Accept tunnels, and relay their flows to a TCP server
    Serve(serve::Args),
    /// Keep a tunnel to a server, and relay local TCP connections through it
    Connect(connect::Args),
    /// Show the traffic, counters and leak ledger of running `serve` and `connect` processes
    Status(status::Args),
    /// Have running servers read their keys, revocations, classes, map and certificate again and look up their back ends, without dropping flows
    Reload(status::ReloadArgs),
    /// Check the configuration, reachability, the path MTU and the back end's exposure, or a provider's host
    Doctor(doctor::Args),
    /// Fit classes to a running site, try every URL through them, and audit them
    Tune(pacer_tune::command::Args),
    /// Group a site's files or videos into size classes with the least padding
    Cluster(pacer_cluster::command::Args),
    /// Fit classes to a log from `serve --record`
    Profile(pacer_schedule::command::Args),
    /// Test captures of fetches or whole sessions, and fail if they show what was fetched
    Audit(pacer_audit::command::Args),
    /// Run a provider's shaper for many tenants, as a process or as the shaping VM
    #[command(subcommand)]
    Shaper(shaper::Command),
    /// Add, list and remove the tenants of a provider's running shaper
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// Write the man pages and the shell completions
    Manual(manual::Args),
    /// Total each tenant's usage for a period, for billing
    Usage(usage::Args),
    /// The child process of `serve` and `shaper run`
    #[command(name = hosted::SUBCOMMAND, hide = true)]
    HostedShaper,
}

impl Command {
    /// Whether it carries traffic, and so must never wait for its log.
    pub(crate) fn is_service(&self) -> bool {
        matches!(self, Self::Serve(_) | Self::Connect(_) | Self::Shaper(_) | Self::HostedShaper)
    }
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let done = match command {
        Command::Init(args) => init::run(&args),
        Command::Keygen(args) => issue::keygen(&args),
        Command::Issue(args) => issue::issue(&args),
        Command::Serve(args) => block_on(serve::run(args)),
        Command::Connect(args) if args.stdio => return run_stdio(connect::run_stdio(args)),
        Command::Connect(args) => run_service(connect::run(args)),
        Command::Status(args) => status::run(&args),
        Command::Reload(args) => status::reload(args),
        Command::Doctor(args) => return block_on(doctor::run(args)),
        Command::Tune(args) => return pacer_tune::command::run(&args, &std::env::current_exe()?),
        Command::Cluster(args) => return pacer_cluster::command::run(args),
        Command::Profile(args) => return pacer_schedule::command::run(args),
        Command::Audit(args) => return pacer_audit::command::run(args),
        Command::Shaper(command) => block_on(shaper::run(command)),
        Command::Tenant(command) => block_on(tenant::run(command)),
        Command::Manual(args) => manual::run(&args, Cli::command()),
        Command::Usage(args) => usage::run(&args),
        Command::HostedShaper => hosted::child(),
    };
    done.map(|()| ExitCode::SUCCESS)
}
