//! QEMU as a child that cannot outlive its supervisor, and whose output joins the log.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{error, info, warn};

use crate::Failure;
use crate::run_dir::Entry;

/// Longer lines are logged in pieces.
const MAX_LINE: u64 = 4096;
/// How long a QEMU that has failed gets to say why.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Qemu {
    pub(super) child: Child,
    /// Files that were made for it, and go with it.
    pub(super) files: Vec<Entry>,
    /// Ends with the VM's reason for refusing to run, if it gave one.
    console: JoinHandle<Option<String>>,
    /// Ends with QEMU's own last error message.
    complaints: JoinHandle<Option<String>>,
}

impl Qemu {
    /// Starts QEMU with two sockets, whose numbers `arguments` is told, and returns their other ends.
    /// They have no names, so nobody else can reach them.
    pub(super) fn spawn(
        program: &Path,
        arguments: impl FnOnce(RawFd, RawFd) -> Vec<OsString>,
    ) -> Result<(Self, UnixStream, UnixStream)> {
        let ((first, their_first), (second, their_second)) = (UnixStream::pair()?, UnixStream::pair()?);
        let theirs = [their_first.into_std()?, their_second.into_std()?];
        let mut command = Command::new(program);
        command
            .args(arguments(theirs[0].as_raw_fd(), theirs[1].as_raw_fd()))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C should reach only the supervisor, so that the VM lives to close its tunnels.
            .process_group(0)
            .kill_on_drop(true);
        tracing::debug!("running {:?}", command.as_std());
        let supervisor = getpid();
        let prepare = move || {
            theirs.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?;
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // The supervisor may have died before that took effect.
            if getppid() == Some(supervisor) { Ok(()) } else { Err(Errno::SRCH.into()) }
        };
        // SAFETY: between fork and exec the closure only makes system calls. It takes no lock and
        // allocates nothing.
        unsafe { command.pre_exec(prepare) };
        let mut child = command.spawn().with_context(|| {
            format!("cannot run {}; install QEMU, or set `qemu` in [vm]", program.display())
        })?;

        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("QEMU has no pipes")?;
        let console = tokio::spawn(follow(stdout, log_console));
        let complaints = tokio::spawn(follow(stderr, |line| {
            warn!("{line}");
            (!line.contains("warning: ")).then(|| line.to_owned())
        }));
        Ok((Self { child, files: Vec::new(), console, complaints }, first, second))
    }

    /// Takes the VM's log from a socket, where the child is not QEMU itself.
    pub(super) fn follow_console(&mut self, console: UnixStream) {
        self.console = tokio::spawn(follow(console, log_console));
    }

    pub(super) async fn kill(&mut self) -> io::Result<ExitStatus> {
        if self.child.try_wait()?.is_none() {
            self.child.start_kill()?;
        }
        self.child.wait().await
    }

    /// Ends a QEMU whose VM did not start, and finds the most specific reason.
    pub(super) async fn explain(mut self, failure: Failure) -> Failure {
        let exit = timeout(EXIT_TIMEOUT, self.child.wait()).await;
        if let Err(error) = self.kill().await {
            warn!("cannot stop QEMU: {error}");
        }
        let last = async |log| timeout(EXIT_TIMEOUT, log).await.ok().and_then(Result::ok).flatten();
        match (failure, last(self.console).await, exit, last(self.complaints).await) {
            (Failure::Refused(reason), ..) | (_, Some(reason), ..) => {
                Failure::Refused(format!("the VM refuses to start: {reason}"))
            }
            (.., Ok(Ok(_)), Some(complaint)) => anyhow!("QEMU failed: {complaint}").into(),
            (.., Ok(Ok(exit)), None) => anyhow!("QEMU ended before the VM was ready ({exit})").into(),
            (lost, ..) => lost,
        }
    }
}

/// Logs a line from the VM, and keeps it if it is a reason for refusing to run.
fn log_console(line: &str) -> Option<String> {
    let refusal = line.strip_prefix("error: ");
    match (refusal, line.strip_prefix("warning: ")) {
        (Some(reason), _) => error!("vm: {reason}"),
        (_, Some(warning)) => warn!("vm: {warning}"),
        _ => info!("vm: {line}"),
    }
    refusal.map(str::to_owned)
}

/// Gives `log` each line, without control characters, and returns the last thing that it kept.
async fn follow(pipe: impl AsyncRead + Unpin, log: impl Fn(&str) -> Option<String>) -> Option<String> {
    let (mut pipe, mut bytes, mut kept) = (BufReader::new(pipe), Vec::new(), None);
    while (&mut pipe).take(MAX_LINE).read_until(b'\n', &mut bytes).await.is_ok_and(|count| count > 0) {
        let line = String::from_utf8_lossy(&bytes).replace(char::is_control, " ");
        if !line.trim().is_empty() {
            kept = log(line.trim()).or(kept);
        }
        bytes.clear();
    }
    kept
}
