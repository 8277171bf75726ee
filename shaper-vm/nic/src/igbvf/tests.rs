//! An 82576 virtual function with Linux's `igb` behind its mailbox. Offsets and bits are spelt out,
//! so that a wrong constant in the driver fails here.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::registers::Registers;
use super::{IgbVf, NO_ANSWER};
use crate::testing::machine::{Machine, get, put, read, write};
use crate::testing::{Fake, driver_tests, frame, receive, stage};
use crate::{Error, Mac, Nic};

const ASSIGNED: Mac = [2, 1, 2, 3, 4, 5];
const FALLBACK: Mac = [6, 7, 8, 9, 10, 11];
const RX: usize = 0x2800;
const TX: usize = 0x3800;

#[derive(Default)]
struct State {
    registers: BTreeMap<usize, u32>,
    /// Bits of the mailbox's control register that a read clears.
    events: u32,
    vf_owns_mailbox: bool,
    pf_owns_mailbox: bool,
    pf_down: bool,
    link_down: bool,
    started: bool,
    mac: Option<Mac>,
    max_frame: u32,
    multicast: Vec<u32>,
    tail_writes: u32,
    waited: Duration,
}

impl State {
    fn get(&self, register: usize) -> u32 {
        self.registers.get(&register).copied().unwrap_or(0)
    }

    fn post(&mut self, words: &[u32]) {
        self.registers.extend(words.iter().enumerate().map(|(n, &word)| (0x800 + 4 * n, word)));
        self.events |= 0x10;
    }

    fn serve(&mut self) {
        let head = self.get(0x800);
        let body: Vec<u8> = (1..16).flat_map(|n| self.get(0x800 + 4 * n).to_le_bytes()).collect();
        self.events |= 0x20;
        match head & 0xffff {
            1 => {
                self.started = true;
                let Some([a, b, c, d, e, f]) = self.mac else { return self.post(&[0x4000_0001, 0, 0]) };
                return self.post(&[
                    0x8000_0001,
                    u32::from_le_bytes([a, b, c, d]),
                    u32::from_le_bytes([e, f, 0, 0]),
                ]);
            }
            _ if !self.started => return self.post(&[head | 0x4000_0000]),
            2 => self.mac = body[..6].try_into().ok(),
            3 => {
                let hashes = body.chunks(2).map(|pair| u32::from_le_bytes([pair[0], pair[1], 0, 0]));
                self.multicast = hashes.take(head as usize >> 16).collect();
            }
            5 => self.max_frame = self.get(0x804),
            other => panic!("unknown request {other}"),
        }
        self.post(&[head | 0xa000_0000]);
    }

    fn descriptor(&self, queue: usize, slot: u32) -> u64 {
        let base = u64::from(self.get(queue + 4)) << 32 | u64::from(self.get(queue));
        base + u64::from(slot * 16 % self.get(queue + 8))
    }

    /// The descriptor at a running queue's head, unless that is its tail.
    fn take(&mut self, queue: usize) -> Option<u64> {
        let (head, control) = (self.get(queue + 0x10), self.get(queue + 0x28));
        if !self.started || control & 1 << 25 == 0 || head == self.get(queue + 0x18) {
            return None;
        }
        assert_eq!(control >> 16 & 0x1f, 1, "the write-back threshold");
        self.registers.insert(queue + 0x10, (head + 1) % (self.get(queue + 8) / 16));
        Some(self.descriptor(queue, head))
    }
}

#[derive(Clone, Default)]
struct Card(Rc<RefCell<State>>);

impl Card {
    fn driver(&self) -> Result<IgbVf<Self>, Error> {
        IgbVf::new::<Machine>(self.clone(), vec![self.clone()], FALLBACK)
    }

    fn report(&self, status: u64) {
        put(self.0.borrow_mut().take(RX).unwrap() + 8, 8, status);
    }
}

