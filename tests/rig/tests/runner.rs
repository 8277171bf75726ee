//! The runner, on suites with planted faults. Given `planted` as its first argument, this program is that runner.

use std::path::Path;
use std::process::{self, Command, ExitCode};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, bail, ensure};
use clap::Parser;
use libtest_mimic::{Arguments, Trial};
use nix::sys::signal::Signal;
use pacer_rig::process::{CommandExt, is_running, signal, this_program, wait_until};
use pacer_rig::runner::{self, Group, Suite, Test};
use tempfile::TempDir;

#[derive(Parser)]
enum Cli {
    Planted {
        suite: String,
        #[command(flatten)]
        options: runner::Options,
    },
}

const fn suite(name: &'static str, groups: fn() -> Vec<Group>) -> Suite {
    Suite { name, about: "", require: || Ok(()), groups }
}

const SUITES: &[Suite] = &[
    suite("faults", || {
        vec![Group::serial([
            Test::new("error", || bail!("planted error")),
            Test::new("panic", || panic!("planted panic")),
            Test::new("crash", || start_daemon().and_then(|()| signal(process::id(), Signal::SIGKILL))),
            Test::new("exit", || process::exit(0)),
            Test::new("hang", hang).time_limit(Duration::from_millis(100)),
            Test::new("pass", start_daemon),
            Test::new("pass again", || Ok(())),
        ])]
    }),
    suite("parallel", || {
        vec![Group::parallel([Test::new("a", || meet("a", "b")), Test::new("b", || meet("b", "a"))])]
    }),
    suite("fixture", || {
        vec![Group::with_fixture(["first", "second", "hang", "last"], |_, session| {
            start_daemon()?;
            session.serve(|index| if index == 2 { hang() } else { Ok(()) }).map(drop)
        })]
    }),
    suite("broken", || {
        let group =
            Group::with_fixture(["a", "b"], |_, _| start_daemon().and_then(|()| bail!("planted error")));
        vec![group, Group::serial([Test::new("pass", || Ok(()))])]
    }),
    Suite {
        require: || bail!("install the planted tool"),
        ..suite("unmet", || vec![Group::serial([Test::new("pass", || Ok(()))])])
    },
];

fn hang() -> Result<()> {
    loop {
        thread::park();
    }
}

/// Leaves an orphan in a session of its own, and adds its process id to the file `daemons`.
fn start_daemon() -> Result<()> {
    Command::new("sh").args(["-c", "setsid sleep 600 >/dev/null 2>&1 & echo $! >>daemons"]).run()
}

/// Ends only if the other test runs at the same time, and prints a line before and after they meet.
fn meet(own: &str, other: &str) -> Result<()> {
    println!("{own} before");
    fs::write(own, "")?;
    wait_until("the other test", || Ok(Path::new(other).exists()))?;
    eprintln!("{own} after");
    Ok(())
}

/// A finished run of the runner.
struct Run {
    succeeded: bool,
    stdout: String,
    stderr: String,
    /// How many daemons its tests started.
    daemons: usize,
}

impl Run {
    /// Fails if any daemon outlives the run.
    fn of(arguments: &[&str]) -> Result<Self> {
        let dir = TempDir::new()?;
        let mut command = this_program();
        // No planted test runs `pacer`, so any file will do.
        command.arg("planted").args(arguments).args(["--pacer", "/bin/sh"]);
        let output = command.current_dir(&dir).output()?;
        let daemons = fs::read_to_string(dir.path().join("daemons")).unwrap_or_default();
        for pid in daemons.lines() {
            ensure!(!is_running(pid.parse()?), "process {pid} outlived its test");
        }
        Ok(Self {
            succeeded: output.status.success(),
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
            daemons: daemons.lines().count(),
        })
    }

