//! A polling virtio-net device, written from the specification's layouts.

use std::cell::Cell;
use std::rc::Rc;

use super::{Control, Virtio};
use crate::Nic;
use crate::testing::machine::{Machine, get, put, read, write};
use crate::testing::{Fake, driver_tests, frame, receive, stage};

const SIZE: u64 = 256;

/// Counts the transmit queue's kicks.
#[derive(Clone, Default)]
struct Kicks(Rc<Cell<u8>>);

impl Control for Kicks {
    fn kick(&mut self, queue: u16) {
        self.0.set(self.0.get().wrapping_add((queue == 1).into()));
    }

    fn link_up(&mut self) -> bool {
        true
    }
}

struct Ring {
    descriptors: u64,
    available: u64,
    used: u64,
    taken: u64,
}

struct Buffer {
    id: u64,
    address: u64,
    len: u64,
    flags: u64,
}

impl Ring {
    fn new([descriptors, available, used]: [u64; 3]) -> Self {
        Self { descriptors, available, used, taken: 0 }
    }

    fn take(&mut self) -> Option<Buffer> {
        if get(self.available + 2, 2) == self.taken % 0x1_0000 {
            return None;
        }
        let id = get(self.available + 4 + self.taken % SIZE * 2, 2);
        self.taken += 1;
        let at = self.descriptors + id * 16;
        Some(Buffer { id, address: get(at, 8), len: get(at + 8, 4), flags: get(at + 12, 2) })
    }

    fn give_back(&self, id: u64, len: u64) {
        let index = get(self.used + 2, 2);
        put(self.used + 4 + index % SIZE * 8, 8, len << 32 | id);
        put(self.used + 2, 2, index + 1);
    }
}

struct Device {
    rx: Ring,
    tx: Ring,
    kicks: Kicks,
}

impl Fake for Device {
    type Driver = Virtio<Kicks>;

    fn start() -> (Self::Driver, Self) {
        let kicks = Kicks::default();
        let mut nic = Virtio::new::<Machine>(kicks.clone(), [2; 6], 9000, [256, 256]).unwrap();
        nic.refill();
        let device = Self { rx: Ring::new(nic.rx.areas()), tx: Ring::new(nic.tx.areas()), kicks };
        (nic, device)
    }

    fn transmit(&mut self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        while let Some(buffer) = self.tx.take() {
            assert_eq!((buffer.flags, read(buffer.address, 12)), (0, vec![0; 12]));
            frames.push(read(buffer.address + 12, buffer.len - 12));
            self.tx.give_back(buffer.id, 0);
        }
        frames
    }

    fn deliver(&mut self, frame: &[u8]) -> bool {
        let Some(buffer) = self.rx.take() else { return false };
        let len = 12 + frame.len() as u64;
        assert!(buffer.flags == 2 && buffer.len >= len);
        write(buffer.address + 12, frame);
        self.rx.give_back(buffer.id, len);
        true
    }

    /// The whole available ring, each descriptor but for its length, and the kicks.
    fn signals(&self) -> Vec<u8> {
        let mut table = read(self.tx.descriptors, SIZE * 16);
        table.chunks_mut(16).for_each(|descriptor| descriptor[8..12].fill(0));
        [read(self.tx.available, 6 + SIZE * 2), table, vec![self.kicks.0.get()]].concat()
    }

    fn corrupt(&mut self, place: u16, value: u64) {
        let ring = if place & 1 == 0 { &self.rx } else { &self.tx };
        if place > 65_400 {
            put(ring.used, 4, value);
        } else {
            ring.give_back(value & 0xffff_ffff, value >> 32);
        }
    }
}

driver_tests!(Device);

#[test]
fn a_release_kicks_once_and_only_if_the_device_asks() {
    let (mut nic, device) = Device::start();
    for (frames, no_notify, kicks) in [(0, 0, 0), (5, 0, 1), (5, 1, 1), (1, 0, 2)] {
        put(device.tx.used, 2, no_notify);
        assert!((0..frames).all(|n| stage(&mut nic, &frame(n))));
        nic.release();
        assert_eq!(device.kicks.0.get(), kicks);
    }
}

#[test]
fn a_buffer_is_reused_only_once_the_device_has_returned_it() {
    let (mut nic, device) = Device::start();
    assert!((0..4).all(|n| stage(&mut nic, &frame(n))));
    nic.release();
    assert!(stage(&mut nic, &frame(4)));
    // Out of order, twice over, still staged, and not a slot at all.
    for (id, room) in [(2, 251), (2, 251), (4, 251), (256, 251), (0, 252), (1, 254), (3, 255)] {
        device.tx.give_back(id, 0);
        assert_eq!(nic.room(), room);
    }
}

#[test]
fn an_impossible_length_loses_only_its_own_frame() {
    let (mut nic, mut device) = Device::start();
    for len in [0, 25, 9217, u32::MAX.into()] {
        let buffer = device.rx.take().unwrap();
        device.rx.give_back(buffer.id, len);
    }
    assert!(device.deliver(&frame(1)));
    assert_eq!(receive(&mut nic, 8), [frame(1)]);
}
