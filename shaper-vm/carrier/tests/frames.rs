//! The framing, with honest and with hostile streams.

mod script;

use pacer_carrier::frame::LENGTHS;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::script::{deframe, framed};

fn datagrams() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let length = prop_oneof![LENGTHS, 32..300_usize, Just(*LENGTHS.start()), Just(*LENGTHS.end())];
    let datagram =
        |(length, first): (usize, u8)| (0..=u8::MAX).cycle().skip(first.into()).take(length).collect();
    vec((length, any::<u8>()).prop_map(datagram), 0..8)
}

fn cuts() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![1..4_usize, 1..20_000_usize], 0..6)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn datagrams_survive_any_cutting_of_their_stream(datagrams in datagrams(), cuts in cuts()) {
        prop_assert_eq!(deframe(&framed(&datagrams), &cuts), (datagrams, false));
    }

    #[test]
    fn a_bad_length_is_refused_after_the_datagrams_before_it(
        datagrams in datagrams(), length in prop_oneof![0..32_u16, 8973_u16..], cuts in cuts(),
    ) {
        let stream = [framed(&datagrams), length.to_be_bytes().into()].concat();
        prop_assert_eq!(deframe(&stream, &cuts), (datagrams, true));
    }

    #[test]
    fn a_damaged_stream_reads_the_same_however_it_is_cut(
        datagrams in datagrams(), junk in vec(0..40_u8, 0..200), place: prop::sample::Index, cuts in cuts(),
    ) {
        let mut stream = framed(&datagrams);
        let place = place.index(stream.len() + 1);
        stream.splice(place..place, junk);
        prop_assert_eq!(deframe(&stream, &cuts), deframe(&stream, &[]));
    }
}
