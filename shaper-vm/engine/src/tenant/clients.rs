//! Who a tenant's clients are: which it still admits, and which it has refused.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Ending, Holder, Limit, Refusal, Report};
use pacer_plan::{Instant, KeyId, Refused, Role, Tunnel, TunnelId};

use super::Tenant;

impl<M: Deref<Target = [AtomicU64]>> Tenant<M> {
    /// Ends an inward tunnel if the configuration does not admit its client.
    pub(super) fn close_if_revoked(&mut self, id: TunnelId, now: Instant) {
        let Some(&Tunnel { role: Role::Server { key }, .. }) = self.planner.tunnel(id) else { return };
        let is_admitted = match self.handshakes.bearer(id) {
            Some(bearer) => self.directory.admits(&bearer),
            None => self.directory.key(key).is_some(),
        };
        if !is_admitted {
            self.planner.close_tunnel(id, Ending::Revoked, now);
        }
    }

    /// Tells the guest of the refusals since the last call.
    pub(super) fn report_refusals(&mut self) {
        let mut refusals = core::mem::take(&mut self.handshakes.refusals);
        while let Some((limit, Refused { count, peer, tunnel, key })) = self.planner.take_refusal() {
            refusals
                .add(limit, Refusal { count, peer, holder: key.and_then(|key| self.holder(tunnel, key)) });
        }
        for &limit in Limit::ALL.iter().filter(|&&limit| refusals.get(limit).count > 0) {
            self.port.end.report(&Report::Refused(limit, refusals.get(limit)));
            self.wakeups.urgent();
        }
    }

    /// The client with this key, which has or had this tunnel.
    fn holder(&self, tunnel: TunnelId, key: KeyId) -> Option<Holder> {
        let bearer = self.handshakes.bearer(tunnel).filter(|bearer| bearer.id == key);
        bearer.map(|bearer| bearer.holder()).or_else(|| self.directory.key_number(key).map(Holder::Key))
    }
}
