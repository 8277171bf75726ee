//! The `pacer` command.

mod browse;
mod calibrate;
mod connect;
mod describe;
mod doctor;
mod hold;
mod http;
mod init;
mod keys;
mod libvirt;
mod manual;
mod net;
mod record;
mod relay;
mod reload;
mod serve;
mod shaper;
mod status;
mod stdio;
mod systemd;
mod tenant;
mod uplink;
mod usage;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use pacer_control::hosted;
use pacer_user::key;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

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
    /// Make a key for one client and its server to share
    Keygen {
        /// The file to create; an existing one is never replaced
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Accept tunnels, and relay their flows to a TCP server
    Serve(serve::Args),
    /// Keep a tunnel to a server, and relay local TCP connections through it
    Connect(connect::Args),
    /// Show the traffic, counters and leak ledger of running `serve` and `connect` processes
    Status(status::Args),
    /// Have running servers read their keys, classes, map and certificate again, without dropping flows
    Reload(status::ReloadArgs),
    /// Check the configuration, reachability, the path MTU and the back end's exposure, or a provider's host
    Doctor(doctor::Args),
    /// Group a site's files or videos into size classes with the least padding
    Cluster(pacer_cluster::command::Args),
    /// Fit classes to a log from `serve --record`
    Profile(pacer_schedule::command::Args),
    /// Train a traffic classifier on captures, and fail if it does better than chance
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
    let usual =
        if matches!(&cli.command, Command::Connect(args) if args.stdio) { Level::WARN } else { Level::INFO };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(false)
        .with_target(false)
        .with_max_level(if cli.verbose { Level::DEBUG } else { usual })
        .log_internal_errors(false)
        .init();
    match run(cli.command) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<ExitCode> {
    let done = match command {
        Command::Init(args) => init::run(&args),
        Command::Keygen { out } => {
            key::save(&out, &key::generate()?)?;
            print(&format!("wrote {}; give it to one client and to its server, privately\n", out.display()))
        }
        Command::Serve(args) => until_signalled(serve::run(args)),
        Command::Connect(args) if args.stdio => {
            return block_on(stdio::until_signalled(connect::run_stdio(args)));
        }
        Command::Connect(args) => until_signalled(connect::run(args)),
        Command::Status(args) => status::run(&args),
        Command::Reload(args) => status::reload(args),
        Command::Doctor(args) => return block_on(doctor::run(args)),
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

/// Runs a service until it fails or is told to stop. Dropping its tasks resets their connections.
fn until_signalled(service: impl Future<Output = Result<()>>) -> Result<()> {
    block_on(async {
        let stop = told_to_stop()?;
        tokio::select! {
            result = service => result,
            () = stop => Ok(()),
        }
    })
}

/// Ends at the first SIGINT or SIGTERM after this call.
fn told_to_stop() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// One thread is enough: a service only copies bytes, and the shaper has threads of its own.
fn block_on<T>(service: impl Future<Output = Result<T>>) -> Result<T> {
    // Each flow takes a descriptor. If this is refused, the lower limit merely stays.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(service);
    // A name lookup in progress is not worth waiting for.
    runtime.shutdown_background();
    result
}

/// Writes to standard output. A reader that has seen enough and left is no error.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
