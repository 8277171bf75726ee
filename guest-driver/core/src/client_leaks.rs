//! A client's entries in the ledger, as its server's operator sees them.
//!
//! Some leaks of a server's secrets happen at its client. The client therefore keeps their totals for each tunnel, and
//! repeats them in the spare room of its memos. That causes no packet, and a lost memo loses nothing.

use pacer_abi::{Entry, Leak, Ledger};

use crate::frame::Builder;

/// The kinds that a client reports. Both ends charge a reset for themselves.
const REPORTED: [Leak; 4] = [Leak::RequestSpill, Leak::LateClose, Leak::LeaseRenewal, Leak::ImmediateRelease];

/// A tunnel's totals: at a client those to report, and at a server those that it has heard of.
#[derive(Debug, Default)]
pub(crate) struct ClientLeaks([Entry; REPORTED.len()]);

impl ClientLeaks {
    fn total(&mut self, leak: Leak) -> Option<&mut Entry> {
        REPORTED.into_iter().zip(&mut self.0).find_map(|(kind, total)| (kind == leak).then_some(total))
    }

    pub(crate) fn charge(&mut self, leak: Leak, bits: u64) {
        if let Some(total) = self.total(leak) {
            *total = Entry { count: total.count.saturating_add(1), bits: total.bits.saturating_add(bits) };
        }
    }

    /// Ends a memo with the totals that are not zero, as far as it has room.
    pub(crate) fn write(&self, memo: &mut Builder<'_>) {
        let mut totals = REPORTED.into_iter().zip(self.0).filter(|(_, total)| total.count > 0);
        totals.try_for_each(|(leak, total)| memo.leak(leak, total));
    }

    /// Adds to `ledger` what is new in a total that the client reports.
    pub(crate) fn merge(&mut self, leak: Leak, reported: Entry, ledger: &mut Ledger) {
        let Some(known) = self.total(leak).filter(|known| reported.count > known.count) else { return };
        let (count, bits) =
            (reported.count.saturating_sub(known.count), reported.bits.saturating_sub(known.bits));
        ledger.add(leak, Entry { count, bits });
        *known = reported;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::{self, Frame, Preamble};

    #[test]
    fn a_server_counts_each_event_once_however_its_memos_arrive() {
        let (mut client, mut server, mut ledger) = <(ClientLeaks, ClientLeaks, Ledger)>::default();
        let [first, second] = [3, 4].map(|bits| {
            client.charge(Leak::LateClose, bits);
            let mut text = [0; 32];
            let mut memo = Builder::new(&mut text, Preamble { from: 1, to: 1, pulse: 0 });
            memo.gone(7).unwrap();
            client.write(&mut memo);
            text
        });
        for text in [first, second, first, second] {
            let mut frames = frame::parse(&text).unwrap().1;
            assert!(frames.by_ref().eq([Frame::Gone(7)]));
            for trailer in frames.trailers() {
                let crate::frame::Trailer::Leak(leak, total) = trailer else { panic!("{trailer:?}") };
                server.merge(leak, total, &mut ledger);
            }
        }
        assert_eq!(ledger.entry(Leak::LateClose), Entry { count: 2, bits: 7 });
    }
}
