//! Runs a guest and its gate, for as long as the guest does.

use std::path::Path;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pacer_abi::domain::CROSSED;
use pacer_abi::{Leak, Nanos};
use pacer_control::{Backoff, Tenancy, join};
use pacer_hosted::{Mapping, Region, sealed_region};
use tokio::task::yield_now;
use tokio::time::sleep;
use tracing::{error, info};

use crate::machine::Machine;
use crate::{Gate, Guest, Lockstep};

/// How long a shaper has to begin its first epoch for a tenant.
const FIRST_EPOCH: Duration = Duration::from_secs(1);
/// Between two looks for a crossing. The guest loses this much of each interval, at most.
const POLL_PERIOD: Duration = Duration::from_micros(100);
/// A boundary is taken to come no sooner than this before it is due, and until then the gate sleeps.
const JITTER: Duration = Duration::from_millis(2);

/// Runs `guest` on the tenant that has this socket, until it shuts down or `stop` completes. It outlasts a restart of the shaper, and
/// stands still meanwhile.
///
/// This keeps its thread busy, so give it a runtime of its own.
pub async fn run(socket: &Path, guest: &Guest, stop: impl Future<Output = ()>) -> Result<()> {
    let (tenancy, real) = attach(socket).await?;
    // A PCI device's memory has a power of two of bytes.
    let memory = sealed_region(real.len().next_power_of_two())?;
    let shadow = Region::from(Mapping::new(&memory)?);
    let gate = Gate::new(real, shadow).with_context(|| format!("cannot use {}", socket.display()))?;
    let machine = Machine::start(guest, gate.interval(), &memory)?;
    info!("the guest gets {} instructions every {:?}", machine.budget, Duration::from_nanos(gate.interval()));

    let mut domain = Domain {
        socket,
        tenancy,
        gate,
        machine,
        lockstep: Lockstep::default(),
        has_booted: false,
        last_crossing: Instant::now(),
    };
    let outcome = tokio::select! {
        outcome = domain.run() => outcome,
        () = stop => Ok(()),
    };
    let (ledger, lag) = (domain.gate.charged(), domain.lockstep.lag());
    let (interval, late) = (ledger.entry(Leak::Interval), ledger.entry(Leak::MissedDeadline).count);
    info!(
        "stopped: {} bits for {} boundaries and what crossed at them; the guest was late for {late}, and is {lag} behind; the shaper \
         has missed {} deadlines",
        interval.bits,
        interval.count,
        domain.gate.withheld().count
    );
    outcome
}

async fn attach(socket: &Path) -> Result<(Tenancy, Region)> {
    let (tenancy, attachment) = join(socket).await?;
    let (real, start) = (Region::from(Mapping::new(&attachment.region)?), Instant::now());
    while real.get(CROSSED).is_some_and(|word| word.load(Acquire) == 0) && start.elapsed() < FIRST_EPOCH {
        sleep(FIRST_EPOCH / 100).await;
    }
    Ok((tenancy, real))
}

struct Domain<'a> {
    socket: &'a Path,
    tenancy: Tenancy,
    gate: Gate<Region>,
    machine: Machine,
    lockstep: Lockstep,
    has_booted: bool,
    last_crossing: Instant,
}

impl Domain<'_> {
    async fn run(&mut self) -> Result<()> {
        for intervals in 1.. {
            let Some(load) = self.machine.stopped().await? else { break };
            if !self.has_booted && self.gate.is_greeted() {
                self.has_booted = true;
                info!("the guest has booted, and attaches to its region");
            }
            if self.lockstep.must_wait(load, !self.has_booted) {
                self.cross().await?;
            }
            self.gate.tick(intervals);
            self.machine.resume().await;
        }
        ensure!(
            self.has_booted || self.gate.is_greeted(),
            "the guest ended before it used its region; {}",
            self.machine.advice
        );
        Ok(())
    }

    async fn cross(&mut self) -> Result<()> {
        loop {
            self.gate.collect();
            tokio::select! {
                biased;
                () = self.tenancy.ended() => self.rejoin(self.gate.interval()).await?,
                late = crossing(&mut self.gate, self.last_crossing) => {
                    self.lockstep.on_crossing(late);
                    self.last_crossing = Instant::now();
                    return Ok(());
                }
            }
        }
    }

    async fn rejoin(&mut self, interval: Nanos) -> Result<()> {
        error!("the shaper has gone, or has removed the tenant; the guest stands still until it is back");
        let mut backoff = Backoff::default();
        let (tenancy, real) = loop {
            sleep(backoff.pause()).await;
            if let Ok(attached) = attach(self.socket).await {
                break attached;
            }
        };
        self.tenancy = tenancy;
        self.gate.rejoin(real)?;
        ensure!(
            self.gate.interval() == interval,
            "the tenant's interval has changed; start the domain again"
        );
        info!("joined a new shaper");
        Ok(())
    }
}

/// Waits for the crossing after the one at `last`. The shaping VM cannot wake a guest, so this polls.
async fn crossing(gate: &mut Gate<Region>, last: Instant) -> u64 {
    let soonest = last + Duration::from_nanos(gate.interval()).saturating_sub(JITTER);
    loop {
        if let Some(late) = gate.show() {
            return late;
        }
        // The runtime's timers count in milliseconds.
        std::thread::sleep(soonest.saturating_duration_since(Instant::now()).clamp(POLL_PERIOD, JITTER));
        yield_now().await;
    }
}
