//! Checks the ring, the queue and the mailbox under every interleaving that loom explores.
//!
//! Each model also runs with one kind of ordering weakened to `Relaxed`, and must then fail: that shows both
//! that the ordering is needed and that the model can see its absence.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed};

use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;
use pacer_abi::mailbox::Mailbox;
use pacer_abi::queue::Queue;
use pacer_abi::ring::{Consumer, Producer, PushError, Ring};
use pacer_abi::word::Word;

const NOTHING: u8 = 0;
const LOADS: u8 = 1;
const STORES: u8 = 2;
const FENCES: u8 = 3;

/// A word that ignores the orderings of `WEAKEN`.
struct Checked<const WEAKEN: u8>(AtomicU64);

impl<const WEAKEN: u8> Word for Checked<WEAKEN> {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(if WEAKEN == LOADS { Relaxed } else { order })
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, if WEAKEN == STORES { Relaxed } else { order });
    }

    fn fence(order: Ordering) {
        if WEAKEN != FENCES {
            fence(order);
        }
    }
}

/// Runs `write` beside `read` on `len` zeroed words. `read` returns whether all that it saw was right; a wrong
/// value is counted, not asserted, so that the controls need not unwind through loom.
fn wrong_reads<const WEAKEN: u8>(
    len: usize,
    write: fn(&[Checked<WEAKEN>]),
    read: fn(&[Checked<WEAKEN>]) -> Option<bool>,
) -> usize {
    let verdicts = Arc::new(std::sync::Mutex::new(Vec::new()));
    let log = Arc::clone(&verdicts);
    loom::model(move || {
        let words: Arc<[_]> = (0..len).map(|_| Checked(AtomicU64::new(0))).collect();
        let (shared, log) = (Arc::clone(&words), Arc::clone(&log));
        let reader = thread::spawn(move || {
            let verdict = read(&shared);
            log.lock().unwrap().extend(verdict);
        });
        write(&words);
        reader.join().unwrap();
    });
    let verdicts = verdicts.lock().unwrap();
    assert!(verdicts.contains(&true), "in no interleaving did the reader see the whole message");
    verdicts.iter().filter(|right| !**right).count()
}

fn ring<W>(words: &[W]) -> Ring<'_, W> {
    Ring { produced: &words[0], consumed: &words[1], data: &words[2..] }
}

/// Two records of three words in a ring of four: the second wraps, and needs the space of the first.
fn wrong_records<const WEAKEN: u8>() -> usize {
    wrong_reads::<WEAKEN>(
        6,
        |words| {
            let (ring, mut producer) = (ring(words), Producer::default());
            for kind in [1, 2] {
                let value = u64::from(kind) * 10;
                while let Err(error) = producer.push(&ring, kind, &[value], &[(value + 1).to_le_bytes()], 0) {
                    assert_eq!(error, PushError::Full);
                    thread::yield_now();
                }
                producer.publish(&ring);
            }
        },
        |words| {
            let (ring, mut consumer) = (ring(words), Consumer::default());
            let mut right = true;
            for kind in [1, 2] {
                let value = u64::from(kind) * 10;
                let record = loop {
                    match consumer.pop(&ring).transpose() {
                        Some(record) => break record,
                        None => thread::yield_now(),
                    }
                };
                right = record.is_ok_and(|record| record.kind == kind && record.eq([value, value + 1]));
                if !right {
                    // Lets the producer finish.
                    ring.consumed.0.store(3, Relaxed);
                    break;
                }
                consumer.release(&ring);
            }
            Some(right)
        },
    )
}

fn queue<W>(words: &[W]) -> Queue<'_, W> {
    Queue { head: &words[0], entries: &words[1..] }
}

/// A slow guest's entry for serial 1, and then two for serial 2, which is the one that the reader wants.
fn wrong_entries<const WEAKEN: u8>() -> usize {
    wrong_reads::<WEAKEN>(
        3,
        |words| {
            queue(words).put(1, 0, 10);
            queue(words).put(2, 0, 20);
            queue(words).put(2, 1, 21);
        },
        |words| {
            for (position, expected) in [(0, 20), (1, 21)] {
                if queue(words).get(2, position).transpose()? != Ok(expected) {
                    return Some(false);
                }
            }
            Some(true)
        },
    )
}

fn mailbox<W>(words: &[W]) -> Mailbox<'_, W> {
    Mailbox { edition: &words[0], text: &words[1..] }
}

/// Two editions, each of which fills the text with its own number.
fn torn_memos<const WEAKEN: u8>() -> usize {
    wrong_reads::<WEAKEN>(
        3,
        |words| {
            for edition in [1, 2] {
                mailbox(words).post(7, edition.into(), &[[edition; 8]; 2]);
            }
        },
        |words| {
            let mut text = [[0; 8]; 2];
            let edition = mailbox(words).read(7, None, &mut text)?;
            Some(text.as_flattened().iter().all(|&byte| u32::from(byte) == edition))
        },
    )
}

#[test]
fn a_ring_delivers_whole_records_in_order() {
    assert_eq!(wrong_records::<NOTHING>(), 0);
}

#[test]
fn a_ring_needs_its_orderings() {
    assert_ne!(wrong_records::<LOADS>(), 0);
    assert_ne!(wrong_records::<STORES>(), 0);
}

#[test]
fn a_queue_yields_only_the_entries_of_its_serial() {
    assert_eq!(wrong_entries::<NOTHING>(), 0);
}

#[test]
fn a_queue_needs_its_orderings() {
    assert_ne!(wrong_entries::<LOADS>(), 0);
    assert_ne!(wrong_entries::<STORES>(), 0);
}

#[test]
fn a_memo_is_never_torn() {
    assert_eq!(torn_memos::<NOTHING>(), 0);
}

#[test]
fn a_mailbox_needs_its_orderings_and_its_fences() {
    assert_ne!(torn_memos::<LOADS>(), 0);
    assert_ne!(torn_memos::<STORES>(), 0);
    assert_ne!(torn_memos::<FENCES>(), 0);
}
