//! Logs the core's notices, and keeps the state that a listener or a client reads from them.

use std::collections::BTreeMap;
use std::time::Duration;

use pacer_abi::{Holder, Refusals};
use pacer_core::{Notice, Overrun};
use tracing::{debug, error, info, warn};

use crate::dial_log::DialLog;
use crate::names::Names;
use crate::refusals::RefusalLog;

#[derive(Default)]
pub(crate) struct NoticeLog {
    /// Why the shaper left out a part of the configuration.
    pub refusal: Option<String>,
    pub names: Names,
    limits: RefusalLog,
    /// One for each client of this core, by its number. A listener has none.
    pub dials: BTreeMap<u64, DialLog>,
}

impl NoticeLog {
    pub(crate) fn record_refusals(&mut self, refusals: &Refusals) {
        self.limits.record(refusals, &self.names);
    }

    pub(crate) fn record(&mut self, notice: Notice, holder: Option<Holder>) {
        let is_listener = self.dials.is_empty();
        let client =
            holder.map(|holder| format!(" (client {})", self.names.printable(holder))).unwrap_or_default();
        match notice {
            Notice::Attached => {
                // This shaper judges the configuration anew.
                self.refusal = None;
                debug!("attached to the shaper");
            }
            Notice::Detached(why) => warn!("lost the shaper: {why}"),
            Notice::TunnelUp(tunnel) if is_listener => {
                info!("the tunnel with {} is up, in class `{}`{client}", tunnel.peer, tunnel.class.name);
            }
            Notice::TunnelDown { peer, reason }
                if is_listener || self.dials.values().any(|log| log.is_to(peer)) =>
            {
                info!("the tunnel with {peer} ended: {reason}{client}");
            }
            // These do not say whose tunnel it is, so each client watches its own dial.
            Notice::TunnelUp(_) | Notice::TunnelDown { .. } => {}
            Notice::DialFailed { dial, reason } => {
                if let Some(log) = self.dials.values_mut().find(|log| log.dial == Some(dial)) {
                    log.attempt_failed(reason);
                }
            }
            Notice::Overrun { class, kind: Overrun::TooLarge { at_least, capacity } } => warn!(
                "overrun in class `{class}`: the response is at least {at_least} bytes and the class holds \
                 {capacity}, so its flow was reset; raise `cells`, or use a steady class"
            ),
            Notice::Overrun { class, kind: Overrun::Late { by } } => warn!(
                "overrun in class `{class}`: the response was late by {:.1?}, so its flow was reset; raise \
                 `delay`, slow the pace in [queue] if the server is busy, or allow it with overrun = \"extend\" \
                 and enough `leak_budget`",
                Duration::from_nanos(by)
            ),
            Notice::LateIndicator { class } => warn!(
                "the indicator for class `{class}` came too late and was ignored; give it sooner, or raise \
                 `indicator_at`"
            ),
            Notice::Rejected(why) => {
                error!("the shaper refused a part of the configuration: {why}");
                self.refusal = Some(why.to_string());
            }
        }
    }
}
