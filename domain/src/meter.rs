//! The gate's part of the ledger: each boundary, those for which a guest was late, and what it can tell its clients by the times of its reads and writes.
//!
//! Take the bytes of its flows as given. The guest still chooses how many of them cross at each boundary, in which order, how many it
//! reads, and when it closes. The headers of its frames say all of that. So the charge is the length of a prefix code for those headers,
//! as it is for the events in the rest of the ledger.

use std::mem::take;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::{Entry, Leak, Ledger, absence_bits, code_bits};
use pacer_core::Reason;
use pacer_core::frame::{self, Frame, Trailer};

/// The bits that tell the three kinds of frame and the end of a payload apart.
const KIND_BITS: u64 = 2;

/// What takes a payload to the shaper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Carrier {
    /// A cell in this lane.
    Lane(u32),
    /// The memo of this tunnel.
    Memo(u32),
}

#[derive(Debug, Default)]
pub(crate) struct Meter {
    boundaries: u64,
    late: Entry,
    /// The boundaries since the last for which the guest was late.
    on_time: u64,
    /// The charge for payloads.
    bits: u64,
    /// The crossings since the last payload that was charged.
    quiet: u64,
    /// That payload's carrier, the flow of the last frame, and what the last state said. To repeat one of them costs a bit.
    carrier: Option<Carrier>,
    flow: Option<u32>,
    state: Option<(u32, u64, Option<Reason>)>,
}

impl Meter {
    pub(crate) fn ledger(&self) -> Ledger {
        let mut ledger = Ledger::default();
        ledger.add(Leak::MissedDeadline, self.late);
        ledger.add(Leak::Interval, Entry { count: self.boundaries, bits: self.boundaries + self.bits() });
        ledger
    }

    /// The charge for payloads, and for having sent none since.
    fn bits(&self) -> u64 {
        self.bits + absence_bits(self.quiet)
    }

    /// A crossing has come, after so many boundaries without one. A guest that is still booting is not called late for those.
    pub(crate) fn on_crossing(&mut self, late: u64, is_booting: bool) {
        self.boundaries += late + 1;
        if late > 0 && !is_booting {
            self.late.count += late;
            self.late.bits += number_bits(take(&mut self.on_time)) + late - 1;
        }
        (self.on_time, self.quiet) = (self.on_time + 1, self.quiet + 1);
    }

    /// Charges a payload that will cross next.
    pub(crate) fn charge(&mut self, carrier: Carrier, payload: &[AtomicU64]) {
        let payload: Vec<u8> = payload.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect();
        let (mut frame_bits, mut closes) = (0, 0);
        if let Some((_, mut frames)) = frame::parse(&payload) {
            frame_bits = frames.by_ref().map(|frame| self.frame_bits(frame)).sum();
            let bytes =
                |trailer| if let Trailer::Closes(entries) = trailer { entries.len() as u64 } else { 0 };
            closes = frames.trailers().map(bytes).sum();
        }
        let index = match carrier {
            // This only shows that the guest is alive. An empty cell still takes a slot, and so delays the next.
            Carrier::Memo(_) if frame_bits + closes == 0 => return,
            Carrier::Memo(index) | Carrier::Lane(index) => index,
        };
        let place = unless_repeated(&mut self.carrier, carrier, 1 + number_bits(index));
        self.bits += number_bits(take(&mut self.quiet))
            + place
            + frame_bits
            + KIND_BITS
            + number_bits(closes)
            + 8 * closes;
    }

    fn frame_bits(&mut self, frame: Frame<'_>) -> u64 {
        let (flow, fields) = match frame {
            Frame::Data(data) => (data.flow, 1 + number_bits(data.bytes.len() as u64)),
            // The client knows what the guest has received. The credit beyond that shows what it has read.
            Frame::State(state) => {
                let said = (state.flow, state.received + u64::from(state.room), state.reset);
                let reset = state.reset.map_or(0, |reason| reason as u64);
                let bits = number_bits(state.room) + number_bits(reset);
                (state.flow, unless_repeated(&mut self.state, said, bits))
            }
            Frame::Gone(flow) => (flow, 0),
        };
        KIND_BITS + unless_repeated(&mut self.flow, flow, number_bits(flow)) + fields
    }
}

/// The length of the code for a number that may be 0.
fn number_bits(number: impl Into<u64>) -> u64 {
    code_bits(number.into() + 1)
}

/// One bit says whether a value is the same as the last. If it is not, its own `bits` follow.
fn unless_repeated<T: Copy + PartialEq>(last: &mut Option<T>, value: T, bits: u64) -> u64 {
    1 + if last.replace(value) == Some(value) { 0 } else { bits }
}

#[cfg(test)]
mod tests {
    use pacer_core::frame::{Builder, Preamble, State};

    use super::*;

    fn payload(write: impl FnOnce(&mut Builder<'_>)) -> Vec<AtomicU64> {
        let mut bytes = [0; 256];
        let mut builder = Builder::new(&mut bytes, Preamble { from: 1, to: 1, pulse: 7 });
        write(&mut builder);
        bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word).into()).collect()
    }

    fn charge_for(meter: &mut Meter, carrier: Carrier, payload: &[AtomicU64]) -> u64 {
        let before = meter.bits();
        meter.charge(carrier, payload);
        meter.bits() - before
    }

    /// Kraft's inequality, which holds for every prefix code. With it, no way of choosing among the timings tells more than the mean charge.
    #[test]
    fn the_charges_for_all_timings_of_the_same_bytes_weigh_less_than_one() {
        const BYTES: u32 = 8;
        // After each byte comes one in the same frame, in the next frame, in the next cell, or in the next interval.
        let charges = (0..4_u32.pow(BYTES - 1)).map(|timing| {
            let (mut meter, mut frames) = (Meter::default(), vec![1]);
            for cut in (0..BYTES - 1).map(|byte| timing >> (2 * byte) & 3).chain([2]) {
                if cut >= 2 {
                    let cell = payload(|cell| {
                        frames.drain(..).for_each(|len| _ = cell.data(1, 0, len, false).unwrap())
                    });
                    meter.charge(Carrier::Lane(0), &cell);
                }
                if cut == 3 {
                    meter.on_crossing(0, false);
                }
                if cut > 0 {
                    frames.push(0);
                }
                *frames.last_mut().unwrap() += 1;
            }
            meter.bits()
        });
        // What every timing is charged would hide a code that is too short.
        let charges: Vec<_> = charges.collect();
        let shared = charge_for(&mut Meter::default(), Carrier::Lane(0), &payload(|_| ()));
        assert!(charges.iter().map(|&bits| 0.5_f64.powf((bits - shared) as f64)).sum::<f64>() <= 1.0);
    }

    #[test]
    fn a_memo_is_charged_for_what_the_guest_has_read_and_not_for_its_pulse() {
        let state = |received, room| {
            let state = State { flow: 1, received, room, change: 0, echo: 0, ask: false, reset: None };
            payload(|memo| memo.state(&state).unwrap())
        };
        let mut meter = Meter::default();
        let memos = [payload(|_| ()), state(0, 1000), state(400, 600), state(400, 1000)];
        assert_eq!(memos.map(|memo| charge_for(&mut meter, Carrier::Memo(0), &memo)), [0, 34, 9, 29]);
    }
}
