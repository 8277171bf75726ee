//! The part of the ledger that all tenants share: batches that missed their deadlines.

use pacer_abi::{Baseline, Leak, Ledger, absence_bits, code_bits};

/// How a batch missed its deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Miss {
    /// How many boundaries late it left.
    pub epochs_late: u64,
    /// The bits that say which turns outlasted a [`Mask`](crate::Mask)'s allowance, and by how much.
    pub turn_bits: u64,
    /// Whether a shaper with no work would have been late too.
    pub by_host: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Deadlines {
    pub(crate) ledger: Ledger,
    /// Empty ones count, since preparing one can overrun too.
    batches: u64,
    since_last_miss: u64,
    host_misses: u64,
}

impl Deadlines {
    pub(crate) fn count_batch(&mut self) {
        self.batches += 1;
        self.since_last_miss += 1;
    }

    pub(crate) fn charge(&mut self, Miss { epochs_late, turn_bits, by_host }: Miss) {
        let which = code_bits(core::mem::take(&mut self.since_last_miss));
        self.ledger.charge(Leak::MissedDeadline, which + code_bits(epochs_late) + turn_bits);
        self.host_misses += u64::from(by_host);
    }

    pub(crate) fn baseline(&self) -> Baseline {
        let Self { batches, host_misses, since_last_miss, .. } = *self;
        let misses = self.ledger.entry(Leak::MissedDeadline).count;
        Baseline { batches, misses, host_misses, absence_bits: absence_bits(since_last_miss) }
    }
}

#[cfg(test)]
mod tests {
    use pacer_abi::Entry;

    use super::*;

    #[test]
    fn a_miss_is_charged_for_saying_which_batch_was_late_and_by_how_much_and_so_is_none() {
        let mut deadlines = Deadlines::default();
        (0..100).for_each(|_| deadlines.count_batch());
        assert_eq!(
            deadlines.baseline(),
            Baseline { batches: 100, misses: 0, host_misses: 0, absence_bits: 7 }
        );
        deadlines.charge(Miss { epochs_late: 2, turn_bits: 0, by_host: true });
        assert_eq!(deadlines.ledger.entry(Leak::MissedDeadline), Entry { count: 1, bits: 13 + 3 });
        assert_eq!(
            deadlines.baseline(),
            Baseline { batches: 100, misses: 1, host_misses: 1, absence_bits: 0 }
        );
    }
}
