//! The bounds against the paper's formulas, and against every timing that small cases can show.

use std::collections::BTreeSet;

use pacer_timing::Nanos;
use pacer_timing::mitigation::{Bits, Mitigator, Penalty, RequestType, Steps, Verdict};

type Subject = Mitigator<Vec<RequestType>>;

const POLICIES: [Penalty; 4] = [Penalty::Local, Penalty::Global, Penalty::Grace(0), Penalty::Grace(1)];

fn doubling(types: usize, penalty: Penalty, worst: Nanos) -> Subject {
    Mitigator::new(vec![Steps::doubling(1).into(); types], penalty, worst)
}

/// When each output leaves, for requests of these types and arrival times that take so much work.
fn observe(mitigator: &mut Subject, requests: &[(usize, Nanos)], work: &[Nanos]) -> Vec<Nanos> {
    let (mut open, mut left) = (Vec::new(), vec![0; requests.len()]);
    let mut arrivals = requests.iter().enumerate().peekable();
    for now in 0.. {
        while let Some((index, &(kind, _))) = arrivals.next_if(|(_, request)| request.1 == now) {
            open.push((index, mitigator.start(kind, now), now + work[index]));
        }
        open.retain_mut(|(index, ticket, ready)| {
            left[*index] = now;
            mitigator.end(ticket, now, *ready <= now) != Verdict::Release
        });
        if open.is_empty() && arrivals.peek().is_none() {
            break;
        }
    }
    left
}

/// Every list of `length` numbers below `base`.
fn lists(base: u64, length: u32) -> impl Iterator<Item = Vec<u64>> {
    (0..base.pow(length))
        .map(move |number| (0..length).map(|place| number / base.pow(place) % base).collect())
}

#[track_caller]
fn assert_just_above(bits: Bits, exact: f64) {
    assert!((exact - 1e-9..=exact * 1.0001).contains(&bits.into()), "{} for {exact}", f64::from(bits));
}

#[test]
fn the_bounds_are_the_papers() {
    for requests in [0, 1, 2, 7, 1000, 100_000, u64::MAX] {
        let log = (requests as f64 + 1.0).log2();
        for (types, log_worst) in [(1, 6), (2, 10), (8, 18), (49, 40)] {
            let bound = |penalty| doubling(types, penalty, 1 << log_worst).bound(requests);
            let (r, log_tw) = (types as f64, f64::from(log_worst));
            assert_just_above(bound(Penalty::Global), (log_tw + 2.0) * log);
            assert_just_above(bound(Penalty::Local), (r * (log_tw + 1.0) + 1.0) * log);
            for l in 0..=5 {
                let epochs = (r - 1.0) * f64::from(l + 1) + log_tw + 2.0;
                assert_just_above(bound(Penalty::Grace(l)), epochs * log);
            }
        }
    }
}

#[test]
fn the_papers_settings_leak_at_most_6r_plus_15_epochs() {
    for types in 1..=49 {
        // In milliseconds. Epochs are whole, so the paper's log 300000 = 18.2 counts as 18 here and 19 there.
        let simple = doubling(types, Penalty::Grace(5), 300_000);
        assert_eq!(simple.most_epochs() + 1, 6 * types as u64 + 15);
        let steps = Steps::table(&[50, 100, 150, 200, 250]).unwrap();
        let tuned = Mitigator::new(vec![steps.into(); types], Penalty::Grace(5), 300_000);
        for requests in [1, 100, 100_000] {
            let paper = (6.0 * types as f64 + 15.0) * (requests as f64 + 1.0).log2();
            assert!(tuned.bound(requests) < simple.bound(requests));
            assert!(f64::from(simple.bound(requests)) <= paper);
        }
    }
}

