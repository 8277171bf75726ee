//! The packet parsers, and what the engine does with packets that are not authentic.

mod script;

use pacer_engine::wire::{Ack, Content, Header, Label, Note, Remark};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const NUMBERS: u64 = 1 << 48;

/// Bytes whose first four are small, as kinds, versions and flags are.
fn datagram() -> impl Strategy<Value = Vec<u8>> {
    ([0..12u8, 0..3, 0..4, 0..2], prop::collection::vec(any::<u8>(), 0..1400)).prop_map(
        |(mut front, rest)| {
            front[0] = front[0] % 6 + 0x10 * (front[0] / 6);
            [&front[..], &rest].concat()
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_header_round_trips(number in 0..NUMBERS, (is_cell, generation, tunnel, salt) in any::<(bool, u8, u32, u64)>()) {
        let header = Header { is_cell, generation, number, tunnel, salt };
        let bytes = header.emit();
        prop_assert_eq!(Header::parse(&bytes), Some(header));
        prop_assert!((0..bytes.len()).all(|len| Header::parse(&bytes[..len]).is_none()));
    }

    #[test]
    fn a_label_round_trips(slot in 0..NUMBERS, (exchange, last, term) in any::<(u32, bool, u8)>()) {
        let label = Label { exchange, slot, last, term };
        for content in [Content::Empty, Content::Memo, Content::Payload] {
            let bytes = label.emit(content);
            prop_assert_eq!(Label::parse(&bytes), Some((label, content)));
            prop_assert!((0..bytes.len()).all(|len| Label::parse(&bytes[..len]).is_none()));
        }
    }

    #[test]
    fn a_note_round_trips(
        end in 0..NUMBERS,
        (delay, runs, generation, token) in any::<(u32, [(u16, u16); Ack::RUNS], u8, u64)>(),
    ) {
        for remark in [Remark::None, Remark::Challenge(token), Remark::Response(token), Remark::Close] {
            let note = Note { ack: Ack { end, delay, runs }, generation, remark };
            let bytes = note.emit(Content::Memo);
            prop_assert_eq!(Note::parse(&bytes), Some((note, Content::Memo)));
            prop_assert!((0..bytes.len()).all(|len| Note::parse(&bytes[..len]).is_none()));
            prop_assert_eq!(Note::parse(&note.emit(Content::Payload)), None);
        }
    }

    #[test]
    fn parsers_take_any_bytes(bytes in datagram()) {
        (0..bytes.len()).for_each(|start| script::parse(&bytes[start..]));
    }

    #[test]
    fn garbage_draws_no_reply(bytes in datagram()) {
        script::knock(&bytes);
    }

    #[test]
    fn forgeries_and_replays_leave_the_wire_unchanged(steps in prop::collection::vec(any::<u8>(), 0..600)) {
        script::meddle(&steps);
    }
}
