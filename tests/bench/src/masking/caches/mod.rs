//! Whether a second process on the same core can tell, from its own cache timings, which of two tables a section read.

mod memory;
pub(crate) mod observer;
mod score;

use std::fs::File;
use std::hint::{black_box, spin_loop};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use pacer_abi::MICROS;
use pacer_fixed_time::{Budget, Isolation, Protection, Table, fixed_time};
use pacer_rig::compare::verdict;
use pacer_rig::scratch::Scratch;
use rustix::thread::sched_getcpu;

use self::memory::{Line, Page, READ};
use self::observer::{Method, Observer};
use self::score::{Accuracy, Trial};
use crate::machine::Core;

#[derive(Clone, Copy)]
enum Treatment {
    /// `fixed_time` alone.
    Padded,
    /// An isolation that is not told of the tables.
    Evicted,
    /// An isolation that is, with this many sections in each run.
    Cleansed(u32),
}

impl Treatment {
    fn name(self) -> String {
        match self {
            Self::Padded => "fixed_time alone".into(),
            Self::Evicted => "tables not named".into(),
            Self::Cleansed(1) => "cleansed, each call".into(),
            Self::Cleansed(sections) => format!("cleansed, every {sections}"),
        }
    }
}

struct Outcome {
    accuracy: Accuracy,
    /// The median time of a run, divided among its sections.
    cost: Duration,
    exposed: usize,
    overtime: usize,
}

/// Takes `trials` for each row with one section in a run.
pub(super) fn run(trials: usize, rng: &mut Rng) -> Result<()> {
    const BATCH: u32 = 32;
    Scratch::with(|scratch| {
        let tables = Tables::create(scratch)?;
        println!("\nWhich of two tables a section read, as guessed by a process on its core");
        print!("{}", on_new_thread(|| Ok(tables.isolation(true)?.to_string()))?);
        for (place, busy) in [("On an otherwise idle core", false), ("Beside a busy loop", true)] {
            println!("\n{place:<35}guesses  right (99.9% interval)  us a call  exposed  overtime");
            for method in Method::ALL {
                for (treatment, trials) in [
                    (Treatment::Padded, trials),
                    (Treatment::Evicted, trials / 4),
                    (Treatment::Cleansed(1), trials),
                    (Treatment::Cleansed(BATCH), trials / 4),
                ] {
                    let Outcome { accuracy, cost, exposed, overtime } =
                        beside_loop(busy, || tables.measure(method, treatment, trials, rng))?;
                    println!(
                        "{:<14}{:<21}{:>7}{accuracy:>24}{:>11.1}{exposed:>9}{overtime:>10}{}",
                        method.name(),
                        treatment.name(),
                        trials / 2,
                        cost.as_secs_f64() * 1e6,
                        verdict(accuracy.beats_chance())
                    );
                }
            }
        }
        Ok(())
    })
}

/// The short version, for CI. The limit is seven standard deviations above chance.
pub(crate) fn check() -> Result<()> {
    const TRIALS: usize = 600;
    const LIMIT: f64 = 0.7;
    Core::Shaper.pin_thread()?;
    Scratch::with(|scratch| {
        let (tables, rng) = (Tables::create(scratch)?, &mut Rng::with_seed(1));
        let mut accuracy = |treatment| {
            tables.measure(Method::FlushReload, treatment, TRIALS, rng).map(|outcome| outcome.accuracy)
        };
        let (padded, cleansed) = (accuracy(Treatment::Padded)?, accuracy(Treatment::Cleansed(2))?);
        println!("The observer names the table in {padded} of trials, and in {cleansed} with cleansing");
        ensure!(padded.share > LIMIT, "the observer cannot tell the tables apart even without cleansing");
        ensure!(cleansed.share < LIMIT, "the observer tells the tables apart in spite of cleansing");
        Ok(())
    })
}

struct Tables {
    path: PathBuf,
    pages: &'static [Page],
    budget: Budget,
}

impl Tables {
    fn create(scratch: &Scratch) -> Result<Self> {
        let path = scratch.write("tables", vec![1; memory::SIZE])?;
        let pages = memory::map(&File::open(&path)?)?;
        // Cleansing leaves the tables in no cache, so that is the case to allow for.
        let flush = || pages.iter().flat_map(|page| page.0.as_flattened()).for_each(Line::flush);
        let cold = |second| {
            flush();
            let start = Instant::now();
            read(pages, second);
            start.elapsed()
        };
        let mut times: Vec<_> = (0..101).map(|run| cold(run % 2 == 1)).collect();
        times.sort_unstable();
        let worst_case = (3 * times[times.len() / 2]).as_nanos().try_into()?;
        let overtime = NonZeroU64::new(100 * MICROS).context("a step")?;
        Ok(Self { path, pages, budget: Budget { worst_case, preemption: 300 * MICROS, overtime } })
    }

    fn isolation(&self, name_tables: bool) -> Result<Isolation<'static>> {
        let tables = name_tables.then(|| Table::new(self.pages));
        Ok(Isolation::new(sched_getcpu(), tables.as_slice(), None)?.require(&[Protection::Caches])?)
    }

    fn measure(&self, method: Method, treatment: Treatment, count: usize, rng: &mut Rng) -> Result<Outcome> {
        // It starts first, so that it inherits none of the isolation's settings.
        let mut observer = Observer::spawn(method, &self.path)?;
        on_new_thread(|| {
            let (isolation, sections) = match treatment {
                Treatment::Padded => (None, 1),
                Treatment::Evicted => (Some(self.isolation(false)?), 1),
                Treatment::Cleansed(sections) => (Some(self.isolation(true)?), sections),
            };
            let (mut trials, mut times) = (Vec::<Trial>::with_capacity(count), Vec::with_capacity(count));
            let (mut exposed, mut overtime) = (0, 0);
            for _ in 0..count {
                let second = rng.bool();
                let work = || {
                    (0..sections)
                        .try_for_each(|_| fixed_time(self.budget, || read(self.pages, second)).map(drop))
                };
                let start = Instant::now();
                if let Some(isolation) = &isolation {
                    let (result, cleansed) = isolation.run(work)?;
                    result?;
                    exposed += usize::from(cleansed.exposures > 0);
                    overtime += usize::from(cleansed.overtimes > 0);
                } else {
                    work()?;
                }
                times.push(start.elapsed());
                trials.push((observer.observe()?, second));
            }
            times.sort_unstable();
            Ok(Outcome {
                accuracy: Accuracy::of(&trials),
                cost: times[count / 2] / sections,
                exposed,
                overtime,
            })
        })
    }
}

/// The section's work.
#[inline(never)]
fn read(pages: &[Page], second: bool) {
    let table = black_box(usize::from(second));
    for line in READ {
        pages.iter().fold(0, |sum, page| sum ^ page.0[table][line].read());
    }
}

/// Some of an isolation's settings last as long as its thread.
fn on_new_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join()).ok().context("the measurement panicked")?
}

/// With `busy`, a thread spins on the same core meanwhile.
fn beside_loop<T>(busy: bool, work: impl FnOnce() -> T) -> T {
    let spinning = AtomicBool::new(busy);
    thread::scope(|scope| {
        scope.spawn(|| {
            while spinning.load(Ordering::Relaxed) {
                spin_loop();
            }
        });
        let result = work();
        spinning.store(false, Ordering::Relaxed);
        result
    })
}