#[test]
fn no_enumeration_of_timings_exceeds_the_bound() {
    const WORST: Nanos = 5;
    let mixed = vec![Steps::doubling(2).into(), Steps::table(&[1, 2, 3]).unwrap().into()];
    for penalty in POLICIES {
        for fresh in [doubling(2, penalty, WORST), Mitigator::new(mixed.clone(), penalty, WORST)] {
            let mut most = 0;
            // All at once, overlapping, and one at a time.
            for (gap, kinds) in [0, 1, 9].into_iter().flat_map(|gap| lists(2, 4).map(move |k| (gap, k))) {
                let requests: Vec<_> =
                    (0..).zip(kinds).map(|(i, k)| (usize::from(k == 1), i * gap)).collect();
                let mut seen = BTreeSet::new();
                for work in lists(WORST + 1, 4) {
                    let mut mitigator = fresh.clone();
                    let times = observe(&mut mitigator, &requests, &work);
                    most = most.max(mitigator.mispredictions());
                    seen.insert((times, mitigator.leaked()));
                }
                assert!(seen.len() > 1 && (seen.len() as f64).log2() <= fresh.bound(4).into());
                // The ledger's figure: at most 2^b timings are charged b bits or fewer.
                for &(_, charged) in &seen {
                    let as_cheap = seen.iter().filter(|(_, other)| *other <= charged).count();
                    assert!((as_cheap as f64).log2() <= charged.into(), "{penalty:?} {requests:?}");
                }
            }
            assert!(most < fresh.most_epochs(), "{penalty:?}");
        }
    }
}

#[test]
fn the_most_epochs_can_be_reached() {
    for penalty in POLICIES {
        let mut mitigator = doubling(3, penalty, 100);
        observe(&mut mitigator, &[(0, 0), (1, 200), (2, 400)], &[100; 3]);
        assert_eq!(mitigator.mispredictions() + 1, mitigator.most_epochs(), "{penalty:?}");
    }
}

#[test]
fn each_policy_penalises_whom_it_says() {
    for (penalty, expected) in
        [(Penalty::Local, [8, 4, 1]), (Penalty::Global, [8, 8, 8]), (Penalty::Grace(1), [32, 32, 1])]
    {
        let mut mitigator = doubling(3, penalty, 1000);
        observe(&mut mitigator, &[(0, 0), (1, 50)], &[7, 3]);
        assert_eq!([0, 1, 2].map(|kind| mitigator.prediction(kind)), expected, "{penalty:?}");
    }
}

#[test]
fn a_request_past_the_worst_case_is_charged_but_slows_no_other_further() {
    let mut mitigator = doubling(1, Penalty::Local, 4);
    assert_eq!(observe(&mut mitigator, &[(0, 0), (0, 100)], &[30, 0]), [32, 104]);
    assert_eq!(mitigator.mispredictions(), 5);
}

#[test]
fn composed_mitigators_stay_within_their_composed_bounds() {
    let (first, second) = (doubling(1, Penalty::Global, 3), doubling(1, Penalty::Local, 40));
    let requests = [(0, 0), (0, 50), (0, 100)];
    let (mut alone, mut chained, mut both) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for work in lists(4, 3) {
        let times = observe(&mut first.clone(), &requests, &work);
        let delays: Vec<_> = times.iter().zip(requests).map(|(time, request)| time - request.1).collect();
        chained.insert(observe(&mut second.clone(), &requests, &delays));
        both.extend(
            lists(4, 3).map(|other| (times.clone(), observe(&mut second.clone(), &requests, &other))),
        );
        alone.insert(times);
    }
    let bounds = [first.bound(3), second.bound(3)];
    assert!(chained.len() <= alone.len() && both.len() > alone.len());
    assert!((chained.len() as f64).log2() <= Bits::sequential(bounds).into());
    assert!((both.len() as f64).log2() <= Bits::parallel(bounds).into());
    assert_eq!([Bits::sequential(bounds).ceil(), Bits::parallel(bounds).ceil()], [3 * 2, (3 + 7) * 2]);
}

#[test]
fn a_table_rises_and_then_doubles() {
    let steps = Steps::table(&[50, 100, 150]).unwrap();
    assert_eq!([0, 1, 2, 3, 4, u32::MAX].map(|level| steps.at(level)), [50, 100, 150, 300, 600, u64::MAX]);
    for bad in [vec![], vec![0], vec![2, 2], vec![2, 1], (1..=17).collect()] {
        assert_eq!(Steps::table(&bad), None);
    }
}
