//! The second process. It prepares the caches, waits while a section runs, and then times reads of its own.

use std::array;
use std::fs::File;
use std::io::{Read, Write, stdin, stdout};
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use fastrand::Rng;
use pacer_rig::process::this_program;

use super::memory::{self, LINES, Line, PAGES, Page, READ, cycles};

/// The first argument that makes this program an observer.
pub(crate) const COMMAND: &str = "cache-observer";

pub(super) const PROBES: usize = PAGES / 2;

/// For each probe, how many cycles longer the reads for the first table took than those for the second.
pub(super) type Readings = [i64; PROBES];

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

    pub(super) fn observe(&mut self) -> Result<Readings> {
        let mut answer = [[0; 8]; PROBES];
        self.0.stdin.as_mut().context("a pipe")?.write_all(&[0])?;
        self.0
            .stdout
            .as_mut()
            .context("a pipe")?
            .read_exact(answer.as_flattened_mut())
            .context("the observer ended")?;
        Ok(answer.map(i64::from_ne_bytes))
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
            let line = |table: usize, probe: usize| &pages[2 * probe + table].0[table][LINES / 2];
            serve(|table, probe| line(table, probe).flush(), |table, probe| _ = line(table, probe).read())
        }
        Method::PrimeProbe => {
            let pages = chain();
            let walk = |half: usize, probe: usize| {
                let set = READ.start + probe * READ.len() / PROBES;
                (0..pages.len()).fold(0, |page, _| pages[page].0[half][set].read());
            };
            serve(walk, walk)
        }
    }
}

/// Pages whose lines each name the next page, in a random cycle that no prefetcher follows.
fn chain() -> Vec<Page> {
    // About an L2 cache. The switch between the processes itself overwrites too much of the L1.
    const PRIMED: usize = 1 << 20;
    let mut order: Vec<_> = (0..PRIMED / size_of::<Page>()).collect();
    Rng::with_seed(1).shuffle(&mut order);
    let mut pages = vec![Page([[Line(0); LINES]; 2]); order.len()];
    for (&page, &next) in order.iter().zip(order.iter().cycle().skip(1)) {
        pages[page] = Page([[Line(next); LINES]; 2]);
    }
    pages
}

/// Both functions take the number of a table and of a probe.
fn serve(prepare: impl Fn(usize, usize), read: impl Fn(usize, usize)) -> Result<()> {
    let (mut requests, mut answers) = (stdin().lock(), stdout().lock());
    while requests.read(&mut [0])? > 0 {
        let readings: Readings =
            array::from_fn(|probe| cycles(|| read(0, probe)) - cycles(|| read(1, probe)));
        (0..2).for_each(|table| (0..PROBES).for_each(|probe| prepare(table, probe)));
        answers.write_all(readings.map(i64::to_ne_bytes).as_flattened())?;
        answers.flush()?;
    }
    Ok(())
}
