//! The `pacer` command.

mod calibrate;
mod connect;
mod describe;
mod dialer;
mod doctor;
mod init;
mod issue;
mod keys;
mod libvirt;
mod log;
mod manual;
mod output;
mod proxy_args;
mod record;
mod reload;
mod runtime;
mod serve;
mod shaper;
mod status;
mod systemd;
mod tenant;
mod uplink;
mod usage;

use std::alloc::System;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use pacer_control::hosted;
use tracing::Level;
use zeroizing_alloc::ZeroAlloc;

use crate::runtime::{block_on, run_service, run_stdio};

/// Wipes what is freed, so that no library leaves a key behind.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);

/// A tunnel whose packets' sizes, times and counts do not depend on what it carries.
#[derive(Parser)]
#[command(name = "pacer", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log each connection too
    #[arg(short, long, global = true, display_order = 100)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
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

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level =
        if matches!(&cli.command, Command::Connect(args) if args.stdio) { Level::WARN } else { Level::INFO };
    let level = if cli.verbose { Level::DEBUG } else { level };
    let log = match cli.command {
        Command::Serve(_) | Command::Connect(_) | Command::Shaper(_) | Command::HostedShaper => {
            Some(log::start_for_service(level))
        }
        _ => {
            log::start(level);
            None
        }
    };
    let result = run(cli.command);
    drop(log);
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> Result<ExitCode> {
    let done = match command {
        Command::Init(args) => init::run(&args),
        Command::Keygen(args) => issue::keygen(&args),
        Command::Issue(args) => issue::issue(&args),
        Command::Serve(args) => run_service(serve::run(args)),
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
