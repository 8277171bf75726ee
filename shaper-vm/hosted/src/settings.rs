//! How a shaper is to run.

use std::io;

use pacer_abi::Nanos;
use pacer_engine::{Config, MAX_CELL_SIZE};
use pacer_timing::{ReleaseBarrier, Wait};
use serde::{Deserialize, Serialize};

/// How a shaper is to run. All of it is public.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The engine's own settings.
    #[serde(with = "pacer_admin::mirror::Config")]
    pub engine: Config,
    /// How long before a boundary the epoch thread wakes to spin. It must cover the machine's usual
    /// wake-up latency.
    pub margin: Nanos,
    /// The most that the margin grows to after misses. With a whole epoch or more, a busy shaper
    /// that spins never sleeps, and so needs a core to itself.
    pub max_margin: Nanos,
    /// Spin up to each boundary. Otherwise batches leave on a timer, whose jitter goes on the wire.
    pub spin: bool,
    /// The processor to pin the epoch thread to, where permitted.
    pub core: Option<usize>,
    /// Run the epoch thread at real-time priority (`SCHED_FIFO` on Linux), where permitted.
    pub realtime: bool,
    /// Use UDP segmentation and receive offload (GSO and GRO), where the kernel has them.
    pub offload: bool,
}

impl Settings {
    /// For a server: it spins, on the last of this process's processors if there are several.
    pub fn server() -> Self {
        Self {
            engine: Config::default(),
            margin: 40_000,
            max_margin: 120_000,
            spin: true,
            core: allowed_cores().into_iter().skip(1).next_back(),
            realtime: true,
            offload: true,
        }
    }

    /// For a client: it releases on a timer, on any processor, and takes any cell size.
    pub fn client() -> Self {
        let engine = Config { cell_size: MAX_CELL_SIZE, ..Config::default() };
        Self { engine, spin: false, core: None, ..Self::server() }
    }

    /// Checks each setting against its limits.
    pub fn validate(&self) -> io::Result<()> {
        self.engine.validate().map_err(invalid)?;
        self.barrier(0).map(drop)
    }

    /// The barrier that these settings describe. A random origin keeps shapers on one machine from all wanting the same
    /// instant. The kernel's tick wants the multiples of a millisecond, so a boundary there would be missed at each tick.
    pub(crate) fn random_barrier(&self) -> io::Result<ReleaseBarrier> {
        let epoch = self.engine.epoch;
        self.barrier(epoch / 4 + getrandom::u64()? % (epoch / 2 + 1))
    }

    /// The barrier with a boundary at `origin`.
    fn barrier(&self, origin: Nanos) -> io::Result<ReleaseBarrier> {
        let wait = if self.spin { Wait::Spin } else { Wait::Timer };
        pacer_epoch::barrier(self.engine.epoch, origin, (self.margin, self.max_margin), wait).map_err(invalid)
    }
}

/// What a shaper on Linux can be asked for beyond its [`Settings`]. The default asks for nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// Processors that transmit beside the epoch thread's, with a thread pinned to each.
    pub more_cores: Vec<usize>,
    /// The interface on which to send and receive through AF_XDP. A tenant's sockets then only hold its ports, and must
    /// be bound to addresses of that interface.
    pub xdp: Option<String>,
    /// Hand each batch to the kernel early, with the time at which it is to leave. A tenant is refused unless its
    /// interfaces honour that.
    #[serde(default)]
    pub launch_time: bool,
}

impl Options {
    /// Refuses options that exclude each other.
    pub fn validate(&self) -> io::Result<()> {
        if self.xdp.is_some() && self.launch_time {
            return Err(invalid(
                "a driver may accept AF_XDP's launch time and ignore it, and the shaper cannot tell: remove `launch_time`, \
                 or `xdp`",
            ));
        }
        Ok(())
    }

    /// All of the shaper's processors.
    pub fn cores(&self, settings: &Settings) -> Vec<usize> {
        settings.core.iter().chain(&self.more_cores).copied().collect()
    }
}

/// The processors that a shaper of this thread can be pinned to, in ascending order. Only Linux has any.
pub fn allowed_cores() -> Vec<usize> {
    cfg_select! {
        target_os = "linux" => crate::linux::tuning::allowed_cores(),
        _ => Vec::new(),
    }
}

/// An error in the caller's arguments.
pub(crate) fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_survive_the_trip_to_a_child_process() {
        let mut settings = Settings::client();
        settings.engine.renew_packets = 4321;
        let back: Settings = serde_json::from_str(&serde_json::to_string(&settings).unwrap()).unwrap();
        assert_eq!(format!("{back:?}"), format!("{settings:?}"));
    }

    #[test]
    fn a_margin_out_of_range_is_refused_with_the_fix() {
        for (margin, max_margin) in [(0, 10), (20, 10), (10, Nanos::MAX)] {
            let error = Settings { margin, max_margin, ..Settings::server() }.barrier(0).unwrap_err();
            assert!(error.to_string().contains("0 < margin <= max_margin"), "{error}");
        }
    }
}
