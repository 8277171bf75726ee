//! The commands on Windows and macOS: a client's.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use crate::runtime::{block_on, run_service, run_stdio};
use crate::{connect, doctor, status};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Keep a tunnel to a server, and relay local TCP connections through it
    Connect(connect::Args),
    /// Show the traffic, counters and leak ledger of running `connect` processes
    Status(status::Args),
    /// Check the configuration, reachability and the server's exposure
    #[command(subcommand)]
    Doctor(doctor::Command),
}

impl Command {
    /// Whether it carries traffic, and so must never wait for its log.
    pub(crate) fn is_service(&self) -> bool {
        matches!(self, Self::Connect(_))
    }
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let done = match command {
        Command::Connect(args) if args.stdio => return run_stdio(connect::run_stdio(args)),
        Command::Connect(args) => run_service(connect::run(args)),
        Command::Status(args) => status::run(&args),
        Command::Doctor(command) => {
            return block_on(doctor::examine(async |report| command.check(report).await));
        }
    };
    done.map(|()| ExitCode::SUCCESS)
}
