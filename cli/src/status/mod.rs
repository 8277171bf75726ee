//! `pacer status`: asks running processes for their reports and prints them.

mod report;
mod socket;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;

pub(crate) use self::report::{Report, Role};
pub(crate) use self::socket::StatusSocket;

/// Rises when a field of the JSON changes its meaning or goes away.
const VERSION: u32 = 1;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The socket that one process was given with --status [default: all of this user's processes]
    #[arg(long, value_name = "SOCKET")]
    socket: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    processes: &'a [Report],
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut processes = Vec::new();
    let mut silent = 0;
    match &args.socket {
        Some(path) => processes.push(socket::query(path)?),
        None => {
            for path in socket::all()? {
                match socket::query(&path) {
                    Ok(report) => processes.push(report),
                    Err(error) => {
                        eprintln!("error: {error:#}");
                        silent += 1;
                    }
                }
            }
        }
    }

    let text = if args.json {
        serde_json::to_string_pretty(&Document { version: VERSION, processes: &processes })? + "\n"
    } else if processes.is_empty() && silent == 0 {
        "no `pacer serve` or `pacer connect` is running; for one started with --status, give --socket\n"
            .into()
    } else {
        processes.iter().map(Report::to_string).collect::<Vec<_>>().join("\n")
    };
    crate::print(&text)?;
    ensure!(silent == 0, "{silent} of {} processes did not answer", silent + processes.len());
    Ok(())
}
