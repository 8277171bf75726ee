//! CoDel (RFC 8289): drops from a queue that has stood for a while, ever more often, until its sender slows.

use std::time::Duration;

use tokio::time::Instant;

/// How long a queue may stand before the first drop.
const INTERVAL: Duration = Duration::from_millis(100);
/// A queue that stands again within this time goes on at the rate of drops that controlled it.
const MEMORY: Duration = INTERVAL.saturating_mul(16);

#[derive(Default)]
pub(super) struct Codel {
    /// Since when every packet has waited longer than the target.
    above_since: Option<Instant>,
    is_dropping: bool,
    next_drop: Option<Instant>,
    count: u32,
    /// `count` when the dropping began.
    first_count: u32,
}

impl Codel {
    /// Whether to drop the packet that leaves the queue now.
    pub(super) fn should_drop(&mut self, is_above_target: bool, now: Instant) -> bool {
        if !is_above_target {
            (self.above_since, self.is_dropping) = (None, false);
            return false;
        }
        if now < *self.above_since.get_or_insert(now) + INTERVAL {
            return false;
        }
        let from = match self.next_drop {
            Some(due) if self.is_dropping && now < due => return false,
            Some(due) if self.is_dropping => {
                self.count = self.count.saturating_add(1);
                due
            }
            last => {
                let is_recent = last.is_some_and(|last| now < last + MEMORY);
                self.count = if is_recent { (self.count - self.first_count).max(1) } else { 1 };
                (self.first_count, self.is_dropping) = (self.count, true);
                now
            }
        };
        self.next_drop = Some(from + INTERVAL.div_f64(f64::from(self.count).sqrt()));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drops_begin_after_an_interval_quicken_and_resume_at_their_last_rate() {
        let (mut codel, start) = (Codel::default(), Instant::now());
        let drops: Vec<u64> = (0..700)
            .filter(|&at| codel.should_drop(!(400..500).contains(&at), start + Duration::from_millis(at)))
            .collect();
        assert_eq!(drops, [100, 200, 271, 329, 379, 600, 650, 695]);
    }
}
