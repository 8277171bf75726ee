//! What a server receives under some load, recorded once.
//!
//! Every packet is a function of public inputs, so a recording suits any server with the same settings, whatever
//! its guest does. A replay therefore has real acknowledgements, and needs no core for the clients.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Result, anyhow, ensure};
use pacer_abi::{
    AnyCommand, Class, Command, Event, Exchange, Geometry, GuestEnd, Incoming, Key, MICROS, MILLIS, Name,
    Nanos, Policy, Received, Schedule,
};
use pacer_engine::{Config, payload_size};

use crate::node::{Node, Region};

/// The paper's.
pub(crate) const EPOCH: Nanos = 120 * MICROS;

const KEY: Key = Key([7; 32]);
const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 7443);
const CLIENT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)), 40_000);
/// The clients dial this often, which the server's handshakes keep up with.
const DIALS_EACH_EPOCH: usize = 4;
/// For the congestion windows to open.
const SETTLING: Nanos = 100 * MILLIS;

/// Exchanges that outlast the benchmark, spread evenly over tunnels and over time.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub(crate) tunnels: u32,
    pub(crate) exchanges: u32,
    /// Each core has `batch_limit` cells due in each epoch.
    pub(crate) config: Config,
    pub(crate) cores: usize,
}

impl Load {
    /// On one core, with the default settings.
    pub(crate) fn new(tunnels: u32, exchanges: u32) -> Self {
        Self { tunnels, exchanges, config: Config::default(), cores: 1 }
    }

    /// The cells due in each epoch.
    pub(crate) fn cells(self) -> usize {
        self.config.batch_limit * self.cores
    }

    fn spacing(self) -> Nanos {
        self.config.epoch * u64::from(self.exchanges.max(1)) / self.cells() as u64
    }

    /// The hosted default, with room for the load. So many lanes are shallow, as they would have to be.
    pub(crate) fn geometry(self) -> Result<Geometry> {
        let hosted = Geometry::hosted(payload_size(self.config.cell_size).try_into()?);
        let lanes = self.exchanges.max(1024);
        let depth = if lanes > 4096 { 4 } else { 64 };
        // A response gets its turn only if a full lane and two more buffers can be set aside, out of three quarters.
        let (tunnels, cells) = (self.tunnels.max(hosted.tunnels), (lanes * (depth + 2)).div_ceil(3) * 4);
        Ok(Geometry { tunnels, lanes, depth, cells, event_words: 1 << 22, ..hosted })
    }

    fn server(self) -> Result<(Node, GuestEnd<Region>)> {
        let (node, mut guest) = Node::new(self.config, self.cores, self.geometry()?, 1)?;
        let mut policy = Policy::DEFAULT;
        (policy.per_response, policy.per_cell) = (0, 0);
        ensure!(guest.send_any(&AnyCommand::Policy(policy)), "the ring is full");
        let exchange = Exchange { request_cells: 1, ..Exchange::new(10 * MILLIS, self.spacing(), 1 << 24) };
        let class = Class { name: Name::DEFAULT, schedule: Schedule::Exchange(exchange) };
        let commands = [Command::Class(class), Command::Key(KEY), Command::Commit];
        ensure!(commands.iter().all(|command| guest.send(command)), "the ring is full");
        Ok((node, guest))
    }
}

pub(crate) struct Script {
    pub(crate) load: Load,
    /// The datagrams that arrive before each epoch.
    epochs: Vec<Vec<Vec<u8>>>,
    /// How many epochs pass before the full load runs.
    warm_up_epochs: usize,
}

