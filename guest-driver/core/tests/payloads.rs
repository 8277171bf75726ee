//! The payload parser, and a guest whose peer and shaper say anything that is well formed.

mod script;

use pacer_core::Reason;
use pacer_core::frame::{self, Data, Frame, Preamble, State};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const OFFSETS: u64 = 1 << 62;
const TEXT: &[u8] = b"Any stretch of a stream will do here, provided that its bytes are not all alike.";

fn frame() -> impl Strategy<Value = Frame<'static>> {
    prop_oneof![
        (any::<(u32, bool)>(), 0..OFFSETS, 0..=TEXT.len()).prop_map(
            |((flow, fin), offset, len)| Frame::Data(Data { flow, offset, fin, bytes: &TEXT[..len] })
        ),
        (any::<(u32, u32, u16, u16, bool)>(), 0..OFFSETS, 0..12u64).prop_map(
            |((flow, room, change, echo, ask), received, code)| {
                Frame::State(State {
                    flow,
                    received,
                    room,
                    change,
                    echo,
                    ask,
                    reset: Reason::from_code(code),
                })
            }
        ),
        any::<u32>().prop_map(Frame::Gone),
    ]
}

fn preamble() -> impl Strategy<Value = Preamble> {
    (1u16.., any::<(u16, u32)>()).prop_map(|(from, (to, pulse))| Preamble { from, to, pulse })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn frames_round_trip_as_far_as_they_fit(preamble in preamble(), frames in vec(frame(), 0..30), len in 8..1200usize) {
        let (payload, count) = script::build(preamble, &frames, len);
        let (read, read_frames) = frame::parse(&payload).unwrap();
        prop_assert_eq!((read, &read_frames.collect::<Vec<_>>()[..]), (preamble, &frames[..count]));
    }

    #[test]
    fn a_payload_cut_short_yields_only_whole_frames(preamble in preamble(), frames in vec(frame(), 0..8)) {
        let (payload, _) = script::build(preamble, &frames, 800);
        for len in 0..payload.len() {
            let read = frame::parse(&payload[..len]).map(|(_, frames)| frames.collect::<Vec<_>>());
            prop_assert!(read.map_or(len < 8, |read| frames.starts_with(&read)));
        }
    }

    #[test]
    fn the_parser_takes_any_bytes(bytes in vec(prop_oneof![4 => Just(0), 2 => 1..4u8, 1 => any::<u8>()], 0..300)) {
        (0..bytes.len()).for_each(|start| script::parse(&bytes[start..]));
    }

    #[test]
    fn a_guest_stays_within_its_limits_and_frees_everything(steps in vec(any::<u8>(), 0..8000)) {
        script::run(&steps);
    }
}

#[test]
fn an_offset_near_overflow_ends_the_payload() {
    let far = Frame::Data(Data { flow: 0, offset: OFFSETS, fin: false, bytes: TEXT });
    let preamble = Preamble { from: 1, to: 0, pulse: 0 };
    let (payload, _) = script::build(preamble, &[Frame::Gone(1), far, Frame::Gone(2)], 200);
    assert!(frame::parse(&payload).unwrap().1.eq([Frame::Gone(1)]));
}