    #[track_caller]
    fn assert_ends_with(&self, ending: &str) {
        assert!(self.stdout.ends_with(ending), "{}{}", self.stdout, self.stderr);
        assert_eq!(self.succeeded, ending.ends_with(" 0 failed\n"));
    }
}

fn every_kind_of_failure_counts_and_stops_nothing() -> Result<()> {
    let run = Run::of(&["faults"])?;
    run.assert_ends_with(
        "failed: error\nfailed: panic\nfailed: crash\nfailed: exit\nfailed: hang\n2 passed, 5 failed\n",
    );
    for reason in ["planted error", "it panicked", "ended without a result", "time limit of 100ms"] {
        assert!(run.stdout.contains(reason), "no {reason:?} in {}", run.stdout);
    }
    assert!(run.stderr.contains("planted panic") && run.stderr.contains("SIGKILL"), "{}", run.stderr);
    assert_eq!(run.daemons, 2);
    Ok(())
}

fn parallel_tests_overlap_and_their_output_does_not() -> Result<()> {
    let run = Run::of(&["parallel"])?;
    run.assert_ends_with("\n2 passed, 0 failed\n");
    for output in ["a before\na after\n", "b before\nb after\n"] {
        assert!(run.stdout.contains(output), "{}", run.stdout);
    }
    Ok(())
}

fn a_fixture_is_shared_and_made_anew_after_a_hang() -> Result<()> {
    let run = Run::of(&["fixture", "--time-limit", "3"])?;
    run.assert_ends_with("\nfailed: hang\n3 passed, 1 failed\n");
    assert_eq!(run.daemons, 2);
    Ok(())
}

fn a_broken_fixture_is_tried_once_and_fails_all_its_tests() -> Result<()> {
    let run = Run::of(&["broken"])?;
    run.assert_ends_with("\nfailed: a\nfailed: b\n1 passed, 2 failed\n");
    assert_eq!((run.daemons, run.stdout.matches("the set-up failed: planted error").count()), (1, 2));
    Ok(())
}

fn filters_choose_what_is_listed_and_run() -> Result<()> {
    assert_eq!(Run::of(&["faults", "--list", "--only", "pass"])?.stdout, "pass: test\npass again: test\n");
    assert_eq!(Run::of(&["faults", "--list", "--only", "pass", "--exact"])?.stdout, "pass: test\n");
    Run::of(&["faults", "--only", "pass", "--skip", "again"])?.assert_ends_with("\n1 passed, 0 failed\n");
    let run = Run::of(&["faults", "--only", "absent"])?;
    assert!(!run.succeeded && run.stderr.contains("no test's name matches"), "{}", run.stderr);
    Ok(())
}

fn a_missing_tool_is_an_error_and_no_skip() -> Result<()> {
    let run = Run::of(&["unmet"])?;
    assert!(!run.succeeded && run.stdout.is_empty() && run.stderr.contains("install the planted tool"));
    assert_eq!(Run::of(&["unmet", "--list"])?.stdout, "pass: test\n");
    Ok(())
}

fn main() -> Result<ExitCode> {
    if env::args().nth(1).is_some_and(|first| first == "planted") {
        let Cli::Planted { suite, options } = Cli::parse();
        let chosen: Vec<_> = SUITES.iter().filter(|other| other.name == suite).collect();
        return runner::run(&options, &chosen, |_| Ok(()));
    }
    macro_rules! trials {
        ($($test:ident,)*) => { vec![$(Trial::test(stringify!($test), || Ok($test()?))),*] };
    }
    let trials = trials![
        every_kind_of_failure_counts_and_stops_nothing,
        parallel_tests_overlap_and_their_output_does_not,
        a_fixture_is_shared_and_made_anew_after_a_hang,
        a_broken_fixture_is_tried_once_and_fails_all_its_tests,
        filters_choose_what_is_listed_and_run,
        a_missing_tool_is_an_error_and_no_skip,
    ];
    Ok(libtest_mimic::run(&Arguments::from_args(), trials).exit_code())
}