impl Script {
    /// Runs the load's clients against a server, for `epochs` once all exchanges run.
    pub(crate) fn record(load: Load, epochs: usize) -> Result<Self> {
        let (mut server, _guest) = load.server()?;
        let config = Config { batch_limit: 4096, ..load.config };
        let (mut client, mut guest) = Node::new(config, 1, Geometry { cells: 16, ..load.geometry()? }, 2)?;
        let mut script = Self { load, epochs: Vec::new(), warm_up_epochs: 0 };
        let (mut dials, mut tunnels, mut opened) = (0..load.tunnels, Vec::new(), 0);
        let (mut settled, mut sent_by_then) = (Nanos::MAX, 0);
        while server.now < settled || script.epochs.len() < script.warm_up_epochs + epochs {
            for dial in dials.by_ref().take(DIALS_EACH_EPOCH) {
                ensure!(guest.send(&Command::Dial { dial, server: SERVER, key: KEY, class: Name::DEFAULT }));
            }
            while let Some(incoming) = guest.receive_any(&mut []).map_err(|trouble| anyhow!("{trouble}"))? {
                match incoming {
                    Received::Incoming(Incoming::Event(Event::TunnelUp(up))) => tunnels.push(up.tunnel),
                    Received::Incoming(Incoming::Event(
                        event @ (Event::DialFailed { .. } | Event::TunnelDown { .. }),
                    )) => {
                        anyhow::bail!("a client saw {event:?}")
                    }
                    _ => {}
                }
            }
            guest.release();
            if tunnels.len() == load.tunnels as usize && settled == Nanos::MAX {
                for _ in 0..u32::try_from(load.cells() / 4)?.min(load.exchanges - opened) {
                    ensure!(
                        guest.send(&Command::Open {
                            tunnel: tunnels[opened as usize % tunnels.len()],
                            token: 0
                        })
                    );
                    opened += 1;
                }
                settled = if opened == load.exchanges { server.now + SETTLING } else { Nanos::MAX };
            }
            script.epochs.push(exchange(&mut server, &mut client));
            if server.now < settled {
                (script.warm_up_epochs, sent_by_then) = (script.warm_up_epochs + 1, server.cells_sent());
            }
        }
        let (sent, due) = (server.cells_sent() - sent_by_then, (epochs * load.cells()) as u64);
        ensure!(sent * 100 >= due * 97, "the server sent only {sent} of the load's {due} cells");
        Ok(script)
    }

    /// A new server at the start of the script, and its guest's end.
    pub(crate) fn replay(&self) -> Result<(Replay<'_>, GuestEnd<Region>)> {
        let (node, guest) = self.load.server()?;
        Ok((Replay { node, script: self, epoch: 0, scratch: Vec::new() }, guest))
    }
}

/// Runs one epoch at both ends, and returns what the server received in it.
fn exchange(server: &mut Node, client: &mut Node) -> Vec<Vec<u8>> {
    let sent = |node: &Node| {
        let batches = node.batches.iter();
        batches.flat_map(|it| it.packets().iter().map(|p| it.datagram(p).to_vec())).collect::<Vec<_>>()
    };
    let (down, up) = (sent(server), sent(client));
    down.into_iter().for_each(|mut datagram| client.receive(SERVER, &mut datagram));
    up.iter().for_each(|datagram| server.receive(CLIENT, &mut datagram.clone()));
    server.prepare();
    client.prepare();
    up
}

pub(crate) struct Replay<'a> {
    pub(crate) node: Node,
    script: &'a Script,
    epoch: usize,
    scratch: Vec<u8>,
}

impl Replay<'_> {
    /// Runs until the load is full.
    pub(crate) fn warm_up(&mut self) {
        while self.epoch < self.script.warm_up_epochs && self.receive() {
            self.node.prepare();
        }
    }

    /// Hands the server the next epoch's datagrams, unless the script is over. Its `prepare` must follow.
    pub(crate) fn receive(&mut self) -> bool {
        let Some(datagrams) = self.script.epochs.get(self.epoch) else { return false };
        for datagram in datagrams {
            self.scratch.clone_from(datagram);
            self.node.receive(CLIENT, &mut self.scratch);
        }
        self.epoch += 1;
        true
    }
}
