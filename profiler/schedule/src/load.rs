//! Cutting the traffic of steady classes into loads: bursts of one tunnel's flows, separated by idle time.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use pacer_abi::{Class, Nanos, Schedule, Steady};
use pacer_core::{Record, Step};

use crate::log::Header;
use crate::sample::LATEST;

/// Bytes that passed the server's guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// When they arrived or were written.
    pub time: Nanos,
    /// How many. The opening of a flow has none.
    pub bytes: u64,
    /// Whether the server's application wrote them.
    pub is_down: bool,
}

/// All that one page load moved, in order. Times run from its start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Load(pub Vec<Transfer>);

impl Load {
    /// Its bytes in one direction.
    pub fn bytes(&self, is_down: bool) -> u64 {
        self.0.iter().filter(|transfer| transfer.is_down == is_down).map(|transfer| transfer.bytes).sum()
    }
}

/// The schedule of the class with this number, if it is steady.
pub(crate) fn steady(classes: &[Class], number: usize) -> Option<Steady> {
    match classes.get(number)?.schedule {
        Schedule::Steady(steady) => Some(steady),
        Schedule::Exchange(_) => None,
    }
}

/// What a log holds of steady classes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Each flow's class and tunnel.
    flows: BTreeMap<u64, (usize, u64)>,
    tunnels: BTreeMap<(usize, u64), Vec<Transfer>>,
    /// When records were dropped, in order.
    gaps: Vec<RangeInclusive<Nanos>>,
    now: Nanos,
}

impl Traffic {
    pub(crate) fn take(&mut self, header: &Header, Record { time, flow, step, value }: Record) {
        let (before, time) = (self.now, time.max(self.now));
        self.now = time;
        let class = usize::try_from(value).unwrap_or(usize::MAX);
        match (step, self.flows.get_mut(&flow)) {
            (Step::Dropped, _) => self.gaps.push(before..=time),
            (Step::Open, _) if steady(&header.classes, class).is_some() => {
                self.flows.insert(flow, (class, 0));
            }
            (Step::Tunnel, Some(key)) => {
                key.1 = value;
                self.tunnels.entry(*key).or_default().push(Transfer { time, bytes: 0, is_down: false });
            }
            (Step::Arrival | Step::Write, Some(key)) => {
                let is_down = step == Step::Write;
                self.tunnels.entry(*key).or_default().push(Transfer { time, bytes: value, is_down });
            }
            _ => {}
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    /// The loads of a class, and how many other bursts it had: those that dropped records may have cut, and
    /// those with bytes in one direction alone, such as the close of an idle connection.
    pub fn loads(&self, header: &Header, class: usize, idle: Nanos) -> (Vec<Load>, usize) {
        let (mut loads, mut others) = (Vec::new(), 0);
        let Some(Steady { spacing, .. }) = steady(&header.classes, class) else { return (loads, others) };
        for (_, transfers) in self.tunnels.range((class, 0)..=(class, u64::MAX)) {
            let mut rest = &transfers[..];
            while let Some(&Transfer { time: start, .. }) = rest.first() {
                // A tunnel is not idle while it sends what was written.
                let (mut busy, mut burst) = (start, Vec::new());
                for &transfer in rest {
                    if transfer.time.saturating_sub(busy) > idle {
                        break;
                    }
                    let cells = if transfer.is_down { transfer.bytes / header.capacity } else { 0 };
                    busy = busy.max(transfer.time).saturating_add(cells.saturating_mul(spacing));
                    burst.push(Transfer { time: (transfer.time - start).min(LATEST), ..transfer });
                }
                rest = &rest[burst.len()..];
                let gap = self.gaps.partition_point(|gap| gap.end().saturating_add(idle) < start);
                let is_cut = self.gaps.get(gap).is_some_and(|gap| *gap.start() <= busy.saturating_add(idle));
                match Load(burst) {
                    load if !is_cut && load.bytes(true) > 0 && load.bytes(false) > 0 => loads.push(load),
                    _ => others += 1,
                }
            }
        }
        (loads, others)
    }
}
