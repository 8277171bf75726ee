//! Real guests on real shapers, driven from one thread.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use pacer_abi::{Class, Geometry, Key, Name, Nanos, Schedule, Steady};
use pacer_core::{DialId, Error, FlowId, Guest, Limits, Storage};
use pacer_engine::payload_size;
use pacer_hosted::{Attachment, Mapping, Settings, Shaper, TenantConfig, TenantId};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};

pub(crate) const US: Nanos = 1000;
pub(crate) const MS: Nanos = 1000 * US;
const KEY: Key = Key([7; 32]);

/// Only a test that has hung waits this long.
const PATIENCE: Nanos = 60_000 * MS;

pub(crate) struct Heap;

impl Storage for Heap {
    type Table<T> = Box<[T]>;

    fn table<T: Default>(&self, len: usize) -> Option<Box<[T]>> {
        Some((0..len).map(|_| T::default()).collect())
    }
}

pub(crate) fn now() -> Nanos {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec.cast_unsigned() * 1000 * MS + time.tv_nsec.cast_unsigned()
}

/// Tests run side by side, so none takes a core for itself.
pub(crate) fn start(settings: Settings) -> Shaper {
    Shaper::start(Settings { core: None, realtime: false, ..settings }).unwrap()
}

pub(crate) fn steady(spacing: Nanos, up_spacing: Nanos) -> Schedule {
    Schedule::Steady(Steady::new(spacing, up_spacing))
}

pub(crate) fn tenant_config(outward: bool) -> TenantConfig {
    let cell_size = if outward { Settings::client() } else { Settings::server() }.engine.cell_size;
    let geometry = Geometry::hosted(payload_size(cell_size).try_into().unwrap());
    TenantConfig { outward, min_spacing: US, ..TenantConfig::new(geometry) }
}

pub(crate) struct End {
    pub(crate) id: TenantId,
    pub(crate) attachment: Attachment,
    pub(crate) guest: Guest<Mapping, Heap>,
}

impl End {
    fn new(shaper: &Shaper, address: &str, outward: bool) -> Self {
        let config = tenant_config(outward);
        let (id, attachment) = shaper.add_tenant(UdpSocket::bind(address).unwrap(), config).unwrap();
        assert_eq!(attachment.doorbell.is_some(), outward);
        let guest = Guest::new(Mapping::new(&attachment.region).unwrap(), Heap, Limits::default()).unwrap();
        Self { id, attachment, guest }
    }

    fn poll(&mut self) -> Nanos {
        self.attachment.wait(Duration::ZERO).unwrap();
        let next = self.guest.poll(now());
        if self.guest.take_doorbell() {
            self.attachment.ring().unwrap();
        }
        while self.guest.poll_ready().is_some() {}
        next
    }
}

/// A server's guest and a client's guest.
pub(crate) struct Pair {
    pub(crate) server: End,
    pub(crate) client: End,
    pub(crate) dial: Option<DialId>,
}

impl Pair {
    /// A configured server on `listen`, and a client on `own` that has not dialled yet.
    pub(crate) fn new(server: &Shaper, listen: &str, client: &Shaper, own: &str, schedule: Schedule) -> Self {
        let mut pair =
            Self { server: End::new(server, listen, false), client: End::new(client, own, true), dial: None };
        pair.server.guest.configure(&[Class { name: Name::DEFAULT, schedule }], &[KEY]).unwrap();
        pair.until("the server is configured", |pair| pair.server.guest.is_configured().then_some(()));
        pair
    }

    /// A pair on IPv4 loopback with its tunnel up.
    pub(crate) fn connected(server: &Shaper, client: &Shaper, schedule: Schedule) -> Self {
        let mut pair = Self::new(server, "127.0.0.1:0", client, "127.0.0.1:0", schedule);
        pair.dial(pair.server.attachment.address);
        pair
    }

    pub(crate) fn dial(&mut self, address: SocketAddr) {
        let dial = self.client.guest.dial(address, KEY, Name::DEFAULT).unwrap();
        self.dial = Some(dial);
        self.until("the tunnel is up", |pair| pair.client.guest.tunnel(dial));
    }

    /// Runs both guests, and `step` after each wake-up, until that returns something.
    pub(crate) fn until<T>(&mut self, what: &str, mut step: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = now() + PATIENCE;
        loop {
            self.server.poll();
            self.client.poll();
            if let Some(result) = step(self) {
                return result;
            }
            assert!(now() < deadline, "gave up waiting until {what}");
            let next = self.server.poll().min(self.client.poll());
            let timeout =
                Timespec::try_from(Duration::from_nanos(next.saturating_sub(now()).min(20 * MS))).unwrap();
            let mut wakes = [&self.server, &self.client]
                .map(|end| PollFd::new(end.attachment.wake.as_ref().unwrap(), PollFlags::IN));
            poll(&mut wakes, Some(&timeout)).unwrap();
        }
    }

    /// Sends `up` bytes on a new flow and then `down` bytes back, and checks every one.
    pub(crate) fn converse(&mut self, up: usize, down: usize) {
        let near = self.client.guest.connect(self.dial.unwrap(), now()).unwrap();
        let (mut request, mut response) = (Transfer::new(up), Transfer::new(down));
        let mut accepted = None;
        let far = self.until("the conversation is over", |pair| {
            request.write(&mut pair.client, near);
            accepted = accepted.or_else(|| pair.server.guest.accept());
            let far = accepted?;
            request.read(&mut pair.server, far).then_some(())?;
            response.write(&mut pair.server, far);
            response.read(&mut pair.client, near).then_some(far)
        });
        self.client.guest.close(near);
        self.server.guest.close(far);
    }
}

/// A patterned stream in one direction.
struct Transfer {
    total: usize,
    written: usize,
    read: usize,
    pattern: Vec<u8>,
    buffer: Vec<u8>,
}

impl Transfer {
    /// A prime, so that no misplaced cell lines up.
    const PERIOD: usize = 65_521;

    fn new(total: usize) -> Self {
        let period = (0..Self::PERIOD).map(|index| (index * index / 7).to_le_bytes()[1]).collect::<Vec<_>>();
        Self { total, written: 0, read: 0, pattern: period.repeat(2), buffer: vec![0; Self::PERIOD] }
    }

    fn from(&self, position: usize) -> &[u8] {
        &self.pattern[position % Self::PERIOD..][..Self::PERIOD.min(self.total - position)]
    }

    fn write(&mut self, end: &mut End, flow: FlowId) {
        while self.written < self.total {
            match end.guest.write(flow, self.from(self.written), now()) {
                Err(Error::WouldBlock) => return,
                result => self.written += result.unwrap(),
            }
        }
    }

    /// Says whether all has arrived.
    fn read(&mut self, end: &mut End, flow: FlowId) -> bool {
        while self.read < self.total {
            let count = match end.guest.read(flow, &mut self.buffer) {
                Err(Error::WouldBlock) => return false,
                result => result.unwrap(),
            };
            assert!(count > 0, "the stream ended at byte {}", self.read);
            assert!(self.buffer[..count] == self.from(self.read)[..count], "wrong bytes after {}", self.read);
            self.read += count;
        }
        true
    }
}
