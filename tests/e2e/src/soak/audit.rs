//! Holds each failed flow against what was done to its tenant, and each tunnel against the clock.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::client::Event;

/// The longest that a tunnel may go without a whole flow, once its tenant is in service.
const STALL: Duration = Duration::from_secs(150);

pub(super) struct Audit {
    /// When each tenant was out of service. Tunnel `n` leads to tenant `n % outages.len()`.
    outages: Vec<Vec<Range<Duration>>>,
    /// When each tunnel's last whole flow began.
    proven: Vec<Duration>,
    pub(super) whole: u64,
    bytes: usize,
    excused: u64,
}

impl Audit {
    pub(super) fn new(tenants: usize, tunnels: usize, start: Duration) -> Self {
        Self {
            outages: vec![Vec::new(); tenants],
            proven: vec![start; tunnels],
            whole: 0,
            bytes: 0,
            excused: 0,
        }
    }

    pub(super) fn outage(&mut self, tenants: Range<usize>, time: &Range<Duration>) {
        self.outages[tenants].iter_mut().for_each(|outages| outages.push(time.clone()));
    }

    /// An outage may cost a tunnel the flows that it overlaps, and the next, which finds the tunnel dead.
    pub(super) fn record(&mut self, event: &Event) -> Result<()> {
        match *event {
            Event::Dialled => {}
            Event::Whole { tunnel, began, bytes } => {
                self.proven[tunnel] = began;
                self.whole += 1;
                self.bytes += bytes;
            }
            Event::Failed { tunnel, since, at, ref reason } => {
                let tenant = tunnel % self.outages.len();
                ensure!(
                    self.outages[tenant].iter().any(|outage| outage.start <= at && since <= outage.end),
                    "a flow in tunnel {tunnel} failed, though nothing was done to tenant {tenant}: {reason}"
                );
                self.excused += 1;
            }
        }
        Ok(())
    }

    pub(super) fn check_progress(&self, now: Duration) -> Result<()> {
        for (tunnel, &proven) in self.proven.iter().enumerate() {
            let restored = self.restored(tunnel);
            if now > proven.max(restored) + STALL {
                bail!("tunnel {tunnel} hangs: it has carried no flow for {STALL:?}");
            }
        }
        Ok(())
    }

    /// Whether each tunnel has carried a whole flow since its tenant's last outage.
    pub(super) fn has_recovered(&self) -> bool {
        self.proven.iter().enumerate().all(|(tunnel, &proven)| proven > self.restored(tunnel))
    }

    fn restored(&self, tunnel: usize) -> Duration {
        self.outages[tunnel % self.outages.len()].last().map_or(Duration::ZERO, |outage| outage.end)
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (whole, megabytes, excused) = (self.whole, self.bytes as f64 / 1e6, self.excused);
        write!(f, "{whole} whole flows of {megabytes:.1} MB in all; {excused} reset by an outage")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn audit() -> Audit {
        let mut audit = Audit::new(2, 4, at(1));
        audit.outage(1..2, &(at(10)..at(12)));
        audit
    }

    #[test]
    fn a_failure_needs_an_outage_of_its_own_tenant_at_the_time() {
        for (tunnel, since, end, excused) in
            [(3, 5, 11, true), (3, 11, 30, true), (2, 5, 11, false), (3, 5, 9, false), (3, 13, 14, false)]
        {
            let event = Event::Failed { tunnel, since: at(since), at: at(end), reason: String::new() };
            assert_eq!(audit().record(&event).is_ok(), excused, "tunnel {tunnel}, {since} to {end}");
        }
    }

    #[test]
    fn one_silent_tunnel_is_a_hang() -> Result<()> {
        let mut audit = audit();
        for tunnel in 0..4 {
            assert!(!audit.has_recovered());
            assert!(audit.check_progress(at(13) + STALL).is_err());
            audit.record(&Event::Whole { tunnel, began: at(20), bytes: 1 })?;
        }
        assert!(audit.has_recovered());
        audit.check_progress(at(13) + STALL)
    }
}
