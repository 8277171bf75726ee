//! One tenant: its handshakes, its planner and its port, and the steps that join them.

/// The state that a tenant's port may read. A method would borrow the port too.
macro_rules! public {
    ($tenant:expr) => {
        crate::port::PublicState {
            planner: &$tenant.planner,
            directory: &$tenant.directory,
            handshakes: &$tenant.handshakes,
        }
    };
}

mod clients;
mod commands;
mod transmit;
mod wakeups;

use alloc::sync::{Arc, Weak};
use core::net::SocketAddr;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Ending, Event, MILLIS, Nanos, Release, Report, Schedule, ShaperEnd};
use pacer_plan::{
    Admission, Credit, DialId, Health, Instant, LaneId, Notice, Planner, PublicDirectory, Role, Settings,
    Tunnel, TunnelId,
};

use self::wakeups::Wakeups;
use crate::deadlines::Deadlines;
use crate::directory::Directory;
use crate::handshake::{EntryId, HandshakeEvent, Handshakes, TaskResult};
use crate::port::{MaskedPort, Port};
use crate::wire::{Content, Label, Note, kind, payload_size};
use crate::{Config, Job, Mask, TenantConfig, TenantId, mask};

/// The period of the region's heartbeat, and so the longest that an idle shaper leaves commands unread.
pub(crate) const HEARTBEAT_PERIOD: Nanos = 50 * MILLIS;
const HAS_SESSION: &str = "a tunnel keeps its keys until its last packet is sealed";

pub(crate) struct Tenant<M> {
    pub(crate) id: TenantId,
    config: Config,
    pub(crate) limits: TenantConfig,
    pub(crate) directory: Arc<Directory>,
    /// The configuration that the guest is installing.
    draft: Directory,
    /// The previous directory, for as long as a handshake's job holds it.
    retired: Weak<Directory>,
    /// Whether tunnels have yet to be checked against `directory`.
    has_new_directory: bool,
    /// Whether its guest has given a server key or a credential.
    pub(crate) uses_credentials: bool,
    pub(crate) handshakes: Handshakes,
    /// Its jobs whose outcome has not come back.
    jobs: usize,
    pub(crate) planner: Planner,
    pub(crate) port: Port<M>,
    next_heartbeat: Instant,
    pub(crate) wakeups: Wakeups,
}

impl<M: Deref<Target = [AtomicU64]>> Tenant<M> {
    pub(crate) fn new(
        id: TenantId,
        config: Config,
        cores: u32,
        limits: TenantConfig,
        end: ShaperEnd<M>,
    ) -> Self {
        // With an interval, the notice of a loss waits for one boundary, and the guest's answer for another.
        let config = Config { guest_delay: config.guest_delay + 2 * limits.interval.unwrap_or(0), ..config };
        let Config { epoch, batch_limit, ack_delay, guest_delay, .. } = config;
        // Tenants with one tunnel each are spread over the cores too.
        let first_core = u32::try_from(id.index()).unwrap_or(0) % cores;
        let settings = Settings { epoch, batch_limit, cores, first_core, ack_delay, guest_delay };
        Self {
            id,
            config,
            limits,
            directory: Arc::default(),
            draft: Directory::default(),
            retired: Weak::new(),
            handshakes: Handshakes::new(config, limits),
            has_new_directory: false,
            uses_credentials: false,
            jobs: 0,
            planner: Planner::new(settings, limits.planner_limits()),
            port: Port::new(end, config.guest_delay, limits.interval),
            next_heartbeat: Instant(0),
            wakeups: Wakeups::new(if limits.interval.is_some() { 0 } else { guest_delay / 4 }),
        }
    }

    pub(crate) fn next_due(&self) -> Instant {
        let wakeup = self.wakeups.next_due().unwrap_or(self.next_heartbeat);
        let poll = self.port.next_due().unwrap_or(wakeup.min(self.next_heartbeat));
        self.planner.next_due().into_iter().chain(self.handshakes.next_due()).fold(poll, Instant::min)
    }

