//! One run: a real tenant, with its planner, port and region, taken through epochs as the engine takes it.

use core::fmt::{self, Write};
use core::hash::Hasher;
use core::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use std::hash::DefaultHasher;
use std::vec::Vec;

use pacer_abi::{Command, Geometry, Key, Leak, Ledger, Nanos, Schedule, ShaperEnd, Traffic};
use pacer_plan::{ControlFrame, Declassified, Established, Instant, LaneId, Role, Source, Terms, TunnelId};

use super::guest::{Guest, PAYLOAD, Region};
use super::network::{Disturbance, Move, ack};
use super::{EPOCH, NAMEABLE, Scenario};
use crate::Mask;
use crate::batch::{Entry, Slot};
use crate::deadlines::Deadlines;
use crate::directory::key_id;
use crate::keys::Secret;
use crate::port::MaskedPort;
use crate::tenant::Tenant;
use crate::wire::{Content, HEADER, Label, Note, TAG};
use crate::{Batch, Config, DEFAULT_CELL_SIZE, Packet, TenantConfig, TenantId};

const CLIENT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), 7443));
const TUNNEL: TunnelId = TunnelId(0);
const LANE: LaneId = LaneId(0);
const KEY: Key = Key([7; 32]);
const GEOMETRY: Geometry = Geometry {
    payload: PAYLOAD,
    tunnels: 1,
    lanes: 3,
    depth: 16,
    cells: 32,
    event_words: 8192,
    command_words: 128,
};
const BATCH_LIMIT: usize = 12;
/// The first congestion window.
const WINDOW: usize = 10;

/// A leak that is planted between the real parts, to show that the search finds it. The engine has no such switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flaw {
    /// A slot with no payload sends nothing.
    SkipsDummies,
    /// Loss detection counts a lost dummy as arrived, so only a lost payload earns a replacement.
    ForgivesLostDummies,
    /// An indicator that is not there at its offset gets one more epoch to arrive.
    AwaitsIndicator,
    /// The planner acts on the `more` bit, and the ledger is not charged.
    ForgetsCharges,
}

/// Something that a search must reach, or it has shown nothing about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Coverage {
    Payload,
    Dummy,
    Memo,
    ReplacedByPayload,
    ReplacedByDummy,
    ClosedWindow,
    FullBatch,
    Named,
    NamedLate,
    NamedForbidden,
    Extended,
    Renewed,
    Lapsed,
    /// A leased tunnel had no lane.
    Dormant,
    /// A response left later than its class says, because of the queue.
    Waited,
    /// A request was beyond its client's share.
    Refused,
    Ended,
    CutOff,
    Reattached,
    /// Two runs that were compared put different things in the same packets.
    SecretsDiffer,
}

/// All that two runs must agree on at a boundary. It is more than an observer sees, since labels and notes are sealed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Wire {
    datagrams: Vec<Packet>,
    /// Each with the public front of its body, if it is a note.
    pub(super) packets: Vec<(Entry, Vec<u8>)>,
    /// When the caller must wake.
    pub(super) next_due: Nanos,
    /// What the provider's metrics show.
    traffic: Traffic,
}

impl Wire {
    pub(super) fn cells(&self) -> impl Iterator<Item = &Entry> {
        self.packets.iter().map(|(entry, _)| entry).filter(|entry| entry.slot.is_some())
    }
}

/// What a run may show at a boundary. Two runs are compared for as long as they agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Released {
    /// Whether an allowed class stands named at the indicator's offset. This comes from the guest's own record, and
    /// not from what the shaper read.
    named: bool,
    ledger: Ledger,
}

/// What happened at a boundary.
pub(super) struct Outcome {
    pub(super) wire: Wire,
    pub(super) released: Released,
    /// What the cells held.
    pub(super) contents: Vec<Content>,
    pub(super) coverage: Vec<Coverage>,
    pub(super) is_over: bool,
}

pub(super) struct Run {
    tenant: Tenant<Region>,
    pub(super) guest: Guest,
    batch: Batch,
    flaw: Option<Flaw>,
    /// When the indicator is due to be read. The request arrives at the first boundary.
    read_at: Option<Instant>,
    /// A bit for each cell that left without a payload.
    dummies: u64,
    requests: u32,
    refused: bool,
}

