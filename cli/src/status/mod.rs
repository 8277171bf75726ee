//! `pacer status` and `pacer reload`: the commands that speak to running processes.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;
#[cfg(windows)]
mod private_pipe;
mod report;
mod socket;
mod verdict;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;

pub(crate) use self::report::{Report, Role, TunReport, TunnelReport};
use self::socket::ReloadReply;
#[cfg(target_os = "linux")]
pub(crate) use self::socket::ReloadRequest;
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

#[derive(clap::Args)]
pub(crate) struct ReloadArgs {
    /// The socket that one server was given with --status [default: all of this user's servers]
    #[arg(long, value_name = "SOCKET")]
    socket: Option<PathBuf>,
}

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    processes: &'a [Report],
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (mut processes, mut unanswered) = (Vec::new(), 0);
    if let Some(path) = &args.socket {
        processes.push(socket::query(path)?);
    } else {
        for path in socket::all()? {
            match socket::query(&path) {
                Ok(report) => processes.push(report),
                Err(error) => {
                    eprintln!("error: {error:#}");
                    unanswered += 1;
                }
            }
        }
    }

    let text = if args.json {
        serde_json::to_string_pretty(&Document { version: VERSION, processes: &processes })? + "\n"
    } else if processes.is_empty() && unanswered == 0 {
        "no `pacer serve` or `pacer connect` is running; for one started with --status, give --socket\n"
            .into()
    } else {
        processes.iter().map(Report::to_string).collect::<Vec<_>>().join("\n")
    };
    crate::output::print(&text)?;
    ensure!(unanswered == 0, "{unanswered} of {} processes did not answer", unanswered + processes.len());
    Ok(())
}

pub(crate) fn reload(args: ReloadArgs) -> Result<()> {
    let (mut servers, mut failed) = (0, 0);
    for path in args.socket.map_or_else(socket::all, |path| Ok(vec![path]))? {
        let outcome = match socket::reload(&path) {
            Ok(ReloadReply::Never) => continue,
            Ok(ReloadReply::Done(summary)) => Ok(summary),
            Ok(ReloadReply::Failed(why)) => Err(anyhow!(why)),
            Err(error) => Err(error),
        };
        servers += 1;
        match outcome {
            Ok(summary) => crate::output::print(&format!("{}: {summary}\n", path.display()))?,
            Err(error) => {
                eprintln!("error: {}: {error:#}", path.display());
                failed += 1;
            }
        }
    }
    ensure!(
        servers > 0,
        "found no `pacer serve`; for one started with --status, give that socket as --socket"
    );
    ensure!(failed == 0, "{failed} of {servers} servers did not reload");
    Ok(())
}
