//! A peer that has the right keys and follows no rule. The property test and the `peer` fuzz target share it.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::AtomicU64;

use pacer_abi::{
    AnyCommand, Claims, Class, ClassOptions, ClientName, Command, Event, Exchange, Geometry, GuestEnd,
    Handle, Incoming, Key, MILLIS, Name, Nanos, Received, Schedule, Steady,
};
use pacer_plan::{Terms, TunnelId};

use super::credential::{self, Greeting, Identity, Renewal};
use super::flood::CookieReply;
use super::job::TaskResult;
use super::terms::{NEWEST_VERSION, Parameters, Reply};
use crate::keys::Secret;
use crate::wire::{Ack, Content, ControlFrame, HEADER, Label, Note, Reader, Writer};
use crate::{Batch, Config, DEFAULT_CELL_SIZE, Engine, HANDSHAKE_SIZE, NOTE_SIZE, TenantConfig, TenantId};

const KEY: Key = Key([7; 32]);
const DATE: u64 = 1_800_000_000;
const PARAMETERS: Parameters = Parameters {
    site: 1,
    wire_id: 1,
    cell_size: DEFAULT_CELL_SIZE,
    ack_delay: MILLIS,
    heartbeat: 100 * MILLIS,
    uptime: 1,
    header_key: 1,
    renewal_period: 1000 * MILLIS,
};

/// The choices of a run. Past its end they are all 0.
struct Script<'a>(Reader<'a>);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.u8().unwrap_or(0)
    }

    /// A number that is mostly small, and otherwise next to a power of two.
    fn number<T: TryFrom<u64> + Default>(&mut self) -> T {
        let number = match self.byte() {
            small @ ..0xc0 => u64::from(small % 48),
            large => (1_u64 << (large % 48)).wrapping_add(u64::from(self.byte() % 3)) - 1,
        };
        number.try_into().unwrap_or_default()
    }

    fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.byte() % 4 {
            bytes[usize::from(u16::from_le_bytes([self.byte(), self.byte()])) % bytes.len()] ^= self.byte();
        }
    }
}

/// A shaper with one tenant, whose guest reads its events and sends nothing.
struct End {
    engine: Engine<Arc<[AtomicU64]>>,
    tenant: TenantId,
    guest: GuestEnd<Arc<[AtomicU64]>>,
    tunnel: Option<Handle>,
    batch: Batch,
    entropy: u8,
    /// The number of its last forged packet.
    number: u64,
}

fn address(end: usize) -> SocketAddr {
    ([192, 0, 2, [1, 2, 3][end]], 7443).into()
}

impl End {
    fn new(commands: &[AnyCommand], entropy: u8) -> Self {
        let config = Config {
            epoch: MILLIS,
            batch_limit: 16,
            heartbeat: PARAMETERS.heartbeat,
            renew_after: MILLIS,
            ..Config::default()
        };
        let geometry = Geometry {
            payload: 1184,
            tunnels: 2,
            lanes: 8,
            depth: 16,
            cells: 64,
            event_words: 8192,
            command_words: 128,
        };
        let region: Arc<[_]> = (0..geometry.words().unwrap()).map(|_| AtomicU64::new(0)).collect();
        let (mut engine, limits) =
            (Engine::new(config).unwrap(), TenantConfig { outward: true, ..TenantConfig::new(geometry) });
        let tenant = engine.add_tenant(Arc::clone(&region), limits, 1).unwrap();
        let mut end = Self {
            engine,
            tenant,
            guest: GuestEnd::new(region),
            tunnel: None,
            batch: Batch::new(&config),
            entropy,
            number: 8,
        };
        end.guest.greet_newest().unwrap();
        end.epoch(0);
        assert!(commands.iter().all(|command| end.guest.send_any(command)));
        end
    }