impl Registers for Card {
    fn read(&mut self, register: usize) -> u32 {
        let state = &mut *self.0.borrow_mut();
        match register {
            0x008 => u32::from(!state.link_down) << 1,
            0xc40 => std::mem::take(&mut state.events) | u32::from(state.vf_owns_mailbox) << 2,
            _ => state.get(register),
        }
    }

    fn write(&mut self, register: usize, value: u32) {
        let state = &mut *self.0.borrow_mut();
        match register {
            0x000 if value & 1 << 26 != 0 => state.started = false,
            0x800..0x840 => assert!(state.vf_owns_mailbox),
            0xc40 => {
                state.vf_owns_mailbox = value & 4 != 0 && !state.pf_owns_mailbox;
                if value & 1 != 0 && !state.pf_down {
                    state.serve();
                }
            }
            0x2818 | 0x3818 | 0x3918 if value != 0 => assert!(state.get(register + 0x10) & 1 << 25 != 0),
            _ => {}
        }
        state.tail_writes += u32::from(register == 0x3818);
        state.registers.insert(register, value);
    }

    fn delay(&mut self, time: Duration) {
        self.0.borrow_mut().waited += time;
    }
}

impl Fake for Card {
    type Driver = IgbVf<Self>;

    fn start_with_queues(queues: u16) -> (Self::Driver, Self) {
        let card = Self::default();
        card.0.borrow_mut().mac = Some(ASSIGNED);
        (IgbVf::new::<Machine>(card.clone(), vec![card.clone(); queues.into()], FALLBACK).unwrap(), card)
    }

    fn tx_queues(nic: &mut Self::Driver) -> &mut [impl crate::TxQueue] {
        nic.tx_queues()
    }

    fn transmit_from(&mut self, queue: usize) -> Vec<Vec<u8>> {
        let send = |at| {
            let (len, command) = (get(at + 8, 2), get(at + 10, 2));
            assert_eq!((command, get(at + 12, 4)), (0x2b30, len << 14));
            let frame = read(get(at, 8), len);
            put(at, 8, 0);
            put(at + 8, 8, 1 << 32);
            frame
        };
        std::iter::from_fn(|| self.0.borrow_mut().take(TX + 0x100 * queue)).map(send).collect()
    }

    fn deliver(&mut self, frame: &[u8]) -> bool {
        let state = &mut *self.0.borrow_mut();
        assert!(frame.len() + 4 <= state.max_frame as usize);
        let mut pieces = frame.chunks(2048).peekable();
        while let Some(piece) = pieces.next() {
            let Some(at) = state.take(RX) else { return false };
            assert_eq!((state.get(0x280c), get(at + 8, 8)), (0x8200_0002, 0));
            write(get(at, 8), piece);
            put(at, 8, 0);
            put(at + 8, 8, (piece.len() as u64) << 32 | u64::from(pieces.peek().is_none()) << 1 | 1);
        }
        true
    }

    fn set_link(&mut self, up: bool) {
        self.0.borrow_mut().link_down = !up;
    }

    /// The PF has been reset, and says that it is done.
    fn demand_reset(&mut self) {
        self.0.borrow_mut().events |= 0x80;
    }

    fn signals(&self) -> Vec<u8> {
        let state = self.0.borrow();
        [state.get(0x3818), state.tail_writes].map(u32::to_le_bytes).concat()
    }

    fn corrupt(&mut self, place: u16, value: u64) {
        let (state, queue) = (&mut *self.0.borrow_mut(), if place & 1 == 0 { RX } else { TX });
        // Mostly a report on the next descriptor, which keeps the ring moving; else a stray write.
        let next = if place < 65_000 { state.take(queue) } else { None };
        let at = next.unwrap_or_else(|| state.descriptor(queue, (place >> 1).into()));
        put(at, 8, !value);
        put(at + 8, 8, value | u64::from(next.is_some()));
    }
}

driver_tests!(Card);

#[test]
fn a_release_is_one_write_of_the_tail() {
    let (mut nic, card) = Card::start();
    let before = card.0.borrow().tail_writes;
    assert!((0..100).all(|n| stage(&mut nic, &frame(n))));
    nic.release();
    nic.release();
    assert_eq!(card.0.borrow().tail_writes, before + 1);
}

