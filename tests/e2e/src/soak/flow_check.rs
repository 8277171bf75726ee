//! Checks that each failed flow is explained by an outage of its tenant, and that no tunnel stalls.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::client::Event;

/// The longest that a tunnel may go without a whole flow, once its tenant is in service.
const STALL: Duration = Duration::from_secs(150);

pub(super) struct FlowChecker {
    /// When each tenant was out of service. Tunnel `n` leads to tenant `n % outages.len()`.
    outages: Vec<Vec<Range<Duration>>>,
    /// When each tunnel's last whole flow began.
    last_whole_flow: Vec<Duration>,
    pub(super) whole: u64,
    bytes: usize,
    explained: u64,
}

impl FlowChecker {
    pub(super) fn new(tenants: usize, tunnels: usize, start: Duration) -> Self {
        Self {
            outages: vec![Vec::new(); tenants],
            last_whole_flow: vec![start; tunnels],
            whole: 0,
            bytes: 0,
            explained: 0,
        }
    }

    pub(super) fn record_outage(&mut self, tenants: Range<usize>, time: &Range<Duration>) {
        self.outages[tenants].iter_mut().for_each(|outages| outages.push(time.clone()));
    }

    /// Fails on a failed flow that no outage explains. An outage explains the flows that it overlaps, and also the
    /// next one, which finds the tunnel dead.
    pub(super) fn record(&mut self, event: &Event) -> Result<()> {
        match *event {
            Event::Dialled => {}
            Event::Whole { tunnel, began, bytes } => {
                self.last_whole_flow[tunnel] = began;
                self.whole += 1;
                self.bytes += bytes;
            }
            Event::Failed { tunnel, since, at, ref reason } => {
                let tenant = tunnel % self.outages.len();
                ensure!(
                    self.outages[tenant].iter().any(|outage| outage.start <= at && since <= outage.end),
                    "a flow in tunnel {tunnel} failed, though nothing was done to tenant {tenant}: {reason}"
                );
                self.explained += 1;
            }
        }
        Ok(())
    }

    pub(super) fn check_progress(&self, now: Duration) -> Result<()> {
        for (tunnel, &last_whole_flow) in self.last_whole_flow.iter().enumerate() {
            let outage_end = self.last_outage_end(tunnel);
            if now > last_whole_flow.max(outage_end) + STALL {
                bail!("tunnel {tunnel} hangs: it has carried no flow for {STALL:?}");
            }
        }
        Ok(())
    }

    /// Whether each tunnel has carried a whole flow since its tenant's last outage.
    pub(super) fn has_recovered(&self) -> bool {
        self.last_whole_flow
            .iter()
            .enumerate()
            .all(|(tunnel, &last_whole_flow)| last_whole_flow > self.last_outage_end(tunnel))
    }

    fn last_outage_end(&self, tunnel: usize) -> Duration {
        self.outages[tunnel % self.outages.len()].last().map_or(Duration::ZERO, |outage| outage.end)
    }
}

impl fmt::Display for FlowChecker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (whole, megabytes, explained) = (self.whole, self.bytes as f64 / 1e6, self.explained);
        write!(f, "{whole} whole flows of {megabytes:.1} MB in all; {explained} reset by an outage")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn checker() -> FlowChecker {
        let mut checker = FlowChecker::new(2, 4, at(1));
        checker.record_outage(1..2, &(at(10)..at(12)));
        checker
    }

    #[test]
    fn a_failure_needs_an_outage_of_its_own_tenant_at_the_time() {
        for (tunnel, since, end, explained) in
            [(3, 5, 11, true), (3, 11, 30, true), (2, 5, 11, false), (3, 5, 9, false), (3, 13, 14, false)]
        {
            let event = Event::Failed { tunnel, since: at(since), at: at(end), reason: String::new() };
            assert_eq!(checker().record(&event).is_ok(), explained, "tunnel {tunnel}, {since} to {end}");
        }
    }

    #[test]
    fn one_silent_tunnel_is_a_hang() -> Result<()> {
        let mut checker = checker();
        for tunnel in 0..4 {
            assert!(!checker.has_recovered());
            assert!(checker.check_progress(at(13) + STALL).is_err());
            checker.record(&Event::Whole { tunnel, began: at(20), bytes: 1 })?;
        }
        assert!(checker.has_recovered());
        checker.check_progress(at(13) + STALL)
    }
}