    /// Step 1, for one datagram. Returns whether it was an authentic, new cell or note.
    pub(crate) fn receive(
        &mut self,
        from: SocketAddr,
        packet: &mut [u8],
        stamp: Instant,
        mask: Mask<'_>,
    ) -> bool {
        self.port.now = stamp;
        match packet.first() {
            // Send no refusal, so that the client keeps repeating its hello and finds the next shaper at once.
            Some(&kind::HELLO) if self.planner.is_draining() => {}
            Some(&kind::HELLO) => {
                let room = |key| self.planner.room(self.directory.client(key));
                self.handshakes.on_shared_hello(packet, from, stamp, &self.directory, room);
            }
            Some(&kind::CREDENTIAL_HELLO) => {
                self.handshakes.on_credential_hello(packet, from, stamp, &self.directory)
            }
            Some(&(kind::WELCOME | kind::CREDENTIAL_WELCOME)) => self.handshakes.on_welcome(packet),
            Some(&kind::COOKIE) => self.handshakes.on_cookie(packet, stamp),
            _ => {
                return self.receive_sealed(from, packet, stamp, mask);
            }
        }
        false
    }

    /// Returns whether the packet is authentic, new and accepted.
    #[inline]
    fn receive_sealed(
        &mut self,
        from: SocketAddr,
        packet: &mut [u8],
        stamp: Instant,
        mask: Mask<'_>,
    ) -> bool {
        let size = packet.len();
        let Some((tunnel, header, body)) = self.handshakes.open(packet, from, stamp) else { return false };
        if self.planner.tunnel(tunnel).is_none() {
            self.dispatch_events(stamp);
        }

        if header.is_cell {
            if !self.receive_cell(tunnel, header.number, body, size, stamp, mask) {
                return false;
            }
        } else {
            let Some((note, content)) = Note::parse(body) else { return false };
            if !self.planner.is_new_note(tunnel, header.number) {
                return false;
            }
            self.handshakes.session(tunnel).expect(HAS_SESSION).keys.confirm(note.generation);
            self.deliver(tunnel, None, content, &body[Note::SIZE..], mask);
            if let Some(credit) = body[Note::CREDIT..].first_chunk().copied().and_then(Credit::decode) {
                self.planner.on_credit(tunnel, credit, stamp);
            }
            self.planner.on_note(tunnel, header.number, &note.ack, note.remark, from, stamp);
        }
        // A client's application sees nothing of a held response until its end.
        let is_routine =
            self.planner.tunnel(tunnel).is_some_and(|tunnel| match tunnel.terms.class.schedule {
                Schedule::Exchange(class) if class.release == Release::End => {
                    !header.is_cell || tunnel.is_client()
                }
                _ => false,
            });
        if is_routine {
            self.wakeups.progress()
        } else {
            self.wakeups.urgent()
        }
        let challenge = || self.handshakes.session(tunnel).expect(HAS_SESSION).next_challenge();
        self.planner.on_packet(tunnel, from, stamp, challenge);
        self.dispatch_events(stamp);
        true
    }

    /// Processes the decrypted body of a cell of `size` bytes, and returns false if it is malformed or refused.
    #[inline]
    pub(crate) fn receive_cell(
        &mut self,
        tunnel: TunnelId,
        number: u64,
        body: &[u8],
        size: usize,
        stamp: Instant,
        mask: Mask<'_>,
    ) -> bool {
        let Some((Label { exchange, slot, last, term }, content)) = Label::parse(body) else { return false };
        let label = pacer_plan::Label { exchange, slot, last, term };
        let admission = self.planner.admit(tunnel, number, &label, stamp);
        let lane = match admission {
            Admission::Refused => return false,
            Admission::Slot(lane) => Some(lane),
            // A late guest's replacement can be a dummy, so a second copy of a slot may still bring its payload.
            Admission::Duplicate | Admission::Declined => None,
        };
        self.dispatch_events(stamp);
        if admission != Admission::Declined {
            self.deliver(tunnel, lane, content, &body[Label::SIZE..][..payload_size(size)], mask);
        }
        self.planner.on_cell(tunnel, number, &label, admission, stamp);
        true
    }

    #[inline]
    fn deliver(
        &mut self,
        tunnel: TunnelId,
        lane: Option<LaneId>,
        content: Content,
        space: &[u8],
        mask: Mask<'_>,
    ) {
        let public = public!(self);
        mask.hide(mask::copy(space.len()), || self.port.deliver(tunnel, lane, content, space, public));
    }

