//! Checks the attach handshake of `GuestEnd` and `ShaperEnd` under every interleaving that loom explores.
//!
//! As in `loom.rs`, each model also runs with one kind of ordering weakened, and must then fail.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::{Arc, Mutex};

use loom::thread;
use pacer_abi::layout::Header;
use pacer_abi::word::Word;
use pacer_abi::{Attachment, Command, Event, Fault, Geometry, GuestEnd, ShaperEnd, Trouble};

const NOTHING: u8 = 0;
const LOADS: u8 = 1;
const STORES: u8 = 2;
const FENCES: u8 = 3;

/// The smallest that is valid.
const GEOMETRY: Geometry = Geometry {
    payload: 256,
    tunnels: 1,
    lanes: 1,
    depth: 4,
    cells: 16,
    event_words: 1 << 13,
    command_words: 64,
};
/// It differs in the first word of the geometry.
const NEXT_GEOMETRY: Geometry = Geometry { payload: 264, ..GEOMETRY };

/// The offsets of the words that loom models: all that the handshake changes and the other side loads. With all
/// 10,000 words of a region it would take too long.
const MODELLED: [usize; 12] = [
    offset_of!(Header, identity.magic),
    offset_of!(Header, identity.versions),
    offset_of!(Header, identity.generation),
    offset_of!(Header, identity.geometry),
    offset_of!(Header, status.session),
    offset_of!(Header, status.incarnation),
    offset_of!(Header, status.fault),
    offset_of!(Header, greeting.version),
    offset_of!(Header, greeting.session),
    offset_of!(Header, greeting.proof),
    offset_of!(Header, shaper.events),
    offset_of!(Header, guest.commands),
];

/// A word that ignores the orderings of `WEAKEN`.
enum Checked<const WEAKEN: u8> {
    Modelled(loom::sync::atomic::AtomicU64),
    Plain(std::sync::atomic::AtomicU64),
}

impl<const WEAKEN: u8> Word for Checked<WEAKEN> {
    fn load(&self, order: Ordering) -> u64 {
        match self {
            Self::Modelled(word) => word.load(if WEAKEN == LOADS { Relaxed } else { order }),
            Self::Plain(word) => word.load(order),
        }
    }

    fn store(&self, value: u64, order: Ordering) {
        match self {
            Self::Modelled(word) => word.store(value, if WEAKEN == STORES { Relaxed } else { order }),
            Self::Plain(word) => word.store(value, order),
        }
    }

    fn fence(order: Ordering) {
        if WEAKEN != FENCES {
            loom::sync::atomic::fence(order);
        }
    }
}

type Region<const WEAKEN: u8> = Arc<[Checked<WEAKEN>]>;

/// Runs `model` on a zeroed region, and counts the runs that it judges wrong. It gives no verdict on a run in which one
/// side came too early to see the other.
fn wrong_runs<const WEAKEN: u8>(model: fn(Region<WEAKEN>) -> Option<bool>) -> usize {
    let verdicts = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&verdicts);
    loom::model(move || {
        let word = |index: usize| match MODELLED.contains(&(index * 8)) {
            true => Checked::Modelled(0.into()),
            false => Checked::Plain(0.into()),
        };
        let verdict = model((0..NEXT_GEOMETRY.words().unwrap()).map(word).collect());
        log.lock().unwrap().extend(verdict);
    });
    let verdicts = verdicts.lock().unwrap();
    assert!(verdicts.contains(&true), "in no interleaving did one side see the other");
    verdicts.iter().filter(|right| !**right).count()
}

/// Both ends after a session of version 1 that has used both rings and was cut off.
fn after_a_session<const WEAKEN: u8>(
    region: &Region<WEAKEN>,
) -> (ShaperEnd<Region<WEAKEN>>, GuestEnd<Region<WEAKEN>>) {
    let mut shaper = ShaperEnd::format_newest(Arc::clone(region), GEOMETRY, 77).unwrap();
    let mut guest = GuestEnd::new(Arc::clone(region));
    assert!(guest.greet().is_ok() && shaper.poll_attach() && guest.send(&Command::Commit));
    shaper.send(&Event::Ended { lane: 0 });
    shaper.publish();
    shaper.cut_off(Fault::Cell);
    (shaper, guest)
}

