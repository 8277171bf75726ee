//! A server, its clients and the network between them.

use std::cell::RefCell;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use pacer_abi::{
    Claims, Class, ClassOptions, ClientKey, ClientName, Credential, Geometry, Key, Name, Nanos, Policy,
    Revocation, ServerKey,
};
use pacer_core::{Configuration, DialId, Limits};
use pacer_engine::{Config, TenantConfig, payload_size};

use crate::apps::Apps;
use crate::network::Network;
use crate::{Balancer, Datagram, Flow, Link, Node, Outcome, Shaper, Sighting};

/// The first key, which every client has unless [`Setup::keys`] says otherwise.
pub const KEY: Key = Key([7; 32]);

/// What wall clocks read at time 0, in seconds since 1970.
pub const DATE: u64 = 1_800_000_000;

/// The public inputs of a run.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The server's classes.
    pub classes: Vec<Class>,
    /// Those of each class, or of none.
    pub options: Vec<ClassOptions>,
    /// The class that each client names. Every second client uses IPv6.
    pub clients: Vec<Name>,
    /// How many keys a server has. The clients take them in turn.
    pub keys: u8,
    /// Whether clients have credentials in their place, under as many names.
    pub credentials: bool,
    /// With more than one, clients dial a [`Balancer`] in front of so many servers, and can change their ports.
    pub replicas: usize,
    /// If set, those servers are in mitigation domains with this interval.
    pub domain: Option<Nanos>,
    /// The pace and the shares of every server.
    pub policy: Policy,
    /// The settings of all shapers.
    pub config: Config,
    /// The transmitter cores of each.
    pub cores: usize,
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
            options: Vec::new(),
            clients: vec![class.name],
            keys: 1,
            credentials: false,
            replicas: 1,
            domain: None,
            policy: Policy::DEFAULT,
            config,
            cores: 1,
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
    /// The server or its replicas, then the clients, then whatever a test has added.
    pub nodes: Vec<Node>,
    /// The network, which a test may change as it goes.
    pub link: Link,
    /// What stands in front of the replicas.
    pub balancer: Balancer,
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
    setup: Setup,
    shapers: Vec<Rc<RefCell<Shaper>>>,
    apps: Vec<Apps>,
    network: Network,
}

impl World {
    /// Starts the server and has each client dial it.
    pub fn new(setup: &Setup, script: Vec<Flow>) -> Self {
        let mut world = Self {
            now: 0,
            nodes: Vec::new(),
            link: setup.link,
            balancer: Balancer::new(setup.seed),
            script,
            outcomes: Vec::new(),
            trace: Vec::new(),
            recording: None,
            unmasked_cost: 0,
            setup: setup.clone(),
            shapers: Vec::new(),
            apps: Vec::new(),
            network: Network::new(setup.seed),
        };
        for _ in 0..setup.replicas {
            let config = TenantConfig { interval: setup.domain, ..TenantConfig::new(setup.geometry) };
            let node = world.add_server(None, config, &setup.classes);
            if setup.domain.is_some() {
                world.nodes[node].confine();
                world.configure(node, &setup.classes, &[]);
            }
            world.balancer.rotation.push(world.nodes[node].address);
        }
        for &class in &setup.clients {
            world.add_client(0, class);
        }
        world
    }

    /// Adds a server, on the shaper of the node `beside` or else on one of its own, and returns its node.
    pub fn add_server(&mut self, beside: Option<usize>, config: TenantConfig, classes: &[Class]) -> usize {
        let port = 7443 + u16::try_from(self.nodes.len()).expect("a small world");
        let node = self.add_node((Ipv4Addr::new(192, 0, 2, 1), port).into(), beside, config);
        self.configure(node, classes, &[]);
        node
    }

