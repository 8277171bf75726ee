//! Exchanges toward a back end that start with the requests that a guest serves, whether it needs them or not.

use alloc::collections::{BTreeMap, BinaryHeap};
use core::cmp::Reverse;

use pacer_vocabulary::{Exchange, Nanos, Schedule};

use crate::planner::MOST_WAITING;
use crate::{Planner, Tunnel};

#[derive(Debug, Default)]
pub(crate) struct Calls {
    /// The outward tunnels whose class is anchored.
    tunnels: BTreeMap<u32, pacer_vocabulary::Calls>,
    /// When each call that has not begun is due, and in which tunnel.
    due: BinaryHeap<Reverse<(Nanos, u32)>>,
}

impl Calls {
    pub(crate) fn enrol(&mut self, index: u32, tunnel: &Tunnel) {
        if let Schedule::Exchange(Exchange { anchored: Some(calls), .. }) = tunnel.terms.class.schedule
            && tunnel.is_client()
        {
            self.tunnels.insert(index, calls);
        }
    }

    pub(crate) fn dismiss(&mut self, index: u32) {
        if self.tunnels.remove(&index).is_some() {
            self.due.retain(|&Reverse((_, tunnel))| tunnel != index);
        }
    }

    pub(crate) fn has(&self, index: u32) -> bool {
        self.tunnels.contains_key(&index)
    }

    pub(crate) fn next(&self) -> Option<Nanos> {
        self.due.peek().map(|&Reverse((time, _))| time)
    }
}

impl Planner {
    /// Whether any outward tunnel has an anchored class.
    pub fn makes_calls(&self) -> bool {
        !self.calls.tunnels.is_empty()
    }

    /// Books the calls for requests that became complete at these times.
    pub fn book_calls(&mut self, anchors: &[Nanos]) {
        let Calls { tunnels, due } = &mut self.calls;
        let calls = anchors.iter().flat_map(|anchor| {
            tunnels.iter().flat_map(move |(&index, calls)| {
                (0..calls.count.into()).map(move |call| Reverse((anchor + call * calls.spacing, index)))
            })
        });
        due.extend(calls.take(MOST_WAITING - due.len()));
    }

    /// Starts the calls that are due. A tunnel that has fallen far behind skips them.
    pub(crate) fn open_calls(&mut self, now: Nanos) {
        while let Some(&Reverse((time, index))) = self.calls.due.peek()
            && time <= now
        {
            self.calls.due.pop();
            let has_room = |tunnel: &Tunnel| tunnel.requests.len() < tunnel.terms.exchanges as usize;
            if self.waiting < MOST_WAITING && self.tunnel(index).is_some_and(has_room) {
                self.enqueue(index, 0, time);
            }
        }
    }
}
