//! A worker process, from both sides: the runner's [`Worker`], and the worker's own [`Session`].
//!
//! They exchange lines of JSON over a socket, which is the worker's standard input when it starts. The runner sends
//! an [`Assignment`], and the worker replies once it is set up. Then the runner sends the index of each test, and the
//! worker replies with its result.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, panic};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::suite::{BUILD_TIME_LIMIT, Suite};
use crate::pacer::Pacer;
use crate::process::{TIMEOUT, this_program};

/// The group whose tests a worker runs.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub(super) suite: String,
    pub(super) group: usize,
    pub(super) pacer: Option<PathBuf>,
}

/// The result of a test or of a set-up, with the message of a failure.
type Reply = Result<(), String>;

/// Where a worker's output goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Output {
    /// Straight to the runner's.
    Live,
    /// To a file that is printed in one piece, since other tests run meanwhile.
    Captured,
}

/// The runner's handle on a worker, which starts when a test needs it and ends when this is dropped.
pub(super) struct Worker {
    /// An error if no test can run: `pacer` did not build, or the set-up has failed.
    assignment: Result<Assignment, String>,
    output: Output,
    running: Option<Running>,
}

impl Worker {
    pub(super) fn new(assignment: Result<Assignment, String>, output: Output) -> Self {
        Self { assignment, output, running: None }
    }

    /// Runs the test at `index` in the group, and prints its output and its duration.
    pub(super) fn run(&mut self, name: &str, index: usize, limit: Duration) -> Reply {
        let start = Instant::now();
        // A pipe would stay open for as long as any stray process had it.
        let log = (self.output == Output::Captured).then(tempfile::tempfile).transpose();
        let log = log.map_err(|error| format!("cannot make a file for the test's output: {error}"))?;
        let reply = self.request(index, limit, log.as_ref());
        let elapsed = start.elapsed();
        match log {
            None => print!("({elapsed:.1?}) "),
            Some(mut log) => {
                self.running = None;
                let mut bytes = Vec::new();
                (log.rewind().and_then(|()| log.read_to_end(&mut bytes)))
                    .map_err(|error| format!("cannot read the test's output: {error}"))?;
                print!("-- {name} ({elapsed:.1?})\n{}", String::from_utf8_lossy(&bytes));
            }
        }
        reply
    }

    fn request(&mut self, index: usize, limit: Duration, log: Option<&File>) -> Reply {
        let mut running = match self.running.take() {
            Some(running) => running,
            None => Running::start(self.assignment.as_ref()?, log)
                .map_err(|error| format!("the set-up failed: {error:#}"))
                .inspect_err(|message| self.assignment = Err(message.clone()))?,
        };
        let reply = running.ask(&index, limit).map_err(|error| format!("{error:#}"))?;
        self.running = Some(running);
        reply
    }
}

/// A worker that has started, under its reaper.
struct Running {
    reaper: Child,
    socket: UnixStream,
}

impl Running {
    /// Returns once the worker is set up.
    fn start(assignment: &Assignment, log: Option<&File>) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = command_for("reaper");
        if let Some(log) = log {
            command.stdout(log.try_clone()?).stderr(log.try_clone()?);
        }
        let reaper = command.stdin(OwnedFd::from(theirs)).spawn().context("cannot start a worker")?;
        // It holds the other end, which would hide the worker's exit.
        drop(command);
        let mut running = Self { reaper, socket };
        running.ask(assignment, BUILD_TIME_LIMIT)?.map_err(|message| anyhow!(message))?;
        Ok(running)
    }

    /// An error means that the worker is gone or going.
    fn ask(&mut self, request: &impl Serialize, limit: Duration) -> Result<Reply> {
        self.socket.set_read_timeout(Some(limit))?;
        match send(&self.socket, request).and_then(|()| receive(&self.socket)) {
            Ok(Some(reply)) => Ok(reply),
            Ok(None) => bail!("the test's process ended without a result"),
            Err(error) => {
                // The reaper takes a hang-up as the order to kill.
                self.socket.shutdown(Shutdown::Both)?;
                if error.kind() == ErrorKind::WouldBlock {
                    bail!("it passed its time limit of {limit:?}, and its processes were killed");
                }
                Err(error).context("cannot talk to the test's process")
            }
        }
    }
}

impl Drop for Running {
    /// Gives the worker time to tear its fixture down, and returns once all its processes are gone.
    fn drop(&mut self) {
        let _ = self.socket.set_read_timeout(Some(TIMEOUT));
        let _ = self.socket.shutdown(Shutdown::Write);
        let _ = io::copy(&mut self.socket, &mut io::sink());
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.reaper.wait();
    }
}

/// This program with its present arguments, in another role.
pub(super) fn command_for(role: &str) -> Command {
    let mut command = this_program();
    command.args(env::args_os().skip(1)).args(["--role", role]);
    command
}

/// A worker's connection to the runner.
pub struct Session {
    socket: UnixStream,
    pacer: Option<Pacer>,
    is_set_up: Cell<bool>,
}

impl Session {
    pub(super) fn pacer(&self) -> Result<&Pacer> {
        self.pacer.as_ref().context("the runner named no pacer")
    }

    /// Calls `test` with the index of each test that the runner asks for, and reports its result. Returns how many
    /// failed. An error that the worker returns afterwards is only printed, as a fixture's logs should be.
    pub fn serve(&self, mut test: impl FnMut(usize) -> Result<()>) -> Result<usize> {
        self.is_set_up.set(true);
        send(&self.socket, &Reply::Ok(()))?;
        let mut failures = 0;
        while let Some(index) = receive(&self.socket)? {
            let result = panic::catch_unwind(panic::AssertUnwindSafe(|| test(index)));
            let result = result.unwrap_or_else(|_| bail!("it panicked: the message is in its output"));
            failures += usize::from(result.is_err());
            send(&self.socket, &result.map_err(|error| format!("{error:#}")))?;
        }
        Ok(failures)
    }
}

/// The whole life of a worker process.
pub(super) fn main(suites: &[&Suite]) -> Result<ExitCode> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // The programs that a test starts must not inherit the socket.
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    let Assignment { suite, group, pacer } = receive(&socket)?.context("the runner has gone")?;
    let suite =
        suites.iter().find(|other| other.name == suite).context("the runner named an unknown suite")?;
    let session = Session { socket, pacer: pacer.map(Pacer::at), is_set_up: Cell::new(false) };
    match ((suite.groups)()[group].worker_main)(&session) {
        Err(error) if !session.is_set_up.get() => send(&session.socket, &Reply::Err(format!("{error:#}")))?,
        other => other?,
    }
    Ok(ExitCode::SUCCESS)
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// `None` if the other side has finished. The two sides take turns, so no second line is ever buffered and lost.
fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<Option<T>> {
    BufReader::new(socket).lines().next().map(|line| Ok(serde_json::from_str(&line?)?)).transpose()
}
