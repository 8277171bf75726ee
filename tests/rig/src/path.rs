//! What a network path does to each packet.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use fastrand::Rng;

/// The bytes of a full Ethernet frame.
pub const FRAME: u32 = 1514;
/// The packets in a burst of losses, on average.
const BURST: f64 = 4.0;

/// A path, which is the same in each direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    /// Half of it is added each way.
    pub round_trip: Duration,
    /// The share of packets that are lost.
    pub loss: f64,
    /// Whether losses come in runs, as in Gilbert's model.
    pub is_bursty: bool,
    /// A random further delay, up to this, which reorders packets.
    pub reordering: Duration,
    /// Its narrowest point.
    pub bottleneck: Option<Bottleneck>,
}

/// A link behind a queue that drops at its tail.
#[derive(Clone, Copy, Debug)]
pub struct Bottleneck {
    /// Its rate.
    pub megabits: u32,
    /// The packets that its queue holds.
    pub queue: u32,
    /// Whether it has a tenth of its rate in every other half second.
    pub varies: bool,
}

impl Bottleneck {
    /// With a queue that takes so many milliseconds to drain when it is full.
    pub const fn new(megabits: u32, queue_millis: u32) -> Self {
        Self { megabits, queue: (megabits * 125 * queue_millis).div_ceil(FRAME), varies: false }
    }
}

impl Path {
    /// A mobile network with a fair signal.
    pub const MOBILE: Self = Self {
        round_trip: Duration::from_millis(60),
        loss: 0.01,
        is_bursty: false,
        reordering: Duration::from_millis(2),
        bottleneck: Some(Bottleneck::new(20, 100)),
    };

    /// A path that only delays.
    pub fn clean(round_trip: Duration) -> Self {
        Self { round_trip, ..Self::default() }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { round_trip, loss, is_bursty, reordering, bottleneck } = *self;
        let rate = |Bottleneck { megabits, varies, .. }| {
            format!(
                "{megabits}{} Mbit/s",
                if varies { format!(" and {}", megabits / 10) } else { String::new() }
            )
        };
        let parts = [
            Some(format!("{} ms", round_trip.as_millis())),
            bottleneck.map(rate),
            (loss > 0.0).then(|| format!("{}% {}loss", 100.0 * loss, if is_bursty { "burst " } else { "" })),
            (!reordering.is_zero()).then(|| format!("{} ms of reordering", reordering.as_millis())),
        ];
        f.pad(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

/// The state of one direction of a path. Its times count from the path's start.
pub(crate) struct Channel {
    rng: Rng,
    is_in_burst: bool,
    /// When each packet at the bottleneck will have left it.
    queue: VecDeque<Duration>,
}

impl Channel {
    pub(crate) fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), is_in_burst: false, queue: VecDeque::new() }
    }

    /// When a packet that enters at `now` arrives, if it does.
    pub(crate) fn send(&mut self, path: &Path, bytes: u32, now: Duration) -> Option<Duration> {
        let chance = match (path.is_bursty, self.is_in_burst) {
            (false, _) => path.loss,
            (true, false) => path.loss / (1.0 - path.loss) / BURST,
            (true, true) => 1.0 - 1.0 / BURST,
        };
        let mut departure = now;
        if let Some(Bottleneck { megabits, queue, varies }) = path.bottleneck {
            while self.queue.pop_front_if(|gone| *gone <= now).is_some() {}
            if self.queue.len() > queue as usize {
                return None;
            }
            let start = self.queue.back().copied().unwrap_or(now);
            let slowdown = if varies && start.subsec_millis() >= 500 { 10 } else { 1 };
            departure = start + Duration::from_micros(8) * bytes * slowdown / megabits;
            self.queue.push_back(departure);
        }
        self.is_in_burst = self.rng.f64() < chance;
        (!self.is_in_burst).then(|| departure + path.round_trip / 2 + path.reordering.mul_f64(self.rng.f64()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The arrivals of full frames that are sent `gap` apart.
    fn arrivals(path: Path, count: u32, gap: Duration) -> Vec<Option<Duration>> {
        let mut channel = Channel::new(1);
        (0..count).map(|number| channel.send(&path, FRAME, gap * number)).collect()
    }

    #[test]
    fn losses_have_their_rate_and_their_runs() {
        for (is_bursty, run) in [(false, 1.0), (true, BURST)] {
            let arrivals =
                arrivals(Path { loss: 0.05, is_bursty, ..Path::default() }, 200_000, Duration::ZERO);
            let runs = arrivals.split(Option::is_some).filter(|run| !run.is_empty()).map(<[_]>::len);
            let (lost, runs) = (runs.clone().sum::<usize>() as f64, runs.count() as f64);
            assert!(
                (9500.0..10_500.0).contains(&lost) && (lost / runs / run - 1.0).abs() < 0.1,
                "{lost} in {runs}"
            );
        }
    }

    #[test]
    fn a_bottleneck_passes_its_rate_and_then_its_queue() {
        for (varies, in_a_second) in [(false, 825), (true, 454)] {
            let bottleneck = Some(Bottleneck { megabits: 10, queue: 5, varies });
            let arrivals =
                arrivals(Path { bottleneck, ..Path::default() }, 10_000, Duration::from_micros(100));
            assert!(arrivals.iter().flatten().count().abs_diff(in_a_second + 6) <= 1);
        }
    }

    #[test]
    fn only_reordering_reorders() {
        for millis in [0, 1] {
            let path = Path { reordering: Duration::from_millis(millis), ..Path::default() };
            assert_eq!(arrivals(path, 100, Duration::from_micros(200)).is_sorted(), millis == 0);
        }
    }
}
