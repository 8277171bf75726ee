//! The arithmetic of phases, against a walk through the slots one by one.

use pacer_abi::{ClassOptions, Phase, Phases};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn phases() -> impl Strategy<Value = Vec<Phase>> {
    prop::collection::vec(
        (1..20u32, 100..900u64).prop_map(|(cells, spacing)| Phase { cells, spacing }),
        0..=4,
    )
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn times_and_counts_agree_with_the_spacings(list in phases(), rest in 100..900u64, first in 0..90usize, time in 0..20_000u64) {
        let phases = Phases::new(list.clone()).unwrap();
        let own = list.iter().flat_map(|phase| (0..phase.cells).map(|_| phase.spacing));
        let gaps: Vec<_> = own.chain(std::iter::repeat(rest)).take(400).collect();
        let time_of = |slot: usize| gaps[..slot].iter().sum::<u64>();
        prop_assert_eq!(phases.spacing_after(first as u64, rest), gaps[first]);
        prop_assert_eq!(phases.time_of(first as u64, rest), time_of(first));
        let within = (first..400).filter(|&slot| time_of(slot) - time_of(first) < time).count();
        prop_assert_eq!(phases.slots_within(first as u64, time, rest), within as u64);
    }

    #[test]
    fn options_have_one_encoding(down in phases(), up in phases(), at in 0..ClassOptions::WORDS, word in prop_oneof![0..2u64, any::<u64>()]) {
        let mut options = ClassOptions::NONE;
        (options.phases, options.up_phases) = (Phases::new(down).unwrap(), Phases::new(up).unwrap());
        let mut words = options.encode();
        prop_assert_eq!(ClassOptions::decode(words), Some(options));
        words[at] = word;
        prop_assert!(ClassOptions::decode(words).is_none_or(|other| other.encode() == words));
    }
}