    /// Returns what it sends.
    fn epoch(&mut self, now: Nanos) -> Vec<Vec<u8>> {
        while let Some(job) = self.engine.poll_job() {
            self.entropy = self.entropy.wrapping_add(2);
            self.engine.finish(job.run_at(DATE, [self.entropy; 32]));
        }
        self.engine.prepare(now, &mut self.batch, || now + u64::from(self.entropy));
        while let Some(record) =
            self.guest.receive_any(&mut [0; 1184]).expect("the shaper's events are valid")
        {
            if let Received::Incoming(Incoming::Event(Event::TunnelUp(up))) = record {
                self.tunnel = Some(up.tunnel);
            }
        }
        self.guest.release();
        assert_eq!(self.engine.fault(self.tenant), None, "a peer had the guest cut off");
        let sizes =
            [DEFAULT_CELL_SIZE, NOTE_SIZE, HANDSHAKE_SIZE, CookieReply { mac: 0, cookie: 0 }.emit().len()];
        assert!(self.batch.packets().iter().all(|packet| sizes.contains(&packet.len)));
        self.batch.packets().iter().map(|packet| self.batch.datagram(packet).to_vec()).collect()
    }

    /// Seals what the script says under the tunnel's keys, while it has any.
    fn forge(&mut self, is_cell: bool, script: &mut Script<'_>) -> Option<Vec<u8>> {
        let mut packet = alloc::vec![0; if is_cell { DEFAULT_CELL_SIZE } else { NOTE_SIZE }];
        let (body, content) = (
            &mut packet[HEADER..],
            [Content::Empty, Content::Memo, Content::Payload][script.number::<usize>() % 3],
        );
        if is_cell {
            let label = Label {
                exchange: script.number(),
                slot: script.number(),
                last: script.byte() & 1 == 1,
                term: script.number(),
            };
            Writer(body).put(&label.emit(content));
        } else {
            let mut ack = Ack { end: script.number(), delay: script.number(), ..Ack::default() };
            ack.runs
                .iter_mut()
                .take(script.number::<usize>() % 12)
                .for_each(|run| *run = (script.number(), script.number()));
            let token = script.number();
            let frames = [ControlFrame::Challenge(token), ControlFrame::Response(token), ControlFrame::Close];
            let remark = frames.get(usize::from(script.byte() % 64)).copied().unwrap_or_default();
            Writer(body).put(&Note { ack, generation: script.number(), remark }.emit(content));
            Writer(&mut body[Note::CREDIT..]).put(&[script.number(), 0, script.byte() & 0x80]);
        }
        if script.byte() >= 0xc0 {
            script.damage(&mut body[..Note::SIZE]);
        }
        self.number += 1;
        let number = if script.byte() < 0xf0 { self.number } else { script.number() };
        let session = self.engine.on_input(self.tenant)?.handshakes.session(TunnelId(0))?;
        session.seal(is_cell, number, 0, &mut packet);
        Some(packet)
    }

    /// A hello with a valid MAC and proof, whose greeting the script has damaged. It may renew the tunnel.
    fn greet(&mut self, identity: &Identity, script: &mut Script<'_>) -> Option<Vec<u8>> {
        let session = self.engine.on_input(self.tenant)?.handshakes.session(TunnelId(0))?;
        let renewal = session.protection.as_ref().map(|protection| Renewal {
            number: script.number(),
            wire_id: session.peer_wire_id,
            token: protection.token,
        });
        let mut bytes = credential::greeting(identity, Name::DEFAULT, &PARAMETERS, renewal, DATE);
        script.damage(&mut bytes);
        let greeting = Greeting::parse(&bytes)?;
        assert_eq!(Greeting::parse(&greeting.emit()), Some(greeting));
        let secret = Secret(pacer_credential::client_secret(&KEY.0, &greeting.claims));
        let written =
            credential::write_hello(&identity.server, &secret, &bytes, &Secret([script.byte(); 32]))?;
        let TaskResult::HelloWritten(hello, _) = written else { return None };
        Some(hello.0.into_iter().chain(core::iter::repeat(0)).take(HANDSHAKE_SIZE).collect())
    }
}

