//! Logs the limits that clients have met, at a bounded rate.

use std::time::{Duration, Instant};

use pacer_abi::{Limit, Refusal, Refusals};
use tracing::warn;

use crate::names::Names;

/// The least time between two lines about one limit.
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct RefusalLog {
    /// For each limit, its count at the last line, and when that was.
    logged: [(u64, Option<Instant>); Limit::ALL.len()],
}

impl RefusalLog {
    pub(crate) fn record(&mut self, refusals: &Refusals, names: &Names) {
        for (&limit, (logged, at)) in Limit::ALL.iter().zip(&mut self.logged) {
            let Refusal { count, peer, holder } = refusals.get(limit);
            if count == *logged || at.is_some_and(|at| at.elapsed() < PERIOD) {
                continue;
            }
            let who = match holder {
                Some(holder) => format!("client {} at {peer}", names.printable(holder)),
                None => format!("the tunnel with {peer}"),
            };
            let (what, fix) = describe(limit);
            warn!("refused {what} of {who}: {limit}; {fix} ({count} refused so far)");
            (*logged, *at) = (count, Some(Instant::now()));
        }
    }
}

/// What a limit refuses, and the setting that moves it.
fn describe(limit: Limit) -> (&'static str, &'static str) {
    match limit {
        Limit::Tunnels => ("a tunnel", "raise `tunnels` in [shaper], or the provider's quota"),
        Limit::ClientTunnels => ("a tunnel", "raise `tunnels` in [client]"),
        Limit::Lanes => ("a lane", "raise `lanes` in [shaper], or the provider's quota of `exchanges`"),
        Limit::ClientLanes => ("a lane", "raise `lanes` in [client]"),
        Limit::Flows => ("a flow", "lower `flows` in [client], or add a server"),
        Limit::ClientFlows => ("a flow", "raise `flows` in [client]"),
        Limit::Memory => ("buffers to a flow", "lower `memory` in [client], or run fewer transfers at once"),
        Limit::ClientMemory => ("buffers to a flow", "raise `memory` in [client]"),
        Limit::Expired => ("a tunnel", "it needs a new one, from `pacer issue`"),
        Limit::Revoked => ("a tunnel", "if that is a mistake, see the file of --revoked"),
        Limit::Stale => ("a tunnel", "set both clocks by NTP"),
        _ => {
            ("a request", "the server needs a faster pace in [queue], or more `cells` or `lanes` in [shaper]")
        }
    }
}
