//! Child processes, and waiting for conditions.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub use pacer_build::command::CommandExt;
use pacer_build::command::describe;

use crate::scratch::Scratch;

/// How long anything may take that should be prompt. It only bounds a hang, so it is generous.
pub const TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Polls until `probe` gives a value. `what` completes "waiting for".
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = probe().with_context(|| format!("while waiting for {what}"))? {
            return Ok(value);
        }
        ensure!(start.elapsed() < TIMEOUT, "gave up waiting for {what} after {TIMEOUT:?}");
        thread::sleep(POLL_INTERVAL);
    }
}

/// Polls until `condition` holds.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || Ok(condition()?.then_some(())))
}

/// A child that runs in the background and writes to a log. Dropping it stops it.
pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Starts `command`, with its output in a log of `scratch` that is named after `name`.
    pub fn spawn(scratch: &Scratch, name: &str, command: &mut Command) -> Result<Self> {
        let log = scratch.path(&format!("{name}.log"));
        let file = File::create(&log)?;
        let child = (command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn())
            .with_context(|| format!("cannot run `{}`", describe(command)))?;
        Ok(Self { name: name.into(), child, log })
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The file that takes its output.
    pub fn log_path(&self) -> &Path {
        &self.log
    }

    /// All that it has printed so far.
    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into_owned())
    }

    /// Like [`wait_for`], but gives up at once if the process ends.
    pub fn wait_for<T>(
        &mut self,
        what: &str,
        mut probe: impl FnMut(&Self) -> Result<Option<T>>,
    ) -> Result<T> {
        wait_for(what, || match (self.child.try_wait()?, probe(self)?) {
            (Some(status), None) => bail!("{} ended ({status})", self.name),
            (_, value) => Ok(value),
        })
    }

    /// Waits for a whole line of output that contains `marker`, and returns what follows the marker.
    pub fn wait_for_line(&mut self, marker: &str) -> Result<String> {
        self.wait_for(&format!("{} to print {marker:?}", self.name), |process| {
            let log = process.log()?;
            let mut lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            Ok(lines.find_map(|line| line.split_once(marker)).map(|(_, rest)| rest.trim().to_owned()))
        })
    }

    /// Waits for it to end of its own accord.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for(&format!("{} to end", self.name), || Ok(self.child.try_wait()?))
    }

    /// Asks it to end, and kills it if it does not.
    pub fn stop(&mut self) -> Result<()> {
        if self.child.try_wait()?.is_none() {
            signal(self.id(), Signal::SIGTERM)?;
        }
        let start = Instant::now();
        while self.child.try_wait()?.is_none() && start.elapsed() < STOP_TIMEOUT {
            thread::sleep(POLL_INTERVAL);
        }
        self.kill()
    }

    /// Kills it without warning.
    pub fn kill(&mut self) -> Result<()> {
        self.child.kill()?;
        self.child.wait()?;
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            eprintln!("cannot stop {} (process {}): {error}", self.name, self.id());
        }
    }
}

/// A command that runs this program again.
pub fn this_program() -> Command {
    // Unlike the program's path, this link survives a rebuild.
    Command::new("/proc/self/exe")
}

/// Sends a signal to a process.
pub fn signal(pid: u32, signal: Signal) -> Result<()> {
    Ok(kill(Pid::from_raw(pid.try_into()?), signal)?)
}

/// Whether the process exists and is no zombie.
pub fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| !status.contains("State:\tZ"))
}

/// How long the living threads of a process have run, by the scheduler's nanosecond count.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let mut nanos = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let path = thread?.path().join("schedstat");
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        nanos += text.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanos))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_process_ends() -> Result<()> {
        Scratch::with(|scratch| {
            let script = "echo ready at 7; exec sleep 600";
            let mut process = Process::spawn(scratch, "sleeper", Command::new("sh").args(["-c", script]))?;
            assert_eq!(process.wait_for_line("ready at")?, "7");
            let pid = process.id();
            assert!(is_running(pid));
            drop(process);
            assert!(!is_running(pid));
            Ok(())
        })
    }

    #[test]
    fn an_early_exit_is_reported() -> Result<()> {
        Scratch::with(|scratch| {
            let mut process = Process::spawn(scratch, "quitter", &mut Command::new("false"))?;
            let error = process.wait_for_line("ready").unwrap_err();
            assert!(format!("{error:#}").contains("quitter ended"), "{error:#}");
            Ok(())
        })
    }
}
