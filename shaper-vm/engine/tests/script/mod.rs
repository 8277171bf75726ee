//! Feeds datagrams that no holder of the key sent to both ends of a running tunnel. The property tests and
//! the `packet` fuzz target share it.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};

use pacer_abi::{
    AnyCommand, Claims, Class, ClientName, Command, Geometry, GuestEnd, Key, MILLIS, Name, Nanos, Schedule,
    ServerKey, Steady,
};
use pacer_engine::wire::{Header, Label, Note};
use pacer_engine::{Batch, Config, Engine, HANDSHAKE_SIZE, NOTE_SIZE, TenantConfig, TenantId};

const fn address(host: u8) -> SocketAddr {
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, host), 7443))
}

const SERVER: SocketAddr = address(1);
const CLIENT: SocketAddr = address(2);
const STRANGER: SocketAddr = address(3);
const KEY: Key = Key([7; 32]);
static SERVER_KEY: LazyLock<ServerKey> = LazyLock::new(|| pacer_credential::server_key(Key([8; 32])));

/// When a datagram left, for where, and its bytes.
type Trace = Vec<(Nanos, SocketAddr, Vec<u8>)>;

/// A shaper with one tenant, whose guest has given its commands and then fallen silent.
struct Shaper {
    engine: Engine<Arc<[AtomicU64]>>,
    tenant: TenantId,
    batch: Batch,
    entropy: u8,
}

impl Shaper {
    fn new(commands: &[AnyCommand], entropy: u8) -> Self {
        let config = Config { epoch: MILLIS, batch_limit: 16, ..Config::default() };
        let geometry = Geometry {
            payload: 1184,
            tunnels: 4,
            lanes: 4,
            depth: 4,
            cells: 16,
            event_words: 8192,
            command_words: 64,
        };
        let region: Arc<[_]> = (0..geometry.words().unwrap()).map(|_| AtomicU64::new(0)).collect();
        let mut engine = Engine::new(config).unwrap();
        let limits = TenantConfig { outward: true, ..TenantConfig::new(geometry) };
        let tenant = engine.add_tenant(Arc::clone(&region), limits, 1).unwrap();
        let mut shaper = Self { engine, tenant, batch: Batch::new(&config), entropy };
        let mut guest = GuestEnd::new(region);
        guest.greet_newest().unwrap();
        shaper.epoch(0);
        assert!(commands.iter().all(|command| guest.send_any(command)));
        shaper
    }

    fn receive(&mut self, from: SocketAddr, datagram: &[u8], now: Nanos) -> bool {
        self.engine.receive(self.tenant, from, &mut datagram.to_vec(), now)
    }

    fn epoch(&mut self, now: Nanos) -> Trace {
        while let Some(job) = self.engine.poll_job() {
            self.engine.finish(job.run_at(0, [self.entropy; 32]));
        }
        self.engine.prepare(now, &mut self.batch, || now);
        self.batch.packets().iter().map(|p| (now, p.to, self.batch.datagram(p).to_vec())).collect()
    }
}

fn server() -> Shaper {
    let schedule = Schedule::Steady(Steady::new(2 * MILLIS, 2 * MILLIS));
    let class = Class { name: Name::DEFAULT, schedule };
    let [class, key, commit] = [Command::Class(class), Command::Key(KEY), Command::Commit].map(Into::into);
    Shaper::new(&[class, key, AnyCommand::ServerKey(*SERVER_KEY), commit], 1)
}

/// Runs a steady tunnel for 32 epochs. Halfway, `meddle` gets both shapers and what they have sent so far.
fn tunnel(has_credential: bool, mut meddle: impl FnMut([&mut Shaper; 2], &Trace, Nanos)) -> Trace {
    let claims = Claims { name: ClientName::new("alice").unwrap(), issued: 0, expires: Claims::NEVER };
    let (credential, class) = (pacer_credential::issue(&SERVER_KEY, claims), Name::DEFAULT);
    let dial = match has_credential {
        true => AnyCommand::Dial { dial: 0, server: SERVER, credential, class },
        false => Command::Dial { dial: 0, server: SERVER, key: KEY, class }.into(),
    };
    let (mut server, mut client, mut trace) = (server(), Shaper::new(&[dial], 2), Trace::new());
    for now in (1..=32).map(|epoch| epoch * MILLIS) {
        for (now, to, datagram) in [server.epoch(now), client.epoch(now)].concat() {
            match to {
                SERVER => server.receive(CLIENT, &datagram, now),
                CLIENT => client.receive(SERVER, &datagram, now),
                _ => false,
            };
            trace.push((now, to, datagram));
        }
        if now == 16 * MILLIS {
            meddle([&mut server, &mut client], &trace, now);
        }
    }
    assert!(server.engine.traffic(server.tenant).unwrap().cells_received > 8, "the tunnel did not run");
    trace
}

/// Checks that whatever a parser accepts survives being written and read again.
pub(crate) fn parse(bytes: &[u8]) {
    if let Some(header) = Header::parse(bytes) {
        assert!(bytes.starts_with(&header.emit()));
    }
    if let Some((label, content)) = Label::parse(bytes) {
        assert!(bytes.starts_with(&label.emit(content)));
    }
    if let Some((note, content)) = Note::parse(bytes) {
        assert_eq!(Note::parse(&note.emit(content)), Some((note, content)));
        let mut end = note.ack.end;
        for range in note.ack.ranges() {
            assert!(range.start < range.end && range.end <= end);
            end = range.start;
        }
    }
}

/// Checks that a server with no tunnel sends nothing in return for these bytes, at each of the wire's sizes.
pub(crate) fn knock(bytes: &[u8]) {
    let mut server = server();
    server.epoch(MILLIS);
    for len in [bytes.len(), NOTE_SIZE, HANDSHAKE_SIZE] {
        let mut datagram = bytes.to_vec();
        datagram.resize(len, 0);
        assert!(!server.receive(STRANGER, &datagram, MILLIS));
    }
    assert!([2, 10, 2000].iter().all(|&epoch| server.epoch(epoch * MILLIS).is_empty()));
}

/// Replays, damages and cuts recorded packets as a script of 6-byte steps says. Not one byte that either end
/// sends may change.
pub(crate) fn meddle(script: &[u8]) {
    static UNDISTURBED: LazyLock<[Trace; 2]> =
        LazyLock::new(|| [false, true].map(|kind| tunnel(kind, |_, _, _| {})));
    let kind = script.len() % 2;
    let disturbed = tunnel(kind == 1, |shapers, trace, now| {
        for &[op, which, route, low, high, mask] in script.as_chunks().0 {
            let mut datagram = trace[usize::from(which) % trace.len()].2.clone();
            let at = usize::from(u16::from_le_bytes([low, high]));
            let len = datagram.len();
            match op % 4 {
                0 => {}
                1 => datagram[at % 20] ^= mask,
                2 => datagram[at % len] ^= mask,
                _ => datagram.resize(at % 1500, mask),
            }
            // An exact replay of a shared key's hello earns a reply.
            if kind == 1 || datagram != trace[0].2 {
                let from = [SERVER, CLIENT, STRANGER][usize::from(route / 2 % 3)];
                assert!(!shapers[usize::from(route % 2)].receive(from, &datagram, now));
            }
        }
    });
    assert!(disturbed == UNDISTURBED[kind], "a forged or replayed packet changed the wire");
}
