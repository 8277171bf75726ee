//! A process with many tunnels: one shaper and one guest core, which runs flows and checks their bytes.
//!
//! It prints an [`Event`] on each line, and ends only on a wrong byte or a flow that hangs.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use pacer_abi::{Geometry, Key, Name};
use pacer_core::{DialId, Error, FlowId, Guest, Limits, Storage};
use pacer_hosted::{Mapping, Settings, Shaper, TenantConfig};
use pacer_rig::process::TIMEOUT;
use pacer_rig::tcp::ANY_PORT;
use serde::{Deserialize, Serialize};

use super::flow_data::{self, FlowData};
use super::{nanos, now};

/// The first dials go this many at a time, as real clients would not all arrive in one instant.
const DIALS_AT_ONCE: usize = 64;
const TICK: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) seed: u64,
    pub(super) settings: Settings,
    pub(super) flow_interval: Duration,
    /// The tunnels stay idle until this file exists.
    pub(super) start_file: PathBuf,
    pub(super) targets: Vec<Target>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Target {
    /// The tunnel's number in the reports. A tunnel without one is kept up, and carries no flow.
    pub(super) number: Option<usize>,
    pub(super) server: SocketAddr,
    pub(super) key: [u8; 32],
    pub(super) class: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// Each tunnel with a number has been up.
    Dialled,
    /// A flow ended cleanly, with every byte.
    Whole { tunnel: usize, began: Duration, bytes: usize },
    /// A flow ended with an error. `since` is when the tunnel's previous flow began.
    Failed { tunnel: usize, since: Duration, at: Duration, reason: String },
}

impl Event {
    fn print(&self) -> Result<()> {
        println!("{}", serde_json::to_string(self)?);
        Ok(())
    }
}

pub(crate) struct Heap;

impl Storage for Heap {
    type Table<T> = Box<[T]>;

    fn table<T: Default>(&self, len: usize) -> Option<Box<[T]>> {
        Some((0..len).map(|_| T::default()).collect())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Tunnel {
    number: usize,
    dial: DialId,
    /// When its last flow began, or else when it was dialled.
    since: Duration,
}

struct Flow {
    tunnel: Tunnel,
    began: Duration,
    data: FlowData,
    written: usize,
    read: usize,
}

struct Client {
    guest: Guest<Mapping, Heap>,
    rng: Rng,
    flow_interval: Duration,
    /// Tunnels with no flow, by when their next is due.
    waiting: BinaryHeap<Reverse<(Duration, Tunnel)>>,
    flows: HashMap<FlowId, Flow>,
}

pub(super) fn run(job: &Path) -> Result<()> {
    let Job { seed, settings, flow_interval, start_file, targets } = serde_json::from_slice(&fs::read(job)?)?;
    let room = 2 * u32::try_from(targets.len())? + 16;
    let payload = u32::try_from(pacer_engine::payload_size(settings.engine.cell_size))?;
    let geometry = Geometry {
        tunnels: room,
        lanes: room,
        depth: 64,
        cells: 16 * room,
        event_words: 1 << 18,
        ..Geometry::hosted(payload)
    };
    let shaper = Shaper::start(settings)?;
    let socket = UdpSocket::bind(ANY_PORT)?;
    let (_, link) =
        shaper.add_tenant(socket, TenantConfig { outward: true, ..TenantConfig::new(geometry) })?;
    let limits = Limits { flows: 2 * room, dials: room, ..Limits::default() };
    let guest = Guest::new(Mapping::new(&link.region)?, Heap, limits).context("out of memory")?;
    let mut client = Client {
        guest,
        rng: Rng::with_seed(seed),
        flow_interval,
        waiting: BinaryHeap::new(),
        flows: HashMap::new(),
    };

    let mut targets = targets.into_iter();
    let (mut dialling, mut idle, mut dialled) = (Vec::<Tunnel>::new(), Vec::new(), false);
    loop {
        idle.extend(dialling.extract_if(.., |tunnel| client.guest.tunnel(tunnel.dial).is_some()));
        for Target { number, server, key, class } in targets.by_ref().take(DIALS_AT_ONCE - dialling.len()) {
            let dial = client.guest.dial(server, Key(key), Name::new(&class).context("a bad class name")?)?;
            dialling.extend(number.map(|number| Tunnel { number, dial, since: now() }));
        }
        if !dialled && dialling.is_empty() && targets.len() == 0 {
            dialled = true;
            Event::Dialled.print()?;
        }
        if !idle.is_empty() && start_file.exists() {
            idle.drain(..).for_each(|tunnel| client.schedule_next_flow(tunnel));
        }
        client.work()?;
        let due = Duration::from_nanos(client.guest.poll(nanos(now())));
        if client.guest.take_doorbell() {
            link.ring()?;
        }
        link.wait(due.saturating_sub(now()).min(TICK))?;
    }
}

impl Client {
    fn schedule_next_flow(&mut self, tunnel: Tunnel) {
        self.waiting.push(Reverse((now() + self.flow_interval.mul_f64(2.0 * self.rng.f64()), tunnel)));
    }

    fn work(&mut self) -> Result<()> {
        let time = now();
        self.guest.poll(nanos(time));
        while let Some(id) = self.guest.poll_ready() {
            self.advance(id)?;
        }
        while let Some(&Reverse((due, tunnel))) = self.waiting.peek()
            && due <= time
        {
            self.waiting.pop();
            if self.guest.tunnel(tunnel.dial).is_none() {
                self.schedule_next_flow(tunnel);
                continue;
            }
            let id = self.guest.connect(tunnel.dial, nanos(time))?;
            let data = FlowData::new(self.rng.u64(..));
            self.flows.insert(id, Flow { tunnel, began: time, data, written: 0, read: 0 });
            self.advance(id)?;
        }
        for Flow { tunnel, began, read, .. } in self.flows.values() {
            ensure!(time - *began < TIMEOUT, "a flow in tunnel {} hangs after {read} bytes", tunnel.number);
        }
        Ok(())
    }

    fn advance(&mut self, id: FlowId) -> Result<()> {
        let Some(flow) = self.flows.get_mut(&id) else { return Ok(()) };
        let (tunnel, began) = (flow.tunnel, flow.began);
        let outcome = flow.advance(&mut self.guest, id);
        let event =
            match outcome.with_context(|| format!("a response in tunnel {} was damaged", tunnel.number))? {
                Some(Error::WouldBlock) => return Ok(()),
                Some(error) => Event::Failed {
                    tunnel: tunnel.number,
                    since: tunnel.since,
                    at: now(),
                    reason: error.to_string(),
                },
                None => Event::Whole { tunnel: tunnel.number, began, bytes: flow.written + flow.read },
            };
        self.flows.remove(&id);
        self.guest.close(id);
        self.schedule_next_flow(Tunnel { since: began, ..tunnel });
        event.print()
    }
}

impl Flow {
    /// Writes and reads as much as it can. Returns the error that stopped it, or `None` at a clean end.
    fn advance(&mut self, guest: &mut Guest<Mapping, Heap>, id: FlowId) -> Result<Option<Error>> {
        while self.written < self.data.request.len() {
            match guest.write(id, &self.data.request[self.written..], nanos(now())) {
                Ok(count) => self.written += count,
                Err(error) => return Ok(Some(error)),
            }
        }
        let mut buffer = [0; 4096];
        loop {
            let count = match guest.read(id, &mut buffer) {
                Ok(count) => count,
                Err(error) => return Ok(Some(error)),
            };
            flow_data::check(&self.data.response, self.read, &buffer[..count])?;
            self.read += count;
            if count == 0 {
                return Ok(None);
            }
        }
    }
}
