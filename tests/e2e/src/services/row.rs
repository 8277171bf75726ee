//! What every service reports.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pacer_rig::audit::Audit;
use pacer_rig::netns::Link;
use pacer_rig::pacer::Endpoint;
use pacer_rig::stats::median;

/// A measure without Pacer, and through it.
#[derive(Clone, Copy)]
pub(crate) struct Pair<T> {
    pub(crate) plain: T,
    pub(crate) shaped: T,
}

pub(crate) struct Row {
    pub(crate) name: String,
    /// The median time of the service's unit of work.
    pub(crate) latency: Pair<Duration>,
    /// On the link, in both directions, for the same work.
    pub(crate) bytes: Pair<u64>,
    pub(crate) leaks: Leaks,
    pub(crate) audit: Option<Accuracy>,
}

impl Row {
    /// From two results of [`measure`], with no audit.
    pub(crate) fn new(
        name: impl Into<String>,
        plain: (Duration, u64),
        shaped: (Duration, u64),
        leaks: Leaks,
    ) -> Self {
        let (latency, bytes) =
            (Pair { plain: plain.0, shaped: shaped.0 }, Pair { plain: plain.1, shaped: shaped.1 });
        Self { name: name.into(), latency, bytes, leaks, audit: None }
    }
}

/// The median time of `work`, and the bytes that all its rounds put on the link.
pub(crate) fn measure<T>(
    link: &Link,
    rounds: usize,
    mut work: impl FnMut(usize) -> Result<T>,
) -> Result<(Duration, u64)> {
    let before = link.bytes()?;
    let times = (0..rounds).map(|round| {
        let start = Instant::now();
        work(round).map(|_| start.elapsed())
    });
    Ok((median(times.collect::<Result<Vec<_>>>()?), link.bytes()? - before))
}

/// How often an audit's classifier was right, without Pacer and through it, as shares of 1.
#[derive(Clone, Copy)]
pub(crate) struct Accuracy {
    plain: f64,
    shaped: f64,
    chance: f64,
}

impl Accuracy {
    /// Prints both audits of `what`. Fails unless the plain one finds a leak and the shaped one passes.
    pub(crate) fn judge(what: &str, plain: &Audit, shaped: &Audit) -> Result<Self> {
        println!("   {what}\n      plain: {plain}\n      Pacer: {shaped}");
        plain.expect(&format!("{what} without Pacer"), "leak")?;
        shaped.expect(&format!("{what} through Pacer"), "pass")?;
        Ok(Self { plain: plain.accuracy, shaped: shaped.accuracy, chance: shaped.chance })
    }
}

/// From the ledgers of a tunnel's ends.
#[derive(Clone, Copy, Default)]
pub(crate) struct Leaks {
    pub(crate) resets: u64,
    /// All but those of missed deadlines, which follow the machine's load and not the service.
    pub(crate) bits: u64,
    pub(crate) deadline_bits: u64,
}

impl Leaks {
    pub(crate) fn of<'a>(ends: impl IntoIterator<Item = &'a Endpoint>) -> Result<Self> {
        let mut leaks = Self::default();
        for end in ends {
            let ledger = end.status("/ledger")?;
            for (kind, entry) in ledger.as_object().context("the ledger is no table")? {
                let number = |field| entry[field].as_u64().with_context(|| format!("{kind} has no {field}"));
                *if kind == "missed_deadline" { &mut leaks.deadline_bits } else { &mut leaks.bits } +=
                    number("bits")?;
                leaks.resets += if kind == "reset" { number("count")? } else { 0 };
            }
        }
        Ok(leaks)
    }

    /// What was added to the same ledgers after `earlier`.
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            resets: self.resets - earlier.resets,
            bits: self.bits - earlier.bits,
            deadline_bits: self.deadline_bits - earlier.deadline_bits,
        }
    }
}

/// In Markdown, as `docs/evaluation/performance.md` has it.
pub(super) fn table(rows: &[Row]) -> String {
    let mut text = String::from(
        "| Service | Plain | Added latency | Added bandwidth | Resets | Ledger bits (deadlines) \
         | Audit: plain, Pacer, chance |\n| --- | --- | --- | --- | --- | --- | --- |",
    );
    for Row { name, latency, bytes, leaks, audit } in rows {
        let [plain, shaped] = [latency.plain, latency.shaped].map(|time| time.as_secs_f64() * 1e3);
        let growth = 100.0 * (bytes.shaped as f64 / bytes.plain as f64 - 1.0);
        let audit = audit.map_or("not run".into(), |Accuracy { plain, shaped, chance }| {
            [plain, shaped, chance].map(|share| format!("{:.0}%", 100.0 * share)).join(", ")
        });
        text += &format!(
            "\n| {name} | {plain:.1} ms | {:+.1} ms | {growth:+.0}% | {} | {} ({}) | {audit} |",
            shaped - plain,
            leaks.resets,
            leaks.bits,
            leaks.deadline_bits
        );
    }
    text
}