    fn configure(&mut self, node: usize, classes: &[Class], revocations: &[Revocation]) {
        let Setup { keys, credentials, ref options, policy, .. } = self.setup;
        let keys: Vec<_> = (0..keys.into()).filter(|_| !credentials).map(|place| self.key(place)).collect();
        let server_keys = Vec::from_iter(credentials.then(Self::server_key));
        let configuration =
            Configuration { classes, options, keys: &keys, server_keys: &server_keys, revocations };
        self.nodes[node].guest.set_policy(policy).expect("a valid policy");
        self.nodes[node].guest.configure_with(&configuration).expect("valid classes");
    }

    /// Replaces the first server's revocations.
    pub fn revoke(&mut self, revocations: &[Revocation]) {
        self.configure(0, &self.setup.classes.clone(), revocations);
        self.nodes[0].guest_due = self.now;
    }

    /// Has a server's guest begin a drain, or configure itself as a new one would.
    pub fn set_draining(&mut self, node: usize, draining: bool) {
        self.setup.policy.draining = draining;
        self.configure(node, &self.setup.classes.clone(), &[]);
        (self.setup.policy.draining, self.nodes[node].guest_due) = (false, self.now);
    }

    /// The key that every server has, with [`Setup::credentials`].
    pub fn server_key() -> ServerKey {
        pacer_credential::server_key(KEY)
    }

    /// The credential of the client at this place.
    pub fn credential(&self, place: usize) -> Credential {
        let name = ClientName::new(&format!("client{}", place % usize::from(self.setup.keys)))
            .expect("a valid name");
        pacer_credential::issue(&Self::server_key(), Claims { name, issued: DATE, expires: Claims::NEVER })
    }

    /// The key of the client at this place.
    pub fn key(&self, place: usize) -> Key {
        Key(KEY.0.map(|byte| byte + (place % usize::from(self.setup.keys)).to_le_bytes()[0]))
    }

    /// Adds a client of the node `server`, and returns its place among the clients.
    pub fn add_client(&mut self, server: usize, class: Name) -> usize {
        let place = self.apps.iter().filter_map(Apps::dial).count();
        let key = if self.setup.credentials { self.credential(place).into() } else { self.key(place).into() };
        self.add_client_with(server, class, key)
    }

