//! Drives both ends of a region from a script of bytes, while the script also overwrites the region. The
//! property tests and the `region` fuzz target share it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::{
    Attachment, Class, Command, Event, Geometry, GuestEnd, Handle, Incoming, Key, Ledger, MEMO_BYTES, Name,
    ShaperEnd, Traffic,
};

/// The smallest geometry with two of everything.
pub(crate) const SMALL: Geometry = Geometry {
    payload: 256,
    tunnels: 2,
    lanes: 2,
    depth: 4,
    cells: 16,
    event_words: 8192,
    command_words: 64,
};

pub(crate) type Ends<'a> = (ShaperEnd<&'a [AtomicU64]>, GuestEnd<&'a [AtomicU64]>);

pub(crate) fn region() -> Vec<AtomicU64> {
    (0..SMALL.words().unwrap()).map(|_| AtomicU64::new(0)).collect()
}

/// Formats a region and attaches a guest.
pub(crate) fn attached(region: &[AtomicU64]) -> Ends<'_> {
    let (mut shaper, mut guest) = (ShaperEnd::format(region, SMALL, 77).unwrap(), GuestEnd::new(region));
    assert_eq!(guest.greet(), Ok(SMALL));
    assert_eq!(guest.attachment(), Ok(Attachment::Pending));
    assert!(shaper.poll_attach());
    assert_eq!(guest.attachment(), Ok(Attachment::Attached(1)));
    (shaper, guest)
}

/// Checks that a new session works, whatever the region held.
pub(crate) fn assert_recovers((shaper, guest): &mut Ends<'_>) {
    shaper.beat(Traffic::default(), &Ledger::default());
    assert!(guest.greet() == Ok(SMALL) && shaper.poll_attach());
    assert_eq!(guest.attachment().ok(), shaper.incarnation().map(Attachment::Attached));
    assert!(guest.send(&Command::Commit));
    assert_eq!((shaper.poll_command(), shaper.poll_command()), (Some(Command::Commit), None));
    let event = Event::Ended { lane: 1 };
    shaper.send(&event);
    shaper.publish();
    assert_eq!(guest.receive(&mut [0; 256]), Ok(Some(Incoming::Event(event))));
}

/// Runs a script of 12-byte steps. No call may panic, and afterwards the region must still serve a guest.
pub(crate) fn run(script: &[u8]) {
    let region = region();
    let mut ends = attached(&region);
    let (shaper, guest) = &mut ends;
    let events = 512 + SMALL.command_words as usize;
    // The header's fields, the commands, the first events, and the mailboxes, lanes and queues.
    let areas = [0, 512, events, events + SMALL.event_words as usize];
    let (mut payload, mut memo) = ([0; 256], [0; MEMO_BYTES]);
    for &[op, a, b, c, ref word @ ..] in script.as_chunks::<12>().0 {
        let word = u64::from_le_bytes(*word);
        let (handle, small) =
            (Handle { index: (a % 3).into(), serial: (b % 2 + 1).into() }, u32::from(c % 20));
        let target = &region[areas[usize::from(a % 4)] + usize::from(b % 128)];
        match op % 16 {
            0 => target.store(word, Relaxed),
            1 => target.store(word & 0x3_0000_001f, Relaxed),
            2 => target.store(target.load(Relaxed) ^ 1 << (c % 64), Relaxed),
            3 => {
                let server = ([192, 0, 2, 1], 7443).into();
                let dial = Command::Dial { dial: small, server, key: Key([c; 32]), class: Name::DEFAULT };
                let open = Command::Open { tunnel: handle, token: word };
                guest.send(&[Command::Class(Class::default()), dial, open][usize::from(c % 3)]);
            }
            4 => {
                if let Some(Command::Class(class)) = shaper.poll_command() {
                    assert_eq!(class.validate(), Ok(()));
                }
            }
            5 => {
                shaper.send(&Event::Scheduled { lane: small, class: Class::default() });
                let _ = shaper.deliver(handle.index, Some(small), &payload);
                shaper.publish();
            }
            6 => {
                if let Ok(Some(Incoming::Payload { len, .. })) = guest.receive(&mut payload) {
                    assert!(len <= payload.len());
                }
                guest.release();
            }
            7 => guest.queue(handle, small % 6, small, &payload),
            8 => guest.repair(handle, small % 6, Some(small)),
            9 => {
                shaper.take(handle, small % 6, word, &mut payload);
                shaper.take_repair(handle, small % 6, &mut payload);
                shaper.read_memo(handle, Some(small), &mut memo);
                shaper.memo_left(handle, small);
                let _ = (shaper.indicator(handle), shaper.more(handle, small));
            }
            10 => {
                guest.post(handle, small, &memo);
                guest.indicate(handle, small);
                guest.set_more(handle, true);
            }
            11 => {
                let _ = (guest.progress(handle), guest.receipt(small, small), guest.queued(small, small));
                let _ = (guest.attachment(), guest.traffic(), guest.ledger(), guest.memo_sent(handle, small));
            }
            12 => {
                shaper.reset(handle);
                shaper.settle(handle.index, word);
            }
            13 => shaper.beat(Traffic::default(), &Ledger::default()),
            14 => drop(guest.greet()),
            _ => drop(shaper.poll_attach()),
        }
        assert_eq!(shaper.geometry(), SMALL);
    }
    assert_recovers(&mut ends);
}
