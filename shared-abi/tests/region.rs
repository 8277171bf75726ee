//! What each end does when the other lies, lags or restarts.

mod script;

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::layout::Header;
use pacer_abi::word::join;
use pacer_abi::{
    Attachment, Command, Event, Fault, Geometry, GuestEnd, Handle, MEMO_BYTES, Progress, ShaperEnd, Trouble,
    VERSION,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use script::{SMALL, assert_recovers, attached, region};

const LANE: Handle = Handle { index: 1, serial: 5 };

fn overwrite(region: &[AtomicU64], offset: usize, value: u64) {
    region[offset / 8].store(value, Relaxed);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_contents_make_either_end_panic(steps in prop::collection::vec(any::<u8>(), 0..6000)) {
        script::run(&steps);
    }

    #[test]
    fn a_region_full_of_garbage_serves_the_next_guest(garbage in prop::collection::vec(any::<u64>(), 1..50)) {
        let region = region();
        let mut ends = attached(&region);
        region.iter().zip(garbage.iter().cycle()).for_each(|(word, &value)| word.store(value, Relaxed));
        prop_assert!(!ends.0.poll_attach());
        prop_assert_eq!(ends.0.poll_command(), None);
        prop_assert!(ends.1.attachment().is_err());
        assert_recovers(&mut ends);
    }

    #[test]
    fn a_lying_command_index_cuts_the_guest_off(index in prop_oneof![0..1u64, 66..200u64, 200u64..]) {
        let region = region();
        let mut ends = attached(&region);
        prop_assert!(ends.1.send(&Command::Commit));
        prop_assert_eq!(ends.0.poll_command(), Some(Command::Commit));
        overwrite(&region, offset_of!(Header, guest.commands), index);
        prop_assert_eq!((ends.0.poll_command(), ends.0.incarnation()), (None, None));
        prop_assert_eq!(ends.1.attachment(), Err(Trouble::CutOff(Fault::Index)));
        assert_recovers(&mut ends);
    }

    #[test]
    fn a_lying_event_index_is_noticed_by_its_reader(index in 8193u64..) {
        let region = region();
        let (mut shaper, mut guest) = attached(&region);
        overwrite(&region, offset_of!(Header, shaper.events), index);
        prop_assert_eq!(guest.receive(&mut [0; 256]), Err(Trouble::Corrupt));
        overwrite(&region, offset_of!(Header, guest.events), index);
        while shaper.deliver(0, None, &[0; 256]).is_ok() {}
        prop_assert_eq!(shaper.fault(), Some(Fault::Index));
    }

    #[test]
    fn what_was_meant_for_another_serial_is_ignored(serial in prop_oneof![1..5u32, 6u32..]) {
        let region = region();
        let (mut shaper, mut guest) = attached(&region);
        shaper.reset(LANE);
        let (mut payload, mut memo) = ([0; 256], [0; MEMO_BYTES]);
        for (handle, heard) in [(Handle { serial, ..LANE }, false), (LANE, true)] {
            guest.queue(handle, 0, 3, &[9; 256]);
            guest.repair(handle, 0, Some(3));
            guest.indicate(handle, 2);
            guest.set_more(handle, true);
            guest.post(handle, 1, &[8; MEMO_BYTES]);
            prop_assert_eq!(shaper.more(LANE, 0), heard);
            prop_assert_eq!(shaper.take(LANE, 0, 40, &mut payload), heard);
            prop_assert_eq!(shaper.take_repair(LANE, 0, &mut payload), heard);
            prop_assert_eq!(shaper.indicator(LANE), heard.then_some(2));
            let edition = shaper.read_memo(LANE, None, &mut memo).inspect(|&edition| shaper.memo_left(LANE, edition));
            prop_assert_eq!(edition, heard.then_some(1));
            prop_assert_eq!(guest.progress(handle), heard.then_some(Progress { taken: 1, settled: 0 }));
            prop_assert_eq!((payload == [9; 256], guest.memo_sent(handle, 1)), (heard, heard));
        }
        prop_assert_eq!((guest.receipt(LANE.index, 0), shaper.fault()), (Some(40), None));
    }

    #[test]
    fn a_fitting_geometry_fits_and_grows_with_the_region(words in 0..1usize << 24, eighths in 32..=1121u32) {
        let (fitting, hosted) = (Geometry::fitting(words, eighths * 8), Geometry::hosted(eighths * 8));
        prop_assert!(fitting.is_some() || words < 1 << 18);
        prop_assert_eq!(fitting == Some(hosted), hosted.words().unwrap() <= words);
        if let Some(geometry) = fitting {
            prop_assert!(geometry.words().unwrap() <= words);
            prop_assert_eq!(geometry.payload, eighths * 8);
            prop_assert!(Geometry::fitting(2 * words, eighths * 8).unwrap().cells >= geometry.cells);
        }
    }
}

#[test]
fn a_bad_cell_count_or_command_cuts_the_guest_off() {
    for fault in [Fault::Cell, Fault::Index, Fault::Command] {
        let region = region();
        let mut ends = attached(&region);
        let (shaper, guest) = &mut ends;
        match fault {
            Fault::Cell => guest.repair(LANE, 0, Some(SMALL.cells)),
            Fault::Index => guest.queue(LANE, SMALL.depth, 0, &[0; 256]),
            _ => {
                assert!(guest.send(&Command::Commit));
                overwrite(&region, size_of::<Header>(), join(99, 0));
            }
        }
        assert!(!shaper.take_repair(LANE, 0, &mut [0; 256]) && !shaper.take(LANE, 0, 0, &mut [0; 256]));
        assert_eq!(shaper.poll_command(), None);
        assert_eq!(guest.attachment(), Err(Trouble::CutOff(fault)));
        assert_recovers(&mut ends);
    }
}

#[test]
fn payloads_leave_a_quarter_of_the_ring_to_events() {
    let region = region();
    let (mut shaper, guest) = attached(&region);
    while shaper.deliver(0, None, &[0; 256]).is_ok() {}
    let mut fill = || (0..SMALL.event_words / 8).for_each(|lane| shaper.send(&Event::Ended { lane }));
    fill();
    assert_eq!(guest.attachment(), Ok(Attachment::Attached(1)));
    fill();
    assert_eq!(guest.attachment(), Err(Trouble::CutOff(Fault::Overflow)));
}

#[test]
fn either_end_refuses_another_version() {
    let region = region();
    let (mut shaper, mut guest) = attached(&region);
    guest.greet().unwrap();
    overwrite(&region, offset_of!(Header, greeting.version), (VERSION + 1).into());
    assert!(shaper.poll_attach());
    assert_eq!((shaper.incarnation(), guest.attachment()), (None, Err(Trouble::CutOff(Fault::Version))));

    let (oldest, newest) = (VERSION + 1, VERSION + 2);
    overwrite(&region, offset_of!(Header, identity.versions), join(newest, oldest));
    assert_eq!(guest.greet(), Err(Trouble::Version { oldest, newest }));
}

#[test]
fn a_guest_refuses_a_blank_region_or_one_smaller_than_its_geometry() {
    let region = region();
    assert_eq!(GuestEnd::new(&region[..]).greet(), Err(Trouble::NoShaper));
    attached(&region);
    let short = &region[..region.len() - 1];
    assert_eq!(GuestEnd::new(short).greet(), Err(Trouble::Corrupt));
    assert!(ShaperEnd::format(short, SMALL, 1).is_err());
}

#[test]
fn a_new_guest_inherits_nothing() {
    let region = region();
    let (mut shaper, mut old) = attached(&region);
    assert!(old.send(&Command::HangUp { dial: 1 }));
    old.queue(LANE, 0, 0, &[1; 256]);
    shaper.send(&Event::Ended { lane: 0 });
    shaper.publish();

    let mut guest = GuestEnd::new(&region[..]);
    guest.greet().unwrap();
    assert!(shaper.poll_attach());
    assert_eq!(guest.attachment(), Ok(Attachment::Attached(2)));
    assert_eq!((shaper.poll_command(), guest.receive(&mut [0; 256])), (None, Ok(None)));
    assert!(!shaper.take(LANE, 0, 0, &mut [0; 256]));
}

#[test]
fn a_new_shaper_waits_for_a_new_greeting() {
    let region = region();
    let (_, mut guest) = attached(&region);
    assert!(guest.send(&Command::HangUp { dial: 1 }));
    let mut shaper = ShaperEnd::format(&region[..], SMALL, 78).unwrap();
    assert!(!shaper.poll_attach());
    assert_eq!((shaper.poll_command(), guest.attachment()), (None, Err(Trouble::Restarted)));
    assert_recovers(&mut (shaper, guest));
}
