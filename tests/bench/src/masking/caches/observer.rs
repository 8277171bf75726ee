//! The second process. It prepares the caches, waits while a section runs, and then times reads of its own.

use std::fs::File;
use std::io::{Read, Write, stdin, stdout};
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use fastrand::Rng;
use pacer_rig::process::this_program;

use super::memory::{self, LINES, Line, PAGES, Page, cycles};

/// The first argument that makes this program an observer.
pub(crate) const COMMAND: &str = "cache-observer";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// Shares the tables, and finds which one is cached.
    FlushReload,
    /// Uses only memory of its own, and finds which half of that was evicted.
    PrimeProbe,
}

impl Method {
    pub(super) const ALL: [Self; 2] = [Self::FlushReload, Self::PrimeProbe];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::FlushReload => "Flush+Reload",
            Self::PrimeProbe => "Prime+Probe",
        }
    }
}

/// The benchmark's end of an observer, which inherits the calling thread's core.
pub(super) struct Observer(Child);

impl Observer {
    pub(super) fn spawn(method: Method, tables: &Path) -> Result<Self> {
        let mut command = this_program();
        command.args([COMMAND, method.name()]).arg(tables).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut observer = Self(command.spawn()?);
        // The first answer only shows that it has prepared the caches.
        observer.observe()?;
        Ok(observer)
    }

    /// How many cycles longer the reads for the first table took than those for the second.
    pub(super) fn observe(&mut self) -> Result<i64> {
        let mut answer = [0; 8];
        self.0.stdin.as_mut().context("a pipe")?.write_all(&[0])?;
        self.0.stdout.as_mut().context("a pipe")?.read_exact(&mut answer).context("the observer ended")?;
        Ok(i64::from_ne_bytes(answer))
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        let _ = self.0.wait();
    }
}

/// The observer's `main`. It takes the method's name and the file of tables.
pub(crate) fn run(mut arguments: impl Iterator<Item = String>) -> Result<()> {
    let name = arguments.next().context("name a method")?;
    match Method::ALL.into_iter().find(|method| method.name() == name).context("no such method")? {
        Method::FlushReload => {
            let pages = memory::map(&File::open(arguments.next().context("name the tables")?)?)?;
            // Each in a page of its own, or reading one would prefetch another.
            let lines =
                |table: usize| pages.iter().skip(table).step_by(2).map(move |page| &page.0[table][LINES / 2]);
            serve(
                |table| {
                    lines(table).fold(0, |sum, line| sum ^ line.read());
                },
                |table| lines(table).for_each(Line::flush),
            )
        }
        Method::PrimeProbe => {
            let pages = chain(PAGES / 2);
            let walk = |half: usize| {
                (0..pages.len() * LINES).fold(0, |next, _| pages[next / LINES].0[half][next % LINES].read());
            };
            serve(walk, |half| (0..2).for_each(|_| walk(half)))
        }
    }
}

/// Pages in which each line names the next of its half, in a random cycle that no prefetcher follows.
fn chain(pages: usize) -> Vec<Page> {
    let mut order: Vec<_> = (0..pages * LINES).collect();
    Rng::with_seed(1).shuffle(&mut order);
    let mut pages = vec![Page([[Line(0); LINES]; 2]); pages];
    for (&line, &next) in order.iter().zip(order.iter().cycle().skip(1)) {
        pages[line / LINES].0.iter_mut().for_each(|half| half[line % LINES] = Line(next));
    }
    pages
}

fn serve(probe: impl Fn(usize), prepare: impl Fn(usize)) -> Result<()> {
    let (mut requests, mut answers) = (stdin().lock(), stdout().lock());
    while requests.read(&mut [0])? > 0 {
        let [first, second] = [0, 1].map(|table| cycles(|| probe(table)));
        (0..2).for_each(&prepare);
        answers.write_all(&(first - second).to_ne_bytes())?;
        answers.flush()?;
    }
    Ok(())
}
