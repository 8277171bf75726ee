//! How a crate describes its tests to the runner.

use std::time::Duration;

use anyhow::Result;

use super::worker::Session;
use crate::pacer::Pacer;

/// The default time limit of a test. It only bounds a hang, so it is generous.
pub const TIME_LIMIT: Duration = Duration::from_secs(300);
/// The time limit of a fixture's set-up, and of a test that may compile: the first run builds a Linux kernel.
pub const BUILD_TIME_LIMIT: Duration = Duration::from_secs(3600);

/// What `cargo xtask test NAME` runs.
pub struct Suite {
    /// Its name on the command line.
    pub name: &'static str,
    /// One line for `--help`.
    pub about: &'static str,
    /// Fails, and says what to do, if a tool or a privilege is missing. Then no test of any suite runs.
    pub require: fn() -> Result<()>,
    /// Its tests. One group ends before the next starts, unless it is in the [background](Group::background). Each worker calls this too, so it must be quick and always
    /// give the same tests.
    pub groups: fn() -> Vec<Group>,
}

type Body = Box<dyn Fn(&Session) -> Result<()>>;

/// One test. It fails if it returns an error, panics, crashes or passes its time limit.
pub struct Test {
    name: String,
    time_limit: Duration,
    needs_pacer: bool,
    body: Body,
}

impl Test {
    /// A test that does not run `pacer`.
    pub fn new(name: impl Into<String>, body: impl Fn() -> Result<()> + 'static) -> Self {
        Self {
            name: name.into(),
            time_limit: TIME_LIMIT,
            needs_pacer: false,
            body: Box::new(move |_| body()),
        }
    }

    /// A test of the `pacer` that the runner has built, or that `--pacer` names.
    pub fn with_pacer(name: impl Into<String>, body: impl Fn(&Pacer) -> Result<()> + 'static) -> Self {
        let body = Box::new(move |session: &Session| body(session.pacer()?));
        Self { name: name.into(), time_limit: TIME_LIMIT, needs_pacer: true, body }
    }

    /// Replaces the default [`TIME_LIMIT`].
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }
}

/// Tests that are run in the same way.
pub struct Group {
    /// Its place in its suite, once it is selected.
    pub(super) index: usize,
    pub(super) mode: Mode,
    pub(super) tests: Vec<TestInfo>,
    /// What a worker does. It calls [`Session::serve`].
    pub(super) worker_main: Body,
}

#[derive(Clone, Copy)]
pub(super) enum Mode {
    Parallel,
    Background,
    Serial,
    SharedFixture,
}

/// What the runner knows of a test.
pub(super) struct TestInfo {
    /// Its place in its group, before any filter.
    pub(super) index: usize,
    pub(super) name: String,
    pub(super) time_limit: Duration,
    pub(super) needs_pacer: bool,
}

impl Group {
    /// Tests that mostly wait, and have namespaces and files of their own. They run side by side, and each one's
    /// output is printed when it ends. Put the longest first.
    pub fn parallel(tests: impl IntoIterator<Item = Test>) -> Self {
        Self::independent(Mode::Parallel, tests)
    }

    /// Tests that wait for long, and that no load disturbs. The groups and suites after them do not wait for them.
    pub fn background(tests: impl IntoIterator<Item = Test>) -> Self {
        Self::independent(Mode::Background, tests)
    }

    /// Tests that load the processors, or have deadlines that a load would make them miss. They run one at a time.
    pub fn serial(tests: impl IntoIterator<Item = Test>) -> Self {
        Self::independent(Mode::Serial, tests)
    }

    /// Tests that run in order, in one worker, on something that is slow to set up, such as a booted machine.
    /// `set_up` makes it and then calls [`Session::serve`]. After a test that hangs or crashes, it is made anew.
    pub fn with_fixture(
        names: impl IntoIterator<Item = impl Into<String>>,
        set_up: impl Fn(&Pacer, &Session) -> Result<()> + 'static,
    ) -> Self {
        let tests = names.into_iter().enumerate().map(|(index, name)| TestInfo {
            index,
            name: name.into(),
            time_limit: TIME_LIMIT,
            needs_pacer: true,
        });
        let worker_main = Box::new(move |session: &Session| set_up(session.pacer()?, session));
        Self { index: 0, mode: Mode::SharedFixture, tests: tests.collect(), worker_main }
    }

    fn independent(mode: Mode, tests: impl IntoIterator<Item = Test>) -> Self {
        let split = |(index, Test { name, time_limit, needs_pacer, body })| {
            (TestInfo { index, name, time_limit, needs_pacer }, body)
        };
        let (tests, bodies): (Vec<_>, Vec<Body>) = tests.into_iter().enumerate().map(split).unzip();
        let worker_main =
            Box::new(move |session: &Session| session.serve(|index| bodies[index](session)).map(drop));
        Self { index: 0, mode, tests, worker_main }
    }
}
