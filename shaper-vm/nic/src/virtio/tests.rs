//! A polling virtio-net device, written from the specification's layouts.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Control, Doorbell, Layout, Terms, Virtio};
use crate::testing::machine::{Machine, get, put, read, write};
use crate::testing::{Fake, driver_tests, frame, receive, stage};
use crate::{Error, Nic};

/// The device has three pairs of queues, and then this one.
const CONTROL_QUEUE: usize = 6;

/// The transport, and the device's record of its queues.
#[derive(Default)]
struct State {
    /// The first transmit queue's.
    kicks: u32,
    link_down: bool,
    needs_reset: bool,
    refuses_commands: bool,
    /// By number, until a reset.
    rings: BTreeMap<usize, Ring>,
    /// The pairs in use.
    pairs: usize,
}

#[derive(Clone, Default)]
struct Device(Rc<RefCell<State>>);

impl Doorbell for (Device, usize) {
    fn ring(&mut self) {
        let (device, state) = (&self.0, &self.0.0);
        match self.1 {
            1 => state.borrow_mut().kicks += 1,
            CONTROL_QUEUE => device.obey(),
            _ => {}
        }
    }
}

impl Control for Device {
    type Doorbell = (Self, usize);

    fn link_up(&mut self) -> bool {
        !self.0.borrow().link_down
    }

    fn needs_reset(&mut self) -> bool {
        self.0.borrow().needs_reset
    }

    fn reset(&mut self) {
        let state = &mut *self.0.borrow_mut();
        (state.rings, state.needs_reset) = (BTreeMap::new(), false);
    }

    fn renegotiate(&mut self) -> bool {
        self.0.borrow().rings.is_empty()
    }

    fn start(&mut self, queues: impl Iterator<Item = Layout>) {
        let state = &mut *self.0.borrow_mut();
        (state.rings, state.pairs) =
            (queues.map(|queue| (queue.number.into(), Ring::new(&queue))).collect(), 1);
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
    next: u64,
}

impl Ring {
    fn new(queue: &Layout) -> Self {
        let [descriptors, available, used] = queue.areas;
        assert_eq!((get(available + 2, 2), get(used, 4)), (0, 0), "a queue must start empty");
        Self { size: queue.size.into(), descriptors, available, used, taken: 0 }
    }

    fn take(&mut self) -> Option<Buffer> {
        if get(self.available + 2, 2) == self.taken % 0x1_0000 {
            return None;
        }
        let id = get(self.available + 4 + self.taken % self.size * 2, 2);
        self.taken += 1;
        Some(self.buffer(id))
    }

    fn buffer(&self, id: u64) -> Buffer {
        let at = self.descriptors + id * 16;
        Buffer { id, address: get(at, 8), len: get(at + 8, 4), flags: get(at + 12, 2), next: get(at + 14, 2) }
    }

    fn give_back(&self, id: u64, len: u64) {
        let index = get(self.used + 2, 2);
        put(self.used + 4 + index % self.size * 8, 8, len << 32 | id);
        put(self.used + 2, 2, index + 1);
    }
}

impl Device {
    fn driver(&self, mtu: usize, pairs: u16) -> Result<Virtio<Self>, Error> {
        let terms = Terms { features: 0, mtu, pairs, max_pairs: 3 };
        Virtio::new::<Machine>(self.clone(), [2; 6], terms, |device, queue| {
            Ok(([1024, 256][usize::from(queue % 2)], (device.clone(), queue.into())))
        })
    }

    fn with_mtu(mtu: usize) -> (Virtio<Self>, Self) {
        let device = Self::default();
        (device.driver(mtu, 1).unwrap(), device)
    }

    fn ring(&self, number: usize) -> RefMut<'_, Ring> {
        RefMut::map(self.0.borrow_mut(), |state| state.rings.get_mut(&number).unwrap())
    }

    fn take(&self, number: usize) -> Option<Buffer> {
        let state = &mut *self.0.borrow_mut();
        state.rings.get_mut(&number).filter(|_| number < 2 * state.pairs || number == CONTROL_QUEUE)?.take()
    }

