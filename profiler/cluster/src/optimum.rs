//! The least padding with a minimum number of objects in each cluster.
//!
//! Every objective charges object `i` a price for each byte that it is padded to. With `P(j)` the sum of the
//! first `j` prices, the least cost of the first `j` objects is
//!
//! ```text
//! cost(j) = min over i <= j - K of cost(i) + (P(j) - P(i)) * size(j)
//! ```
//!
//! Each `i` is a line in `size(j)`. Slopes and queries both arrive in order, so the lower envelope is a
//! queue that each line enters and leaves once, and the time is linear whatever `K` is.
//!
//! Prices are rounded once, to integers as large as 128 bits allow. All that follows is exact.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use pacer_profiler::ProgressBar;
use serde::Serialize;

use crate::corpus::{Corpus, Partition, index};

const PROGRESS_STEP: usize = 1 << 16;

/// What to make least. In a ratio, an empty object counts as one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Objective {
    /// The mean of padding / size over the objects
    Relative,
    /// The mean of padding / size over the requests
    Popularity,
    /// The bytes of padding, with each object fetched once
    Bytes,
    /// The bytes of padding over the requests
    Traffic,
}

/// The cheapest cut of the corpus into runs of at least `min_size` objects. It adds the number of objects
/// to `progress`.
///
/// Without weights no other grouping is cheaper, since a smaller object never has a lower price.
pub fn least_padding<'a>(
    corpus: &'a Corpus,
    min_size: usize,
    objective: Objective,
    progress: &ProgressBar,
) -> Result<Partition<'a>> {
    let sizes = corpus.sizes();
    let count = sizes.len();
    ensure!(min_size > 0, "--min-size must be at least 1");
    ensure!(
        min_size <= count,
        "no cluster can have {min_size} objects, since the input has {count}; use --min-size {count} or less"
    );
    let prices = Prices::new(corpus, objective)?;

    let mut starts = vec![0; count + 1];
    let mut envelope = Envelope { lines: VecDeque::new(), largest: sizes[count - 1] };
    // The costs of the prefixes that are still too near to be followed by a whole cluster.
    let mut waiting = VecDeque::new();
    let (mut ahead, mut behind) = (0, 0);
    for (end, &size) in (1usize..).zip(sizes) {
        ahead += prices.of(end - 1);
        if end.is_multiple_of(PROGRESS_STEP) {
            progress.inc(PROGRESS_STEP as u64);
        }
        let Some(start) = end.checked_sub(min_size) else { continue };
        if start == 0 {
            envelope.push(Line { cost: 0, price: 0, start: 0, from: 0 }, size);
        } else {
            behind += prices.of(start - 1);
        }
        if start >= min_size {
            let cost = waiting.pop_front().expect("queued min_size steps ago");
            envelope.push(Line { cost, price: behind, start: index(start), from: 0 }, size);
        }
        let best = envelope.lowest(size);
        starts[end] = best.start;
        if end + min_size <= count {
            waiting.push_back(best.cost + (ahead - best.price) * i128::from(size));
        }
    }
    progress.inc((count % PROGRESS_STEP) as u64);
    Ok(Partition::from_top(corpus, |end| starts[end] as usize))
}

/// What a byte of padding costs on each object, in fixed point.
struct Prices<'a> {
    sizes: &'a [u64],
    weights: Option<&'a [f64]>,
    relative: bool,
    /// A power of two, so that scaling rounds nothing.
    scale: f64,
}

impl<'a> Prices<'a> {
    fn new(corpus: &'a Corpus, objective: Objective) -> Result<Self> {
        let weights = match objective {
            Objective::Relative | Objective::Bytes => None,
            Objective::Popularity | Objective::Traffic => Some(corpus.weights().context(
                "this objective needs to know how often objects are fetched; give an access log, \
                 a `views` column or --weights FILE, with some weight above 0",
            )?),
        };
        let relative = matches!(objective, Objective::Relative | Objective::Popularity);
        let sizes = corpus.sizes();
        let mut prices = Self { sizes, weights, relative, scale: 1.0 };
        // No cost exceeds that of a single cluster. Scaled, it is under 2^125, which leaves room for the
        // rounding of this sum and for the difference of two lines.
        let dearest =
            (0..sizes.len()).map(|i| prices.real(i)).sum::<f64>() * sizes[sizes.len() - 1].max(1) as f64;
        let exponent_only = f64::from_bits(dearest.to_bits() & f64::INFINITY.to_bits());
        prices.scale = (1u128 << 124) as f64 / exponent_only;
        Ok(prices)
    }

    fn real(&self, i: usize) -> f64 {
        let weight = self.weights.map_or(1.0, |weights| weights[i]);
        if self.relative { weight / self.sizes[i].max(1) as f64 } else { weight }
    }

    #[expect(clippy::cast_possible_truncation, reason = "the scale keeps it in range")]
    fn of(&self, i: usize) -> i128 {
        (self.real(i) * self.scale) as i128
    }
}

/// The choice of starting the last cluster at `start`.
#[derive(Clone, Copy)]
struct Line {
    /// The least cost of the objects before `start`.
    cost: i128,
    /// The sum of their prices.
    price: i128,
    start: u32,
    /// The least ceiling at which this is no dearer than the line before it.
    from: u64,
}

/// The lines that are lowest at some ceiling still to come.
///
/// Ties go to the later start. Splitting a cluster never costs more, so the first line is less than `2K`
/// objects old, and the queue holds about `K` at most.
struct Envelope {
    lines: VecDeque<Line>,
    /// The last ceiling to come. Products with anything larger could overflow.
    largest: u64,
}

impl Envelope {
    /// Adds a line that starts after all the others. No query will be below `ceiling`.
    fn push(&mut self, mut line: Line, ceiling: u64) {
        while let Some(last) = self.lines.back() {
            let (dearer, steeper) = (line.cost - last.cost, line.price - last.price);
            if dearer <= steeper * i128::from(last.from.max(ceiling)) {
                self.lines.pop_back();
                continue;
            }
            // A line that is parallel, or that crosses beyond every size, is never the lowest.
            let crossing = (steeper > 0).then(|| dearer.unsigned_abs().div_ceil(steeper.unsigned_abs()));
            match crossing.map(u64::try_from) {
                Some(Ok(from)) if from <= self.largest => line.from = from,
                _ => return,
            }
            break;
        }
        self.lines.push_back(line);
    }

    fn lowest(&mut self, ceiling: u64) -> Line {
        while self.lines.get(1).is_some_and(|next| next.from <= ceiling) {
            self.lines.pop_front();
        }
        self.lines[0]
    }
}