#[test]
fn the_address_is_the_hosts_or_else_one_that_the_host_is_told() {
    assert_eq!(Card::start().0.mac(), ASSIGNED);
    let card = Card::default();
    assert_eq!(card.driver().unwrap().mac(), FALLBACK);
    assert_eq!(card.0.borrow().mac, Some(FALLBACK));
}

#[test]
fn a_silent_host_is_an_error() {
    let card = Card::default();
    card.0.borrow_mut().pf_down = true;
    assert_eq!(card.driver().err(), Some(NO_ANSWER));
}

#[test]
fn the_multicast_filter_waits_for_a_busy_mailbox() {
    let (mut nic, card) = Card::start();
    card.0.borrow_mut().pf_owns_mailbox = true;
    nic.set_multicast(&[[0x33, 0x33, 0, 0, 0, 1], [0x33, 0x33, 0xff, 0x12, 0x34, 0x56], [0x33; 6]]);
    assert_eq!(card.0.borrow().multicast, []);
    card.0.borrow_mut().pf_owns_mailbox = false;
    receive(&mut nic, 1);
    assert_eq!(card.0.borrow().multicast, [0x010, 0x563, 0x333]);
}

#[test]
fn a_reset_of_the_host_is_survived() {
    let (mut nic, mut card) = Card::start();
    nic.set_multicast(&[[0x33; 6]]);
    assert!(nic.link_up() && stage(&mut nic, &frame(0)));
    *card.0.borrow_mut() = State { link_down: true, ..State::default() };
    card.0.borrow_mut().post(&[0x100]);
    assert!(!nic.link_up());
    card.0.borrow_mut().link_down = false;
    assert!(nic.link_up() && stage(&mut nic, &frame(1)) && card.deliver(&frame(2)));
    nic.release();
    assert_eq!((card.transmit(), receive(&mut nic, 8)), (vec![frame(1)], vec![frame(2)]));
    assert_eq!((card.0.borrow().mac, card.0.borrow().multicast.clone()), (Some(ASSIGNED), vec![0x333]));
}

#[test]
fn a_host_that_is_down_is_not_waited_for() {
    let (mut nic, mut card) = Card::start();
    card.demand_reset();
    card.0.borrow_mut().pf_down = true;
    let waited = card.0.borrow().waited;
    assert!((0..10).all(|_| !nic.link_up()));
    assert_eq!(card.0.borrow().waited, waited);
    // Its answer comes between two checks.
    card.0.borrow_mut().pf_down = false;
    card.0.borrow_mut().serve();
    assert!(nic.link_up() && stage(&mut nic, &frame(0)));
}

#[test]
fn oversized_damaged_and_impossible_frames_are_dropped() {
    let (mut nic, mut card) = Card::start();
    let oversized = [(2048, 0b01), (2048, 0b01), (2048, 0b01), (2048, 0b01), (2048, 0b11)];
    let others = [(2048, 0b01), (100, 1 << 31 | 0b11), (2049, 0b11), (0xffff, 0b11), (3, 0b11)];
    for (len, flags) in oversized.into_iter().chain(others) {
        card.report(len << 32 | flags);
    }
    assert!(card.deliver(&frame(1)));
    assert_eq!(receive(&mut nic, 8), [frame(1)]);
}

#[test]
fn a_frame_is_read_once_it_is_whole_and_an_endless_one_is_dropped() {
    let (mut nic, mut card) = Card::start();
    card.report(2048 << 32 | 0b01);
    assert!(receive(&mut nic, 8).is_empty());
    card.report(100 << 32 | 0b11);
    assert_eq!(receive(&mut nic, 8).concat().len(), 2148);
    (0..1023).for_each(|_| card.report(1 << 32 | 0b01));
    assert!(receive(&mut nic, 8).is_empty() && card.deliver(&frame(1)));
    assert_eq!(receive(&mut nic, 8), [frame(1)]);
}
