//! The `pacer` command.

#![cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "a server's commands need Linux"))]

#[cfg_attr(target_os = "linux", path = "commands/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "commands/client.rs")]
mod commands;

mod carrier;
mod connect;
mod describe;
mod dialer;
mod doctor;
mod log;
mod output;
#[cfg_attr(target_os = "linux", path = "provider/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "provider/unsupported.rs")]
mod provider;
mod runtime;
mod status;
#[cfg_attr(not(target_os = "linux"), path = "tun/unsupported.rs")]
mod tun;

#[cfg(target_os = "linux")]
mod calibrate;
#[cfg(target_os = "linux")]
mod domain;
#[cfg(target_os = "linux")]
mod drain;
#[cfg(target_os = "linux")]
mod init;
#[cfg(target_os = "linux")]
mod issue;
#[cfg(target_os = "linux")]
mod keys;
#[cfg(target_os = "linux")]
mod libvirt;
#[cfg(target_os = "linux")]
mod manual;
#[cfg(target_os = "linux")]
mod metrics;
#[cfg(target_os = "linux")]
mod proxy_args;
#[cfg(target_os = "linux")]
mod record;
#[cfg(target_os = "linux")]
mod reload;
#[cfg(target_os = "linux")]
mod serve;
#[cfg(target_os = "linux")]
mod shaper;
#[cfg(target_os = "linux")]
mod systemd;
#[cfg(target_os = "linux")]
mod tenant;
#[cfg(target_os = "linux")]
mod uplink;
#[cfg(target_os = "linux")]
mod usage;
#[cfg(target_os = "linux")]
mod watch;

use std::alloc::System;
use std::process::ExitCode;

use clap::Parser;
use tracing::Level;
use zeroizing_alloc::ZeroAlloc;

use crate::commands::Command;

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

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level =
        if matches!(&cli.command, Command::Connect(args) if args.stdio) { Level::WARN } else { Level::INFO };
    let level = if cli.verbose { Level::DEBUG } else { level };
    let log = if cli.command.is_service() {
        Some(log::start_for_service(level))
    } else {
        log::start(level);
        None
    };
    let result = commands::run(cli.command);
    drop(log);
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
