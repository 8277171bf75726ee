//! The parent of a worker, which makes sure that no process of a test outlives it.
//!
//! It is a child subreaper (see `prctl(2)`), so it inherits every orphan below it, even a daemon in a session of its
//! own. It cannot be the worker itself, whose tests wait for their own children and expect orphans to be reaped.

use std::os::fd::AsFd;
use std::process::{self, ExitCode};
use std::{fs, io};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, wait, waitpid};
use nix::unistd::Pid;

use super::worker::command_for;

/// How often it looks for children that have ended, in milliseconds.
const REAP_INTERVAL: u8 = 20;

/// The whole life of a reaper process.
pub(super) fn main() -> Result<ExitCode> {
    prctl::set_child_subreaper(true)?;
    let worker = command_for("worker").spawn().context("cannot start a worker")?;
    // Ctrl-C reaches the whole process group, and this process must outlive the rest to clean up after them.
    SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]).thread_block()?;
    let status = watch(Pid::from_raw(worker.id().try_into()?));
    kill_descendants()?;
    if let WaitStatus::Signaled(_, signal, _) = status? {
        eprintln!("the test's process was killed by {signal}");
    }
    Ok(ExitCode::SUCCESS)
}

/// Reaps orphans until the worker ends or the runner hangs up, as it does at the time limit and when it dies.
/// Returns the worker's status.
fn watch(worker: Pid) -> Result<WaitStatus> {
    let socket = io::stdin();
    // With no event asked for, `poll` reports only a hang-up or an error.
    let hang_up = &mut [PollFd::new(socket.as_fd(), PollFlags::empty())];
    loop {
        let status = waitpid(None, Some(WaitPidFlag::WNOHANG))?;
        if status.pid() == Some(worker)
            || status == WaitStatus::StillAlive && poll(hang_up, REAP_INTERVAL)? > 0
        {
            return Ok(status);
        }
    }
}

/// Kills one generation at a time. A child's id cannot be reused before it is reaped, so no other process is hit.
fn kill_descendants() -> Result<()> {
    loop {
        for child in children()? {
            kill(child, Signal::SIGKILL)?;
        }
        match wait() {
            Err(Errno::ECHILD) => return Ok(()),
            other => other?,
        };
    }
}

fn children() -> Result<Vec<Pid>> {
    let parent_line = format!("PPid:\t{}", process::id());
    let child = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read(entry.path().join("status")).ok()?;
        String::from_utf8_lossy(&status).lines().any(|line| line == parent_line).then_some(Pid::from_raw(pid))
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(child).collect())
}