/// A guest greets while the first shaper formats. It finds no shaper, or else the whole header.
fn first_start<const WEAKEN: u8>(region: Region<WEAKEN>) -> Option<bool> {
    let mut guest = GuestEnd::new(Arc::clone(&region));
    let guest = thread::spawn(move || guest.greet_newest());
    ShaperEnd::format_newest(region, GEOMETRY, 77).unwrap();
    let greeted = guest.join().unwrap();
    (greeted != Err(Trouble::NoShaper)).then_some(greeted == Ok(GEOMETRY))
}

/// A guest greets while another shaper formats with another geometry. That shaper answers only a guest that has it.
fn restart<const WEAKEN: u8>(region: Region<WEAKEN>) -> Option<bool> {
    let (_, mut guest) = after_a_session(&region);
    let guest = thread::spawn(move || (guest.greet_newest(), guest));
    let mut shaper = ShaperEnd::format_newest(region, NEXT_GEOMETRY, 78).unwrap();
    let (greeted, guest) = guest.join().unwrap();
    let geometry = greeted.ok()?;
    match shaper.poll_attach() {
        true => Some(geometry == NEXT_GEOMETRY && guest.attachment() == Ok(Attachment::Attached(1))),
        false => (guest.attachment() != Err(Trouble::Restarted)).then_some(false),
    }
}

/// The shaper polls while a guest greets again. It sees the new version, and none of the last session's commands.
fn request<const WEAKEN: u8>(region: Region<WEAKEN>) -> Option<bool> {
    let (mut shaper, mut guest) = after_a_session(&region);
    let shaper = thread::spawn(move || {
        shaper
            .poll_attach()
            .then(|| shaper.version() == 2 && shaper.poll_command().is_none() && shaper.fault().is_none())
    });
    guest.greet_newest().unwrap();
    shaper.join().unwrap()
}

/// The guest polls while the shaper answers. It sees the new incarnation, and neither the last session's fault nor
/// its events.
fn answer<const WEAKEN: u8>(region: Region<WEAKEN>) -> Option<bool> {
    let (mut shaper, mut guest) = after_a_session(&region);
    guest.greet_newest().unwrap();
    let guest = thread::spawn(move || {
        let state = guest.attachment();
        (state != Ok(Attachment::Pending))
            .then(|| state == Ok(Attachment::Attached(2)) && guest.receive_any(&mut [0; 256]) == Ok(None))
    });
    assert!(shaper.poll_attach());
    guest.join().unwrap()
}

#[test]
fn a_guest_sees_a_whole_header_or_none() {
    assert_eq!(wrong_runs::<NOTHING>(first_start), 0);
    assert_ne!(wrong_runs::<LOADS>(first_start), 0);
    assert_ne!(wrong_runs::<FENCES>(first_start), 0);
}

#[test]
fn a_restarted_shaper_answers_only_a_guest_that_has_its_geometry() {
    assert_eq!(wrong_runs::<NOTHING>(restart), 0);
    assert_ne!(wrong_runs::<LOADS>(restart), 0);
    assert_ne!(wrong_runs::<FENCES>(restart), 0);
}

#[test]
fn a_shaper_sees_a_whole_request_or_none() {
    assert_eq!(wrong_runs::<NOTHING>(request), 0);
    assert_ne!(wrong_runs::<LOADS>(request), 0);
    assert_ne!(wrong_runs::<STORES>(request), 0);
}

#[test]
fn a_guest_sees_a_whole_answer_or_none() {
    assert_eq!(wrong_runs::<NOTHING>(answer), 0);
    assert_ne!(wrong_runs::<LOADS>(answer), 0);
    assert_ne!(wrong_runs::<FENCES>(answer), 0);
}
