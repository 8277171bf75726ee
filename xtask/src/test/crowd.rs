//! Checks side by side. Each runs in a process of its own, so that all that it prints stays together.

use std::io::{self, Read, Seek, Write};
use std::num::NonZeroUsize;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use crate::support::pacer::Pacer;

/// This program, to run one check of `suite`.
pub(super) fn member(suite: &str, pacer: &Pacer, name: &str) -> Command {
    // Unlike the program's path, this link survives a rebuild.
    let mut command = Command::new("/proc/self/exe");
    command.args(["test", suite, "--member", name, "--pacer"]).arg(pacer.path());
    command
}

/// Runs each name's command, `jobs` at a time, and prints its output when it ends. Returns whether each passed.
pub(super) fn run(
    names: &[String],
    jobs: NonZeroUsize,
    command: impl Fn(&str) -> Command + Sync,
) -> Vec<(&str, bool)> {
    let (next, (report, results)) = (AtomicUsize::new(0), mpsc::channel());
    thread::scope(|scope| {
        for _ in 0..jobs.get() {
            scope.spawn(|| {
                while let Some(name) = names.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let passed = run_one(name, &mut command(name))
                        .inspect_err(|error| println!("== {name}\n   FAILED to run: {error}"));
                    report.send((name.as_str(), passed.unwrap_or(false))).expect("the receiver is alive");
                }
            });
        }
    });
    results.try_iter().collect()
}

fn run_one(name: &str, command: &mut Command) -> io::Result<bool> {
    // A pipe would stay open for as long as any stray process had it.
    let (mut log, mut output) = (tempfile::tempfile()?, Vec::new());
    let status = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).status()?;
    log.rewind()?;
    log.read_to_end(&mut output)?;
    if !matches!(status.code(), Some(0 | 1)) {
        writeln!(output, "   FAILED: {name} ended with {status}")?;
    }
    print!("{}", String::from_utf8_lossy(&output));
    Ok(status.success())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first two meet at a named pipe, so neither can end unless both run at once.
    #[test]
    fn checks_overlap_and_every_kind_of_failure_counts() -> io::Result<()> {
        let dir = tempfile::tempdir()?;
        assert!(Command::new("mkfifo").arg(dir.path().join("pipe")).status()?.success());
        let scripts = ["cat pipe", "echo > pipe", "exit 1", "kill -9 $$"].map(String::from);
        let mut results = run(&scripts, NonZeroUsize::new(2).unwrap(), |script| {
            let mut command = Command::new("timeout");
            command.args(["60", "sh", "-c", script]).current_dir(&dir);
            command
        });
        results.sort_unstable();
        assert_eq!(
            results,
            scripts.iter().map(String::as_str).zip([true, true, false, false]).collect::<Vec<_>>()
        );
        assert_eq!(run(&scripts[..1], NonZeroUsize::MIN, |_| Command::new("/absent")), [("cat pipe", false)]);
        Ok(())
    }
}
