//! A server and a client in one thread, on a clock of their own, so that every batch is full however slow
//! the machine is. Their packets pass in memory.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};
use pacer_abi::{Class, Geometry, Key, MICROS, MILLIS, Name, Nanos, Schedule, Steady};
use pacer_core::{Error, FlowId, Guest, Limits, Storage};
use pacer_engine::{Batch, Config, Engine, TenantConfig, TenantId, payload_size};

pub(super) const TUNNELS: usize = 16;
const STEP: Nanos = MILLIS;
/// The address that each end has for the other. Nothing is sent there.
const PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7443);
/// Nothing that these keys protect is secret.
const KEY: Key = Key([1; 32]);
const SATURATING: Class =
    Class { name: Name::DEFAULT, schedule: Schedule::Steady(Steady::new(MICROS, 10 * STEP)) };

type Region = Arc<[AtomicU64]>;

struct Heap;

impl Storage for Heap {
    type Table<T> = Box<[T]>;

    fn table<T: Default>(&self, len: usize) -> Option<Box<[T]>> {
        Some((0..len).map(|_| T::default()).collect())
    }
}

struct End {
    engine: Engine<Region>,
    tenant: TenantId,
    batch: Batch,
    guest: Guest<Region, Heap>,
    flows: Vec<FlowId>,
}

pub(super) struct Pair {
    server: End,
    client: End,
    now: Nanos,
    buffer: Vec<u8>,
    /// Bytes that the client read of the last batch, and the least that count as a batch of payload.
    delivered: usize,
    min_delivered: usize,
}

impl Pair {
    /// The server's batches hold `size` packets.
    pub(super) fn new(cell_size: usize, size: usize) -> Result<Self> {
        let config = Config { cell_size, epoch: STEP, batch_limit: size, ..Config::default() };
        let hosted = Geometry::hosted(payload_size(cell_size).try_into()?);
        let event_words = u32::try_from(size * cell_size / 4)?.next_power_of_two().max(hosted.event_words);
        let cells = hosted.cells.max(u32::try_from(8 * size)?);
        let geometry = Geometry { tunnels: 64, lanes: 64, event_words, cells, ..hosted };
        // Covers the steps that flow-control credit takes to return, within what a guest may buffer for all flows.
        let window = u32::try_from(32 * size.div_ceil(TUNNELS) * cell_size)?.min(1 << 24);
        let mut server = End::new(config, TenantConfig::new(geometry), window)?;
        let outward = TenantConfig { outward: true, ..TenantConfig::new(geometry) };
        let mut client = End::new(Config { batch_limit: 8 * TUNNELS, ..config }, outward, window)?;
        server.guest.configure(&[SATURATING], &[KEY])?;
        for _ in 0..TUNNELS {
            let dial = client.guest.dial(PEER, KEY, Name::DEFAULT)?;
            let flow = client.guest.connect(dial, 0)?;
            client.guest.write(flow, b"go", 0)?;
            client.flows.push(flow);
        }
        Ok(Self {
            server,
            client,
            now: 0,
            buffer: vec![0x55; 1 << 16],
            delivered: 0,
            min_delivered: size * cell_size / 2,
        })
    }

    /// Runs all but the server's transmitter: the client receives the last batch, and the server's guest writes.
    pub(super) fn run_guests(&mut self) -> Result<()> {
        let Self { server, client, buffer, .. } = self;
        client.receive(&server.batch, self.now, buffer);
        self.now += STEP;
        for end in [&mut *server, &mut *client] {
            while let Some(job) = end.engine.poll_job() {
                end.engine.finish(job.run(std::array::from_fn(|_| fastrand::u8(..))));
            }
            end.guest.poll(self.now);
        }
        self.delivered = client.until_blocked(|guest, flow| guest.read(flow, buffer))?;
        server.flows.extend(std::iter::from_fn(|| server.guest.accept()));
        server.until_blocked(|guest, flow| guest.write(flow, buffer, self.now))?;
        for end in [server, &mut *client] {
            // One poll's work is bounded.
            while end.guest.poll(self.now) <= self.now {}
        }
        client.engine.prepare(self.now, &mut client.batch, || fastrand::u64(..));
        Ok(())
    }

    /// Plans, fills and seals the server's next batch.
    pub(super) fn prepare(&mut self) -> &Batch {
        self.server.engine.prepare(self.now, &mut self.server.batch, || fastrand::u64(..));
        &self.server.batch
    }

    /// The server takes in the client's acknowledgements.
    pub(super) fn receive(&mut self) {
        self.server.receive(&self.client.batch, self.now, &mut self.buffer);
    }

    /// Whether the batches are mostly payload by now, which takes longer to fill than dummies do.
    pub(super) fn carried_payload(&self) -> bool {
        self.delivered >= self.min_delivered
    }
}

impl End {
    fn new(config: Config, limits: TenantConfig, window: u32) -> Result<Self> {
        let region: Region = (0..limits.geometry.words()?).map(|_| AtomicU64::new(0)).collect();
        let mut engine = Engine::new(config)?;
        let tenant = engine.add_tenant(Arc::clone(&region), limits, 1)?;
        let guest = Guest::new(region, Heap, Limits { window, ..Limits::default() });
        Ok(Self {
            engine,
            tenant,
            batch: Batch::new(&config),
            guest: guest.context("out of memory")?,
            flows: Vec::new(),
        })
    }

    fn receive(&mut self, batch: &Batch, now: Nanos, buffer: &mut [u8]) {
        for packet in batch.packets() {
            let datagram = &mut buffer[..packet.len];
            datagram.copy_from_slice(batch.datagram(packet));
            self.engine.receive(self.tenant, PEER, datagram, now);
        }
    }

    /// Repeats a read or a write on each flow until it would block, and returns the bytes moved.
    fn until_blocked(
        &mut self,
        mut call: impl FnMut(&mut Guest<Region, Heap>, FlowId) -> Result<usize, Error>,
    ) -> Result<usize> {
        let mut total = 0;
        for &flow in &self.flows {
            loop {
                match call(&mut self.guest, flow) {
                    Ok(0) | Err(Error::WouldBlock) => break,
                    result => total += result.context("a flow of the trial failed")?,
                }
            }
        }
        Ok(total)
    }
}
