//! A server, its clients and the network between them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use pacer_abi::{Class, Geometry, Key, Name, Nanos};
use pacer_core::{DialId, Limits};
use pacer_engine::{Config, payload_size};

use crate::apps::Apps;
use crate::network::Network;
use crate::{Datagram, Flow, Link, Node, Outcome, Sighting};

/// The key of every client.
pub const KEY: Key = Key([7; 32]);

/// The public inputs of a run.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The server's classes.
    pub classes: Vec<Class>,
    /// The class that each client names. Every second client uses IPv6.
    pub clients: Vec<Name>,
    /// The settings of all shapers.
    pub config: Config,
    /// The layout of all regions.
    pub geometry: Geometry,
    /// The limits of all guests.
    pub limits: Limits,
    /// The network.
    pub link: Link,
    /// The seed of what the network does.
    pub seed: u64,
}

impl Setup {
    /// One client in one class, on a clean network, with small regions.
    pub fn new(class: Class) -> Self {
        let config = Config::default();
        let payload = payload_size(config.cell_size).try_into().expect("a payload is small");
        Self {
            classes: vec![class],
            clients: vec![class.name],
            config,
            geometry: Geometry {
                payload,
                tunnels: 8,
                lanes: 64,
                depth: 256,
                cells: 1024,
                event_words: 1 << 17,
                command_words: 1 << 9,
            },
            limits: Limits { flows: 512, dials: 2, window: 1 << 18, ..Limits::default() },
            link: Link::default(),
            seed: 0,
        }
    }
}

/// A run.
pub struct World {
    /// The virtual time.
    pub now: Nanos,
    /// The server, then the clients.
    pub nodes: Vec<Node>,
    /// The network, which a test may change as it goes.
    pub link: Link,
    /// What the applications do: the secrets. A test may add to it as it goes.
    pub script: Vec<Flow>,
    /// How each flow of the script has ended.
    pub outcomes: Vec<Outcome>,
    /// Every packet sent.
    pub trace: Vec<Sighting>,
    /// If set, a copy of every packet sent is added to it.
    pub recording: Option<Vec<Datagram>>,
    /// A planted leak: a batch leaves this much later for each payload in it, as it would without the mask.
    pub unmasked_cost: Nanos,
    classes: Vec<Class>,
    apps: Vec<Apps>,
    network: Network,
}

impl World {
    /// Starts the server and has each client dial it.
    pub fn new(setup: &Setup, script: Vec<Flow>) -> Self {
        let node =
            |address, is_client| Node::new(address, setup.config, setup.geometry, setup.limits, is_client);
        let server = SocketAddr::from((Ipv4Addr::new(192, 0, 2, 1), 7443));
        let (mut nodes, mut apps) = (vec![node(server, false)], vec![Apps::default()]);
        nodes[0].guest.configure(&setup.classes, &[KEY]).expect("valid classes");
        for ((index, &class), port) in setup.clients.iter().enumerate().zip(40_000..) {
            let address = match index % 2 {
                0 => SocketAddr::from((Ipv4Addr::new(198, 51, 100, 1), port)),
                _ => SocketAddr::from((Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1), port)),
            };
            let mut client = node(address, true);
            let dial = client.guest.dial(server, KEY, class).expect("room for a dial");
            nodes.push(client);
            apps.push(Apps::client(dial, index));
        }
        Self {
            now: 0,
            nodes,
            link: setup.link,
            script,
            outcomes: Vec::new(),
            trace: Vec::new(),
            recording: None,
            unmasked_cost: 0,
            classes: setup.classes.clone(),
            apps,
            network: Network::new(setup.seed),
        }
    }

    /// Runs until a time.
    pub fn run_until(&mut self, end: Nanos) {
        self.run_while(end, |_| true);
    }

    /// Runs until every flow has ended, and returns whether that was before `deadline`.
    pub fn finish(&mut self, deadline: Nanos) -> bool {
        !self.run_while(deadline, |world| world.outcomes.iter().any(|outcome| outcome.result.is_none()))
    }

    /// Runs while a condition holds, up to a time, and returns whether it still holds.
    pub fn run_while(&mut self, end: Nanos, condition: impl Fn(&Self) -> bool) -> bool {
        if self.outcomes.len() < self.script.len() {
            self.outcomes.resize(self.script.len(), Outcome::default());
            self.nodes.iter_mut().skip(1).for_each(|client| client.guest_due = self.now);
        }
        while condition(self) {
            let nodes =
                self.nodes.iter().map(|n| n.next_boundary(self.now).min(n.guest_due.max(n.paused_until)));
            let next = nodes.chain(self.network.next_arrival()).min().unwrap_or(end).max(self.now);
            self.now = next.min(end);
            if next >= end {
                return true;
            }
            self.step();
        }
        false
    }

    /// Kills the server's guest and its applications, and starts them again.
    pub fn restart_server_guest(&mut self) {
        self.nodes[0].restart_guest();
        self.nodes[0].guest.configure(&self.classes, &[KEY]).expect("valid classes");
        self.apps[0] = Apps::default();
    }

    /// Lets the applications accept wrong bytes, for a test in which a guest ruins its own cells.
    pub fn stop_checking(&mut self) {
        self.apps.iter_mut().for_each(|apps| apps.lenient = true);
    }

    /// Stops the scripted applications, for a test that calls the guests itself.
    pub fn stop_applications(&mut self) {
        self.apps.iter_mut().for_each(|apps| apps.stopped = true);
    }

    /// A client's dial.
    pub fn dial(&self, client: usize) -> DialId {
        self.apps[client + 1].dial().expect("a client has a dial")
    }

    /// Hands a datagram to whoever has its destination, at once.
    pub fn deliver(&mut self, mut datagram: Datagram) {
        if let Some(node) = self.nodes.iter_mut().find(|node| node.address == datagram.to) {
            node.receive(datagram.from, &mut datagram.bytes, self.now);
        }
    }

    fn step(&mut self) {
        while let Some(datagram) = self.network.receive(self.now) {
            self.deliver(datagram);
        }
        for index in 0..self.nodes.len() {
            if self.nodes[index].next_boundary(self.now) <= self.now {
                self.run_shaper(index);
            }
            let node = &self.nodes[index];
            if node.guest_due.max(node.paused_until) <= self.now {
                self.run_guest(index);
            }
        }
    }

    fn run_shaper(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let before = node.guest.counters().payload_cells;
        node.prepare(self.now);
        let mut time = self.now;
        if self.unmasked_cost > 0 {
            node.guest.poll(self.now);
            time += (node.guest.counters().payload_cells - before) * self.unmasked_cost;
        }
        for packet in node.batch.packets() {
            let datagram =
                Datagram { from: node.address, to: packet.to, bytes: node.batch.datagram(packet).to_vec() };
            let header = *datagram.bytes.first_chunk().expect("a packet has a header");
            self.trace.push(Sighting { time, from: datagram.from, to: datagram.to, len: packet.len, header });
            self.recording.iter_mut().for_each(|recording| recording.push(datagram.clone()));
            self.network.send(&self.link, index != 0, datagram, time);
        }
    }

    fn run_guest(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        loop {
            node.poll_guest(self.now);
            let (acted, wake) =
                self.apps[index].run(&mut node.guest, &self.script, &mut self.outcomes, self.now);
            if !acted {
                node.guest_due = node.guest_due.min(wake);
                return;
            }
        }
    }
}