impl Run {
    /// A tenant whose guest has installed its classes, with one tunnel just up.
    pub(super) fn new(scenario: &Scenario) -> Self {
        let config =
            Config { epoch: EPOCH, guest_delay: EPOCH, batch_limit: BATCH_LIMIT, ..Config::default() };
        let region = Region((0..GEOMETRY.words().unwrap()).map(|_| AtomicU64::new(0)).collect());
        let end = ShaperEnd::format_newest(region.clone(), GEOMETRY, 1).unwrap();
        let mut tenant = Tenant::new(TenantId::FIRST, config, 1, TenantConfig::new(GEOMETRY), end);
        let mut guest = Guest::new(region);
        assert!(guest.end.send_any(&pacer_abi::AnyCommand::Policy(scenario.policy)));
        let classes = scenario.classes.iter().copied().map(Command::Class);
        assert!(classes.chain([Command::Key(KEY), Command::Commit]).all(|command| guest.end.send(&command)));
        tenant.advance(Instant(0), Mask::NONE);

        let (class, heartbeat) = (scenario.classes[0], config.heartbeat);
        let exchanges = scenario.requests;
        let terms = Terms {
            site: 0,
            version: 2,
            class,
            options: pacer_abi::ClassOptions::NONE,
            cell_size: config.cell_size,
            heartbeat,
            exchanges,
            peer_ack_delay: EPOCH,
        };
        let role = Role::Server { key: key_id(&Secret(KEY.0)) };
        let tunnel = Established { role, peer: CLIENT, terms, rtt: EPOCH };
        tenant.planner.open_tunnel(TUNNEL, tunnel, &*tenant.directory, Instant(0));
        tenant.publish(Instant(0), &Deadlines::default(), Mask::NONE);
        let read_at = match class.schedule {
            Schedule::Exchange(timetable) => timetable.indicator_at.map(|offset| Instant(EPOCH + offset)),
            Schedule::Steady(_) => None,
        };
        Self {
            tenant,
            guest,
            batch: Batch::new(&config),
            flaw: scenario.flaw,
            read_at,
            dummies: 0,
            requests: exchanges,
            refused: false,
        }
    }

    /// The epoch with this number: receives, plans, fills and publishes.
    pub(super) fn epoch(&mut self, number: usize, input: &Move) -> Outcome {
        let now = Instant(input.now);
        self.receive(number, input);
        let (tenant, flaw) = (&mut self.tenant, self.flaw);
        let is_read = self.read_at == Some(now);
        let was_leased = tenant.planner.steady_lane(TUNNEL).is_some_and(|(_, running)| running);
        if !(flaw == Some(Flaw::AwaitsIndicator)
            && is_read
            && MaskedPort(&tenant.port, Mask::NONE).indicator(LANE).is_none())
        {
            tenant.advance(now, Mask::NONE);
        }
        self.batch.clear(now);
        let quota = if input.disturbance == Some(Disturbance::FullBatch) { 0 } else { BATCH_LIMIT };
        tenant.plan(0, quota, &mut self.batch, Mask::NONE);

        let (mut packets, mut contents, mut coverage) = (Vec::new(), Vec::new(), Vec::new());
        let (entries, bytes, _) = self.batch.split();
        for entry in entries {
            let bytes = entry.of(bytes);
            tenant.fill(entry, entry.slot.and_then(|slot| tenant.port.claim(&slot)), bytes);
            if let Some(Slot { source, .. }) = entry.slot {
                let (_, content) = Label::parse(&bytes[HEADER..]).unwrap();
                self.dummies |= u64::from(content != Content::Payload) << entry.number;
                contents.push(content);
                coverage.push(match (source, content) {
                    (_, Content::Memo) => Coverage::Memo,
                    (Source::Fresh, Content::Payload) => Coverage::Payload,
                    (Source::Fresh, Content::Empty) => Coverage::Dummy,
                    (Source::Repair(_), Content::Payload) => Coverage::ReplacedByPayload,
                    (Source::Repair(_), Content::Empty) => Coverage::ReplacedByDummy,
                });
                if flaw == Some(Flaw::SkipsDummies) && content == Content::Empty {
                    continue;
                }
            }
            let note = &bytes[HEADER..][Note::CONTENT + 1..Note::SIZE];
            packets.push((*entry, if entry.slot.is_none() { note.to_vec() } else { Vec::new() }));
        }
        tenant.publish(now, &Deadlines::default(), Mask::NONE);
        tenant.wakeups.take(now);

        let (planner, named) = (&tenant.planner, self.guest.memory.named);
        let wire = Wire {
            datagrams: self.batch.packets().to_vec(),
            packets,
            next_due: tenant.next_due().0,
            traffic: planner.traffic,
        };
        let ledger = if flaw == Some(Flaw::ForgetsCharges) { Ledger::default() } else { planner.ledger() };
        let released = Released { named: is_read && named == Some(NAMEABLE), ledger };
        let is_steady =
            planner.tunnel(TUNNEL).is_some_and(|t| matches!(t.terms.class.schedule, Schedule::Steady(_)));
        let is_over = planner.lanes_in_use() == 0 && !is_steady;
        let is_second = |cell: &Entry| cell.slot.is_some_and(|slot| slot.label.exchange == 1);
        let is_allowed = named == Some(NAMEABLE) && self.read_at.is_some();
        let seen = [
            // Only the nameable class sends so many, and by then its last slot is due as well.
            (Coverage::ClosedWindow, contents.len() == WINDOW),
            (Coverage::FullBatch, quota == 0 && wire.next_due <= now.0),
            (Coverage::Named, released.named),
            (Coverage::NamedLate, is_allowed && is_over && planner.traffic.cells_sent < WINDOW as u64),
            (
                Coverage::NamedForbidden,
                named.is_some() && !is_allowed && self.read_at.is_none_or(|at| at == now),
            ),
            (Coverage::Extended, ledger.entry(Leak::Extension).count > 0),
            (Coverage::Renewed, ledger.entry(Leak::LeaseRenewal).count > 0),
            (Coverage::Lapsed, was_leased && planner.steady_lane(TUNNEL) == Some((LANE, false))),
            (Coverage::Dormant, is_steady && planner.lanes_in_use() == 0),
            (Coverage::Waited, number > 2 && wire.cells().any(is_second)),
            (Coverage::Refused, self.refused),
            (Coverage::Ended, is_over),
            (Coverage::CutOff, tenant.port.end.fault().is_some()),
            (Coverage::Reattached, tenant.port.end.incarnation() > Some(1)),
        ];
        coverage.extend(seen.into_iter().filter_map(|(case, seen)| seen.then_some(case)));
        Outcome { wire, released, contents, coverage, is_over }
    }