    /// Reads the guest's commands and runs the timers, ahead of planning.
    pub(crate) fn advance(&mut self, now: Instant, mask: Mask<'_>) {
        self.handshakes.started.get_or_insert(now);
        self.port.advance(now, mask);
        if self.port.is_crossing() {
            self.poll_commands(now);
        }
        self.planner.sweep(now);
        self.planner.advance(now, &*self.directory, &MaskedPort(&self.port, mask));
        self.dispatch_events(now);
    }

    /// Closes every tunnel, in both directions.
    pub(crate) fn close_tunnels(&mut self, now: Instant) {
        self.hang_up_all(now);
        for tunnel in self.planner.tunnel_indices().map(TunnelId) {
            self.planner.close_tunnel(tunnel, Ending::Closed, now);
        }
        self.dispatch_events(now);
    }

    /// A step of key agreement, unless `share` of them are out already.
    pub(crate) fn poll_job(&mut self, share: usize) -> Option<Job> {
        let (entry, task) = (self.jobs < share).then(|| self.handshakes.poll_task())??;
        self.jobs += 1;
        Some(Job { tenant: self.id, entry, task })
    }

    /// Takes back a job's result.
    pub(crate) fn finish(&mut self, entry: EntryId, result: TaskResult, now: Instant) {
        self.jobs = self.jobs.saturating_sub(1);
        let room = |client| (!self.planner.is_draining()).then(|| self.planner.room(client));
        self.handshakes.finish(entry, result, now, &self.directory, room);
        self.dispatch_events(now);
    }

    /// Ends an epoch: shows the guest what happened in it.
    pub(crate) fn publish(&mut self, now: Instant, deadlines: &Deadlines, mask: Mask<'_>) {
        self.dispatch_events(now);
        if !self.port.is_crossing() {
            return;
        }
        // Which crossing had the heartbeat would show a domain how late the shaper woke for it.
        let beats = now >= self.next_heartbeat || self.port.is_gated();
        if beats {
            self.report_refusals();
        }
        // Whether there is a payload to publish is a secret, but there can be one only after a public event.
        (if self.wakeups.is_pending() { mask } else { Mask::NONE }).hide(mask::WORDS, || self.port.publish());
        if beats {
            self.next_heartbeat = now + HEARTBEAT_PERIOD;
            let (mut ledger, mut baseline) = (self.planner.ledger(), deadlines.baseline());
            ledger.merge(&self.port.ledger());
            ledger.merge(&deadlines.ledger);
            baseline.absence_bits += self.planner.absence_bits();
            mask.hide(4 * mask::WORDS, || {
                self.port.end.set_baseline(baseline);
                self.port.end.beat(self.planner.traffic, &ledger);
            });
        }
        self.port.end_crossing(mask);
    }

    /// Passes the handshakes' events to the planner, and the planner's notices to the guest.
    #[inline]
    fn dispatch_events(&mut self, now: Instant) {
        while let Some(event) = self.handshakes.poll_event() {
            match event {
                HandshakeEvent::TunnelUp(id, tunnel) => {
                    self.planner.open_tunnel(id, *tunnel, &*self.directory, now);
                    // Its welcome may be older than the configuration.
                    self.close_if_revoked(id, now);
                }
                HandshakeEvent::ProbeAnswered(tunnel, answer) => {
                    if self.planner.on_probe_answer(tunnel, answer, now) {
                        self.handshakes.try_old_port();
                    }
                }
                HandshakeEvent::DialFailed(DialId(dial), error, denial) => {
                    denial
                        .into_iter()
                        .for_each(|denial| self.port.end.report(&Report::Denied { dial, denial }));
                    self.port.end.send(&Event::DialFailed { dial, error })
                }
            }
            self.wakeups.urgent();
        }
        while let Some(notice) = self.planner.poll_notice() {
            match notice {
                Notice::TunnelDown { tunnel, role, .. } => self.handshakes.on_tunnel_down(tunnel, role, now),
                Notice::Health { tunnel, role: Role::Client { dial }, now: health, .. } => {
                    let rtt = self.planner.tunnel(tunnel).map_or(0, Tunnel::rtt);
                    self.handshakes.set_alive(dial, tunnel, health == Health::Alive, rtt, now);
                }
                _ => {}
            }
            self.port.notify(notice, public!(self));
            if matches!(notice, Notice::Settled { .. }) {
                self.wakeups.progress()
            } else {
                self.wakeups.urgent()
            }
        }
    }
}