/// The class of a reply that the script has damaged, if a client would take it.
fn class(script: &mut Script<'_>) -> (Class, ClassOptions) {
    let (steady, exchange) = (Steady::new(2 * MILLIS, 2 * MILLIS), Exchange::new(MILLIS, MILLIS, 6));
    let schedule = match script.byte() % 4 {
        0 => Schedule::Steady(steady),
        1 => Schedule::Steady(Steady { lease: Some(20 * MILLIS), ..steady }),
        2 => Schedule::Exchange(exchange),
        _ => Schedule::Exchange(Exchange { extend: Some(64), ..exchange }),
    };
    let (class, options) = (Class { name: Name::DEFAULT, schedule }, ClassOptions::NONE);
    let Parameters { cell_size, heartbeat, .. } = PARAMETERS;
    let terms = Terms {
        site: 1,
        version: NEWEST_VERSION,
        class,
        options,
        cell_size,
        heartbeat,
        exchanges: 2,
        peer_ack_delay: MILLIS,
    };
    let mut reply = Reply::new(&Ok(terms), &PARAMETERS);
    script.damage(&mut reply.0);
    let read =
        reply.terms(NEWEST_VERSION, &PARAMETERS).ok().filter(|(terms, _)| terms.options.cell_size.is_none());
    read.map_or((class, options), |(terms, _)| (Class { name: Name::DEFAULT, ..terms.class }, terms.options))
}

/// Starts a tunnel, in which either end then sends what the script says. Returns how many of those packets were taken
/// as authentic and new.
///
/// # Panics
///
/// If the engine does, sends a packet of a wrong size, gives its guest an invalid event, or cuts that off.
#[cfg_attr(not(feature = "hostile"), expect(unreachable_pub, reason = "it is exported for the fuzz target"))]
pub fn run(script: &[u8]) -> usize {
    let script = &mut Script(Reader(script));
    let (server_key, (class, options)) = (pacer_credential::server_key(KEY), class(script));
    let claims = Claims { name: ClientName::new("eve").unwrap(), issued: DATE, expires: Claims::NEVER };
    let (identity, server) = (Identity { server: server_key.public, claims, service: 0 }, address(0));
    let dial = match script.byte() % 2 {
        0 => Command::Dial { dial: 0, server, key: KEY, class: class.name }.into(),
        _ => AnyCommand::Dial {
            dial: 0,
            server,
            credential: pacer_credential::issue(&server_key, claims),
            class: class.name,
        },
    };
    let configuration = [
        AnyCommand::Class(class, options),
        Command::Key(KEY).into(),
        AnyCommand::ServerKey(server_key),
        Command::Commit.into(),
    ];
    let (mut ends, mut now, mut taken) = ([End::new(&configuration, 0), End::new(&[dial], 1)], 0, 0);
    let mut run_for = |ends: &mut [End; 2], epochs, step: Nanos, is_heard: bool| {
        for _ in 0..epochs {
            now += step;
            for from in [0, 1] {
                for mut packet in ends[from].epoch(now).into_iter().filter(|_| is_heard) {
                    ends[1 - from].engine.receive(ends[1 - from].tenant, address(from), &mut packet, now);
                }
            }
        }
        now
    };
    let mut time = run_for(&mut ends, 12, MILLIS, true);
    assert!(ends.iter().all(|end| end.tunnel.is_some()), "the tunnel did not start");

    while let Some(step) = script.0.u8() {
        let (from, has_moved) = (usize::from(step & 1), step & 0xf0 == 0xf0);
        let packet = match (step >> 1) % 8 {
            0..=2 => ends[from].forge(true, script),
            3 | 4 => ends[from].forge(false, script),
            5 if from == 1 && step & 0x30 == 0 => ends[1].greet(&identity, script),
            5 => {
                let tunnel = ends[1].tunnel.unwrap_or_default();
                ends[1].guest.send(&Command::Open { tunnel, token: 1 });
                None
            }
            _ => {
                time = run_for(&mut ends, 1 + script.byte() % 8, MILLIS << (script.byte() % 10), from == 0);
                None
            }
        };
        let (to, from) = (&mut ends[1 - from], address(if has_moved { 2 } else { from }));
        taken += usize::from(
            packet.is_some_and(|mut packet| to.engine.receive(to.tenant, from, &mut packet, time)),
        );
    }
    run_for(&mut ends, 4, MILLIS, true);
    taken
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;

    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    #[test]
    fn a_peer_with_the_right_keys_breaks_nothing() {
        let config = ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let (cases, taken) = (config.cases as usize, Cell::new(0));
        let result = TestRunner::new(config).run(&prop::collection::vec(any::<u8>(), 0..1500), |script| {
            taken.set(taken.get() + super::run(&script));
            Ok(())
        });
        result.unwrap();
        assert!(taken.get() > 4 * cases, "only {} packets got past the cipher", taken.get());
    }
}
