//! Anchored classes. Each request that a guest serves starts a fixed number of exchanges toward its back end, whether
//! it needs them or not.

use alloc::collections::{BTreeMap, BinaryHeap};
use core::cmp::Reverse;

use pacer_vocabulary::{Calls, Exchange, Schedule};

use super::MAX_WAITING;
use crate::{Instant, Planner, Tunnel, TunnelId};

#[derive(Debug, Default)]
pub(super) struct Anchored {
    /// The outward tunnels whose class is anchored.
    tunnels: BTreeMap<TunnelId, Calls>,
    /// When each exchange that has not begun is due, and in which tunnel.
    due: BinaryHeap<Reverse<(Instant, TunnelId)>>,
    /// Whether the engine knows of `tunnels` as they are.
    is_known: bool,
}

impl Anchored {
    pub(super) fn add(&mut self, id: TunnelId, tunnel: &Tunnel) {
        if let Schedule::Exchange(Exchange { anchored: Some(calls), .. }) = tunnel.terms.class.schedule
            && tunnel.is_client()
        {
            self.tunnels.insert(id, calls);
            self.is_known = false;
        }
    }

    pub(super) fn remove(&mut self, id: TunnelId) {
        if self.tunnels.remove(&id).is_some() {
            self.due.retain(|&Reverse((_, tunnel))| tunnel != id);
            self.is_known = false;
        }
    }

    pub(super) fn has(&self, id: TunnelId) -> bool {
        self.tunnels.contains_key(&id)
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.due.peek().map(|&Reverse((time, _))| time)
    }
}

impl Planner {
    /// Whether any outward tunnel has an anchored class.
    pub fn has_anchored_tunnels(&self) -> bool {
        !self.anchored.tunnels.is_empty()
    }

    /// Whether it is new, or its anchored tunnels have changed since the last call.
    pub fn take_anchored_change(&mut self) -> bool {
        !core::mem::replace(&mut self.anchored.is_known, true)
    }

    /// Schedules the anchored exchanges for requests that became complete at these times.
    pub fn schedule_anchored(&mut self, anchors: &[Instant]) {
        let Anchored { tunnels, due, .. } = &mut self.anchored;
        let starts = anchors.iter().flat_map(|&anchor| {
            tunnels.iter().flat_map(move |(&id, calls)| {
                (0..calls.count.into()).map(move |call| Reverse((anchor + call * calls.spacing, id)))
            })
        });
        due.extend(starts.take(MAX_WAITING - due.len()));
    }

    /// Starts the anchored exchanges that are due. A tunnel that has fallen far behind skips them.
    pub(super) fn start_anchored(&mut self, now: Instant) {
        while let Some(&Reverse((time, id))) = self.anchored.due.peek()
            && time <= now
        {
            self.anchored.due.pop();
            let has_room = |tunnel: &Tunnel| tunnel.requests.len() < tunnel.terms.exchanges as usize;
            if self.waiting_requests < MAX_WAITING && self.tunnel(id).is_some_and(has_room) {
                self.enqueue(id, 0, time);
            }
        }
    }
}