    /// Takes in the client's packets, as they are once opened.
    fn receive(&mut self, number: usize, &Move { now, cell, received, .. }: &Move) {
        let (tenant, now) = (&mut self.tenant, Instant(now));
        tenant.port.now = now;
        if let Some(label) = cell {
            let content = if self.guest.receives_payload { Content::Payload } else { Content::Empty };
            let mut body = [0; DEFAULT_CELL_SIZE - HEADER - TAG];
            for exchange in 0..self.requests {
                body[..Label::SIZE].copy_from_slice(&Label { exchange, ..label }.emit(content));
                let number = label.slot + u64::from(exchange);
                self.refused |=
                    !tenant.receive_cell(TUNNEL, number, &body, DEFAULT_CELL_SIZE, now, Mask::NONE);
            }
            assert_eq!(self.refused, self.requests > 2);
        }
        if let Some(received) = received {
            let forgiven = if self.flaw == Some(Flaw::ForgivesLostDummies) { self.dummies } else { 0 };
            tenant.planner.on_note(
                TUNNEL,
                number as u64,
                &ack(received | forgiven),
                ControlFrame::None,
                CLIENT,
                now,
            );
        }
        if cell.is_some() || received.is_some() {
            tenant.planner.on_packet(TUNNEL, CLIENT, now, || 0);
        }
    }

    /// A hash of all that can differ between two runs. It goes through `Debug`, so that it misses no new field.
    pub(super) fn fingerprint(&self) -> u64 {
        struct Digest(DefaultHasher);
        impl Write for Digest {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                self.0.write(text.as_bytes());
                Ok(())
            }
        }
        let mut digest = Digest(DefaultHasher::new());
        let Self { tenant: Tenant { planner, port, .. }, guest, dummies, .. } = self;
        write!(digest, "{planner:?} {port:?} {guest:?} {dummies}").unwrap();
        let mut last = 0;
        for (at, word) in guest.region.iter().enumerate() {
            let word = word.load(Relaxed);
            if word != core::mem::replace(&mut last, word) {
                digest.0.write_usize(at);
                digest.0.write_u64(word);
            }
        }
        digest.0.finish()
    }
}
