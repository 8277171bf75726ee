//! The runner of the end-to-end suites, on libtest-mimic.
//!
//! A crate defines a [`Suite`], and `cargo xtask test` lists it:
//!
//! ```text
//! pub const SUITE: Suite = Suite {
//!     name: "example",
//!     about: "One line for --help",
//!     require: || tools::require(&[CURL]),
//!     groups: || vec![Group::parallel([Test::with_pacer("example: a page arrives", page_arrives)])],
//! };
//! ```
//!
//! Each test runs in a worker process. When the test ends, crashes or passes its time limit, every process that it
//! started is killed, and its network namespaces go with them.

mod reaper;
mod suite;
mod worker;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Trial};

use self::suite::Mode;

pub use self::suite::{BUILD_TIME_LIMIT, Group, Suite, TIME_LIMIT, Test};
pub use self::worker::Session;
use self::worker::{Assignment, Output, Worker};
use crate::pacer::BinaryOption;

/// The command line of the runner.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Run only the tests whose names contain this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Leave out the tests whose names contain this. May be repeated
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// Match --only and --skip against whole names
    #[arg(long)]
    exact: bool,
    /// Print the names of the tests, and run none
    #[arg(long)]
    list: bool,
    /// How many tests may run side by side, of those that mostly wait
    #[arg(long, value_name = "N", default_value = "8")]
    jobs: NonZeroUsize,
    /// Fail any test that takes longer [default: 300, or 3600 for a test that may compile]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    time_limit: Option<u64>,
    #[command(flatten)]
    pacer: BinaryOption,
    /// Set by the runner when it starts this program again. The last one counts
    #[arg(long, hide = true, value_enum)]
    role: Vec<Role>,
}

impl Options {
    /// Whether every test of the chosen suites will run.
    pub fn runs_everything(&self) -> bool {
        self.only.is_none() && self.skip.is_empty() && !self.list
    }
}

/// The runner starts a reaper for each worker, and the reaper starts the worker.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Role {
    Reaper,
    Worker,
}

/// Runs the tests of `suites` that `options` select, and ends with the line `N passed, N failed`. `before_suite` is
/// called before each suite's first test, once `pacer` is built.
///
/// Workers are this same program, with the same arguments and one more. So the caller must come here again in them,
/// and do nothing on the way.
pub fn run(
    options: &Options,
    suites: &[&Suite],
    mut before_suite: impl FnMut(&Suite) -> Result<()>,
) -> Result<ExitCode> {
    match options.role.last() {
        Some(Role::Reaper) => return reaper::main(),
        Some(Role::Worker) => return worker::main(suites),
        None => {}
    }
    let selected = select(options, suites)?;
    let all_tests = || selected.iter().flat_map(|(_, groups)| groups).flat_map(|group| &group.tests);
    if options.list {
        let trials = all_tests().map(|test| name_only(&test.name)).collect();
        return Ok(libtest_mimic::run(&Arguments { list: true, ..Arguments::default() }, trials).exit_code());
    }
    selected.iter().try_for_each(|(suite, _)| (suite.require)())?;
    // If this build fails, so does each test that needs it, and the others still run.
    let pacer = all_tests().any(|test| test.needs_pacer).then(|| options.pacer.resolve_for_tests());
    let pacer = pacer.transpose().map(|pacer| pacer.map(|pacer| pacer.path().to_owned()));

    let (mut passed, failed, mut background) = (0, Arc::new(Mutex::new(Vec::new())), Vec::new());
    for (suite, groups) in &selected {
        before_suite(suite)?;
        println!("== {}", suite.name);
        for group in groups {
            let threads = match group.mode {
                Mode::Parallel => options.jobs.get().min(group.tests.len()),
                // With one thread, a test's line would begin long before it could be finished.
                Mode::Background => group.tests.len().max(2),
                Mode::Serial | Mode::SharedFixture => 1,
            };
            let is_background = matches!(group.mode, Mode::Background);
            let output = if threads == 1 { Output::Live } else { Output::Captured };
            // The tests of a fixture share one worker, which ends when the last of their trials is dropped.
            let mut shared = None;
            let trials = group.tests.iter().map(|test| {
                let pacer = match &pacer {
                    Err(error) if test.needs_pacer => Err(format!("{error:#}")),
                    other => Ok(other.as_ref().ok().cloned().flatten()),
                };
                let assignment =
                    pacer.map(|pacer| Assignment { suite: suite.name.into(), group: group.index, pacer });
                let new_worker = || Arc::new(Mutex::new(Worker::new(assignment, output)));
                let worker = match group.mode {
                    Mode::SharedFixture => Arc::clone(shared.get_or_insert_with(new_worker)),
                    Mode::Parallel | Mode::Background | Mode::Serial => new_worker(),
                };
                let limit = options.time_limit.map_or(test.time_limit, Duration::from_secs);
                let (name, index, failed) = (test.name.clone(), test.index, Arc::clone(&failed));
                Trial::test(&test.name, move || {
                    let result = worker.lock()?.run(&name, index, limit);
                    if result.is_err() {
                        failed.lock()?.push(name);
                    }
                    Ok(result?)
                })
            });
            let trials = trials.collect();
            drop(shared);
            let arguments = Arguments { test_threads: Some(threads), ..Arguments::default() };
            let run = move || libtest_mimic::run(&arguments, trials).num_passed;
            if is_background {
                background.push(thread::spawn(run));
            } else {
                passed += run();
            }
        }
    }
    passed += background.into_iter().map(|group| group.join().unwrap_or(0)).sum::<u64>();

    for name in failed.lock().expect("no trial panics with this lock").iter() {
        println!("failed: {name}");
    }
    let failures = all_tests().count() as u64 - passed;
    println!("{passed} passed, {failures} failed");
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The suites and groups that have a selected test, with only those tests.
fn select<'a>(options: &Options, suites: &[&'a Suite]) -> Result<Vec<(&'a Suite, Vec<Group>)>> {
    let filter = Arguments {
        filter: options.only.clone(),
        skip: options.skip.clone(),
        exact: options.exact,
        ..Arguments::default()
    };
    let mut selected = Vec::new();
    for &suite in suites {
        let mut groups = (suite.groups)();
        for (index, group) in groups.iter_mut().enumerate() {
            group.index = index;
            group.tests.retain(|test| !filter.is_filtered_out(&name_only(&test.name)));
        }
        groups.retain(|group| !group.tests.is_empty());
        if !groups.is_empty() {
            selected.push((suite, groups));
        }
    }
    ensure!(
        !selected.is_empty(),
        "no test's name matches --only and --skip: --list without them prints the names"
    );
    Ok(selected)
}

/// A trial to filter or list, never to run.
fn name_only(name: &str) -> Trial {
    Trial::test(name, || Err("this trial is only a name".into()))
}