    /// Like [`add_client`](Self::add_client), with a key of the caller's choice.
    pub fn add_client_with(&mut self, server: usize, class: Name, key: ClientKey) -> usize {
        let place = self.apps.iter().filter_map(Apps::dial).count();
        let port = 40_000 + u16::try_from(place).expect("a small world");
        let address = match place % 2 {
            0 => SocketAddr::from((Ipv4Addr::new(198, 51, 100, 1), port)),
            _ => SocketAddr::from((Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1), port)),
        };
        let config = TenantConfig { outward: true, ..TenantConfig::new(self.setup.geometry) };
        let (node, mut server) = (self.add_node(address, None, config), self.nodes[server].address);
        if self.setup.replicas > 1 {
            (server, self.nodes[node].ports) = (Balancer::ADDRESS, Some((port, port)));
        }
        let dial = self.nodes[node].guest.dial(server, key, class).expect("room for a dial");
        self.apps[node] = Apps::client(dial, place);
        place
    }

    fn add_node(&mut self, address: SocketAddr, beside: Option<usize>, config: TenantConfig) -> usize {
        let shaper = beside.map(|node| Rc::clone(&self.nodes[node].shaper)).unwrap_or_else(|| {
            let shaper = Rc::new(RefCell::new(Shaper::new(
                self.setup.config,
                self.setup.cores,
                address.port().into(),
            )));
            self.shapers.push(Rc::clone(&shaper));
            shaper
        });
        self.nodes.push(Node::new(address, shaper, config, self.setup.limits));
        self.apps.push(Apps::default());
        self.nodes.len() - 1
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
            let guests = self.nodes.iter().map(|node| node.guest_due.max(node.paused_until));
            let shapers = self.shapers.iter().map(|shaper| shaper.borrow().next_step());
            let next =
                guests.chain(shapers).chain(self.network.next_arrival()).min().unwrap_or(end).max(self.now);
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
        self.configure(0, &self.setup.classes.clone(), &[]);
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
        self.apps.iter().filter_map(Apps::dial).nth(client).expect("a client")
    }

    /// What the link's rival has delivered.
    pub fn rival_bytes(&self) -> u64 {
        self.network.rival.delivered
    }

    /// Hands a datagram to whoever has its destination, at once.
    pub fn deliver(&mut self, mut datagram: Datagram) {
        self.balancer.translate(&mut datagram);
        if let Some(node) = self.nodes.iter_mut().find(|node| node.address == datagram.to && !node.is_down) {
            node.receive(datagram.from, &mut datagram.bytes, self.now);
        }
    }

    fn step(&mut self) {
        while let Some(datagram) = self.network.receive(self.now) {
            self.deliver(datagram);
        }
        for index in 0..self.shapers.len() {
            while self.shapers[index].borrow().next_step() <= self.now {
                self.run_shaper(index);
            }
        }
        for index in 0..self.nodes.len() {
            self.nodes[index].change_port();
            let node = &self.nodes[index];
            if node.guest_due.max(node.paused_until) <= self.now {
                self.run_guest(index);
            }
        }
    }

    fn run_shaper(&mut self, index: usize) {
        let shared = Rc::clone(&self.shapers[index]);
        let shaper = &mut *shared.borrow_mut();
        let find = |nodes: &[Node], tenant| {
            let is_it = |node: &Node| Rc::ptr_eq(&node.shaper, &shared) && node.tenant == tenant;
            nodes.iter().position(is_it).expect("a tenant has a node")
        };
        // The barrier held these until now, on the shaper's own clock.
        let (sent, mut delay) = (std::mem::take(&mut shaper.machine.outbox), 0);
        for packets in sent.chunk_by(|a, b| a.tenant == b.tenant) {
            let sender = find(&self.nodes, packets[0].tenant);
            let (node, upward) = (&mut self.nodes[sender], self.apps[sender].dial().is_some());
            if self.unmasked_cost > 0 {
                let before = node.guest.counters().payload_cells;
                node.guest.poll(self.now);
                delay += (node.guest.counters().payload_cells - before) * self.unmasked_cost;
            }
            for packet in packets.iter().filter(|_| !node.is_down) {
                let (time, from, to) = (packet.time + delay, node.address, packet.peer);
                let mut header: [u8; _] = *packet.bytes.first_chunk().expect("a packet has a header");
                if self.setup.credentials {
                    // Only the kind is left, as under a shared key. The rest differs whenever the ciphertext does.
                    header[0] &= 0xf;
                    header[1..].fill(0);
                }
                self.trace.push(Sighting { time, from, to, len: packet.bytes.len(), header });
                let datagram = Datagram { from, to, bytes: packet.bytes.clone() };
                self.recording.iter_mut().for_each(|recording| recording.push(datagram.clone()));
                self.network.send(&self.link, upward, datagram, time);
            }
        }
        shaper.step(self.now);
        for (tenant, time) in shaper.machine.woken.drain(..) {
            let woken = find(&self.nodes, tenant);
            let node = &mut self.nodes[woken];
            node.guest_due = node.guest_due.min(time + node.guest_latency);
        }
    }

    fn run_guest(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let Some((domain, interval)) = node.domain.as_mut().zip(node.config.interval) else {
            return self.run_guest_at(index, self.now);
        };
        let (mut span, due) = (domain.step(self.now, interval).unwrap_or_default(), domain.due);
        while !span.is_empty() {
            self.run_guest_at(index, span.start);
            span.start = self.nodes[index].guest_due.max(span.start + 1);
        }
        self.nodes[index].guest_due = due;
    }

    /// `now` is by the guest's own clock.
    fn run_guest_at(&mut self, index: usize, now: Nanos) {
        let node = &mut self.nodes[index];
        loop {
            node.poll_guest(now);
            let (acted, wake) = self.apps[index].run(&mut node.guest, &self.script, &mut self.outcomes, now);
            if !acted {
                node.guest_due = node.guest_due.min(wake);
                return;
            }
        }
    }
}