    /// Carries out the command to use more pairs.
    fn obey(&self) {
        let command = self.take(CONTROL_QUEUE).unwrap();
        let ack = self.ring(CONTROL_QUEUE).buffer(command.next);
        assert_eq!((command.flags, command.len, ack.flags, ack.len), (1, 4, 2, 1));
        assert_eq!(read(command.address, 2), [4, 0]);
        self.ring(CONTROL_QUEUE).give_back(command.id, 1);
        let state = &mut *self.0.borrow_mut();
        put(ack.address, 1, state.refuses_commands.into());
        if !state.refuses_commands {
            state.pairs = get(command.address + 2, 2).try_into().unwrap();
        }
    }

    fn deliver_to(&self, pair: usize, frame: &[u8]) -> bool {
        let Some(buffer) = self.take(2 * pair) else { return false };
        let len = 12 + frame.len() as u64;
        assert!(buffer.flags == 2 && buffer.len >= len);
        write(buffer.address + 12, frame);
        self.ring(2 * pair).give_back(buffer.id, len);
        true
    }
}

impl Fake for Device {
    type Driver = Virtio<Self>;

    fn start_with_queues(queues: u16) -> (Self::Driver, Self) {
        let device = Self::default();
        (device.driver(1500, queues).unwrap(), device)
    }

    fn tx_queues(nic: &mut Self::Driver) -> &mut [impl crate::TxQueue] {
        nic.tx_queues()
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

    fn transmit_from(&mut self, queue: usize) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        while let Some(buffer) = self.take(2 * queue + 1) {
            assert_eq!((buffer.flags, read(buffer.address, 12)), (0, vec![0; 12]));
            frames.push(read(buffer.address + 12, buffer.len - 12));
            self.ring(2 * queue + 1).give_back(buffer.id, 0);
        }
        frames
    }

    /// To the last receive queue in use.
    fn deliver(&mut self, frame: &[u8]) -> bool {
        let pairs = self.0.borrow().pairs;
        self.deliver_to(pairs - 1, frame)
    }

    /// The whole available ring, each descriptor but for its length, and the kicks.
    fn signals(&self) -> Vec<u8> {
        let Ring { descriptors, available, size, .. } = *self.ring(1);
        let mut table = read(descriptors, size * 16);
        table.chunks_mut(16).for_each(|descriptor| descriptor[8..12].fill(0));
        [read(available, 6 + size * 2), table, self.0.borrow().kicks.to_le_bytes().into()].concat()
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

#[test]
fn a_busy_receive_queue_leaves_the_others_their_share() {
    let (mut nic, device) = Device::start_with_queues(3);
    for (pair, count) in [(0, 100), (1, 2), (2, 100)] {
        assert!((0..count).all(|_| device.deliver_to(pair, &frame(pair))));
    }
    let frames = receive(&mut nic, 30);
    assert_eq!([0, 1, 2].map(|pair| frames.iter().filter(|it| **it == frame(pair)).count()), [18, 2, 10]);
}

#[test]
fn a_frame_that_arrives_after_a_peek_does_not_shift_the_choice() {
    let (mut nic, device) = Device::start_with_queues(2);
    assert!(device.deliver_to(0, &frame(0)) && (1..=513).all(|n| device.deliver_to(1, &frame(n))));
    let (mut shown, mut chosen) = (0, Vec::new());
    assert!(nic.is_backlogged());
    nic.peek(|_| shown += 1);
    assert!(device.deliver_to(0, &frame(1000)));
    nic.receive_chosen(shown, |index| index % 256 == 0, |frame| chosen.push(frame.to_vec()));
    assert_eq!((chosen, receive(&mut nic, 8)), ([0, 256, 512].map(frame).into(), vec![frame(1000)]));
}

#[test]
fn a_device_that_refuses_its_second_pair_is_given_no_frame() {
    let (mut nic, mut device) = Device::start_with_queues(2);
    device.demand_reset();
    device.0.borrow_mut().refuses_commands = true;
    assert!((0..3).all(|_| !nic.link_up() && nic.room() == 0));
    assert!(device.driver(1500, 2).is_err_and(|error| error.to_string().contains("set `cpus` to 2")));
    device.0.borrow_mut().refuses_commands = false;
    assert!(nic.link_up() && device.deliver_to(1, &frame(0)));
}
