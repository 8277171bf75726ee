//! A polling virtio-net device, written from the specification's layouts.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;

use super::{Control, Queue, Virtio};
use crate::Nic;
use crate::testing::machine::{Machine, get, put, read, write};
use crate::testing::{Fake, driver_tests, frame, receive, stage};

/// The transport, and the device's record of its queues.
#[derive(Default)]
struct State {
    /// The transmit queue's.
    kicks: u8,
    link_down: bool,
    needs_reset: bool,
    /// The receive queue and the transmit queue, until a reset.
    rings: Option<[Ring; 2]>,
}

#[derive(Clone, Default)]
struct Device(Rc<RefCell<State>>);

impl Control for Device {
    fn kick(&mut self, queue: u16) {
        let kicks = &mut self.0.borrow_mut().kicks;
        *kicks = kicks.wrapping_add((queue == 1).into());
    }

    fn link_up(&mut self) -> bool {
        !self.0.borrow().link_down
    }

    fn needs_reset(&mut self) -> bool {
        self.0.borrow().needs_reset
    }

    fn reset(&mut self) {
        let state = &mut *self.0.borrow_mut();
        (state.rings, state.needs_reset) = (None, false);
    }

    fn renegotiate(&mut self) -> bool {
        self.0.borrow().rings.is_none()
    }

    fn start(&mut self, queues: [&Queue; 2]) {
        self.0.borrow_mut().rings = Some(queues.map(Ring::new));
    }
}

struct Ring {
    size: u64,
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
    fn new(queue: &Queue) -> Self {
        let [descriptors, available, used] = queue.areas();
        assert_eq!((get(available + 2, 2), get(used, 4)), (0, 0), "a queue must start empty");
        Self { size: queue.size().into(), descriptors, available, used, taken: 0 }
    }

    fn take(&mut self) -> Option<Buffer> {
        if get(self.available + 2, 2) == self.taken % 0x1_0000 {
            return None;
        }
        let id = get(self.available + 4 + self.taken % self.size * 2, 2);
        self.taken += 1;
        let at = self.descriptors + id * 16;
        Some(Buffer { id, address: get(at, 8), len: get(at + 8, 4), flags: get(at + 12, 2) })
    }

    fn give_back(&self, id: u64, len: u64) {
        let index = get(self.used + 2, 2);
        put(self.used + 4 + index % self.size * 8, 8, len << 32 | id);
        put(self.used + 2, 2, index + 1);
    }
}

impl Device {
    fn with_mtu(mtu: usize) -> (Virtio<Self>, Self) {
        let device = Self::default();
        (Virtio::new::<Machine>(device.clone(), [2; 6], mtu, [1024, 256]).unwrap(), device)
    }

    fn ring(&self, number: usize) -> RefMut<'_, Ring> {
        RefMut::map(self.0.borrow_mut(), |state| &mut state.rings.as_mut().unwrap()[number])
    }

    fn take(&self, number: usize) -> Option<Buffer> {
        self.0.borrow_mut().rings.as_mut()?[number].take()
    }
}

impl Fake for Device {
    type Driver = Virtio<Self>;

    fn start() -> (Self::Driver, Self) {
        Self::with_mtu(1500)
    }

    fn start_jumbo() -> (Self::Driver, Self) {
        Self::with_mtu(9000)
    }

    fn set_link(&mut self, up: bool) {
        self.0.borrow_mut().link_down = !up;
    }

    fn demand_reset(&mut self) {
        self.0.borrow_mut().needs_reset = true;
    }

    fn transmit(&mut self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        while let Some(buffer) = self.take(1) {
            assert_eq!((buffer.flags, read(buffer.address, 12)), (0, vec![0; 12]));
            frames.push(read(buffer.address + 12, buffer.len - 12));
            self.ring(1).give_back(buffer.id, 0);
        }
        frames
    }

    fn deliver(&mut self, frame: &[u8]) -> bool {
        let Some(buffer) = self.take(0) else { return false };
        let len = 12 + frame.len() as u64;
        assert!(buffer.flags == 2 && buffer.len >= len);
        write(buffer.address + 12, frame);
        self.ring(0).give_back(buffer.id, len);
        true
    }

    /// The whole available ring, each descriptor but for its length, and the kicks.
    fn signals(&self) -> Vec<u8> {
        let Ring { descriptors, available, size, .. } = *self.ring(1);
        let mut table = read(descriptors, size * 16);
        table.chunks_mut(16).for_each(|descriptor| descriptor[8..12].fill(0));
        [read(available, 6 + size * 2), table, vec![self.0.borrow().kicks]].concat()
    }

    fn corrupt(&mut self, place: u16, value: u64) {
        let ring = self.ring((place & 1).into());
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
    let (mut nic, device) = Device::with_mtu(1500);
    for (frames, no_notify, kicks) in [(0, 0, 0), (5, 0, 1), (5, 1, 1), (1, 0, 2)] {
        put(device.ring(1).used, 2, no_notify);
        assert!((0..frames).all(|n| stage(&mut nic, &frame(n))));
        nic.release();
        assert_eq!(device.0.borrow().kicks, kicks);
    }
}

#[test]
fn a_buffer_is_reused_only_once_the_device_has_returned_it() {
    let (mut nic, device) = Device::with_mtu(1500);
    assert!((0..4).all(|n| stage(&mut nic, &frame(n))));
    nic.release();
    assert!(stage(&mut nic, &frame(4)));
    // Out of order, twice over, still staged, and not a slot at all.
    for (id, room) in [(2, 251), (2, 251), (4, 251), (256, 251), (0, 252), (1, 254), (3, 255)] {
        device.ring(1).give_back(id, 0);
        assert_eq!(nic.room(), room);
    }
}

#[test]
fn an_impossible_length_loses_only_its_own_frame() {
    let (mut nic, mut device) = Device::with_mtu(1500);
    for len in [0, 25, 2049, u32::MAX.into()] {
        let buffer = device.take(0).unwrap();
        device.ring(0).give_back(buffer.id, len);
    }
    assert!(device.deliver(&frame(1)));
    assert_eq!(receive(&mut nic, 8), [frame(1)]);
}
