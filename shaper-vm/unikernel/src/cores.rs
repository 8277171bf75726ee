//! The transmitters' cores. The first runs the epoch loop, and lends the others their parts of each epoch.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use pacer_abi::Nanos;
use pacer_engine::MAX_CORES;
use pacer_epoch::{ForkJoin, HEAD_START, Parking};
use pacer_timing::{Clock, CycleClock};
use x86_64::instructions::interrupts;

use crate::machine::{hermit, ivshmem};

/// How often the cores' counters are compared. The quickest round sets the precision.
const COMPARISONS: usize = 16;

/// A core that waits for another spins for as long as an epoch's next job can take to come, and then may halt.
pub(crate) struct SpinThenHalt {
    clock: CycleClock,
    halts: AtomicBool,
    /// The first transmitter's vCPU.
    first: usize,
    /// By transmitter.
    is_halted: [AtomicBool; MAX_CORES],
}

impl Parking for SpinThenHalt {
    fn park(&self, core: usize, is_ready: &dyn Fn() -> bool) {
        let deadline = self.clock.now() + HEAD_START;
        while !is_ready() {
            if self.halts.load(Relaxed) && self.clock.now() >= deadline {
                self.is_halted[core].store(true, Relaxed);
                // Either this sees the news, or `unpark` sees the halt.
                fence(SeqCst);
                if !is_ready() {
                    hermit::halt();
                }
                self.is_halted[core].store(false, Relaxed);
            }
        }
    }

    fn unpark(&self, core: usize) {
        fence(SeqCst);
        if self.is_halted[core].load(Relaxed) {
            hermit::wake(self.first + core);
        }
    }
}

/// The first transmitter's hold on all of them.
pub(crate) struct Cores {
    pub(crate) pool: ForkJoin<SpinThenHalt>,
    parking: Arc<SpinThenHalt>,
}

impl Cores {
    /// Starts so many transmitters on the last vCPUs. The first of them runs `epochs`.
    pub(crate) fn spawn(count: usize, clock: CycleClock, epochs: impl FnOnce(Self) + Send + 'static) {
        let first = hermit::cores() - count;
        let parking =
            Arc::new(SpinThenHalt { clock, halts: true.into(), first, is_halted: Default::default() });
        let (pool, workers) = ForkJoin::new(count, parking.clone());
        for worker in workers {
            spawn_transmitter(first + worker.core(), || worker.serve(|| {}));
        }
        spawn_transmitter(first, || epochs(Self { pool, parking }));
    }

    /// Readies the cores for epochs, unless their counters disagree: their batches would then miss the boundaries.
    pub(crate) fn start(&mut self, halts: bool) -> Result<(), String> {
        self.parking.halts.store(halts, Relaxed);
        let (count, clock) = (self.pool.cores(), self.parking.clock);
        for _ in 0..COMPARISONS {
            let (mut times, before) = ([0; MAX_CORES], clock.now());
            self.pool.run(times[..count].iter_mut().map(Some), |time| {
                assert!(!interrupts::are_enabled(), "a transmitter's interrupts have come on");
                *time = clock.now();
            });
            let after = clock.now();
            let skew = |time: &Nanos| time.abs_diff(before.max(after.min(*time)));
            if let Some(skew @ 1..) = times[..count].iter().map(skew).max() {
                return Err(format!(
                    "the transmitters' cycle counters differ by at least {skew} ns: use a host whose clocksource is \
                     `tsc`, or set `cpus` to 2"
                ));
            }
        }
        Ok(())
    }
}

fn spawn_transmitter(cpu: usize, work: impl FnOnce() + Send + 'static) {
    hermit::spawn_urgent(cpu, || {
        ivshmem::allow_write_back();
        work();
    });
}
