//! One tenant: its gate, its planner and its port, and the steps that join them.

use alloc::sync::{Arc, Weak};
use core::net::SocketAddr;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Command, DialError, Ending, Event, Fault, Ledger, MAX_DIALS, MILLIS, Nanos, ShaperEnd};
use pacer_plan::{Admission, Form, Notice, Planned, Planner, PublicCommand, Role, Settings};

use crate::directory::Directory;
use crate::gate::{Destination, Gate, News};
use crate::handshake::{Done, Ticket};
use crate::port::{Port, Public};
use crate::wire::{Content, HANDSHAKE_SIZE, HEADER, Header, Label, NOTE_SIZE, Note, TAG, kind, payload_size};
use crate::{Batch, Config, Job, TenantConfig, TenantId};

/// Commands read from one guest in one epoch.
const COMMANDS: usize = 64;
/// The period of the region's heartbeat, and so the longest that an idle shaper leaves commands unread.
pub(crate) const BEAT: Nanos = 50 * MILLIS;

pub(crate) struct Tenant<M> {
    pub(crate) id: TenantId,
    config: Config,
    pub(crate) limits: TenantConfig,
    directory: Arc<Directory>,
    /// The configuration that the guest is installing.
    draft: Directory,
    /// The one before, for as long as key agreement holds it.
    retired: Weak<Directory>,
    gate: Gate,
    jobs: usize,
    pub(crate) planner: Planner,
    pub(crate) port: Port<M>,
    next_beat: Nanos,
    /// Whether a public event has happened since the guest was last woken.
    pub(crate) stirred: bool,
}

impl<M: Deref<Target = [AtomicU64]>> Tenant<M> {
    pub(crate) fn new(id: TenantId, config: Config, limits: TenantConfig, end: ShaperEnd<M>) -> Self {
        // News of a loss waits for one boundary, and the guest's answer for another.
        let config = Config { guest_delay: config.guest_delay + 2 * limits.interval.unwrap_or(0), ..config };
        let Config { epoch, batch_limit, ack_delay, guest_delay, .. } = config;
        Self {
            id,
            config,
            limits,
            directory: Arc::default(),
            draft: Directory::default(),
            retired: Weak::new(),
            gate: Gate::new(config, limits),
            jobs: 0,
            planner: Planner::new(
                Settings { epoch, batch_limit, ack_delay, guest_delay },
                limits.planner_limits(),
            ),
            port: Port::new(end, config.guest_delay, limits.interval),
            next_beat: 0,
            stirred: false,
        }
    }

    pub(crate) fn next_due(&self) -> Nanos {
        let visit = self.port.next_due().unwrap_or(self.next_beat);
        self.planner.next_due().into_iter().chain(self.gate.next_due()).fold(visit, Nanos::min)
    }

    /// Step 1, for one datagram.
    pub(crate) fn receive(&mut self, from: SocketAddr, packet: &mut [u8], stamp: Nanos) -> bool {
        self.port.now = stamp;
        match packet.first() {
            // Silence, not a refusal: the client keeps asking, and so finds the next shaper at once.
            Some(&kind::HELLO) if self.planner.is_draining() => {}
            Some(&kind::HELLO) => {
                self.gate.on_hello(packet, from, stamp, &self.directory, self.planner.has_free_lane());
            }
            Some(&kind::WELCOME) => self.gate.on_welcome(packet),
            _ => {
                let authentic = self.receive_sealed(from, packet, stamp).is_some();
                self.stirred |= authentic;
                return authentic;
            }
        }
        false
    }

    #[inline]
    fn receive_sealed(&mut self, from: SocketAddr, packet: &mut [u8], stamp: Nanos) -> Option<()> {
        let header = Header::parse(packet)?;
        let (index, agreement) = self.gate.named(header.tunnel)?;
        let size = if header.is_cell { agreement.terms.cell_size } else { NOTE_SIZE };
        let body = (packet.len() == size).then(|| agreement.keys.open(&header, packet))??;
        if self.planner.tunnel(index).is_none() {
            self.gate.confirm(header.tunnel, from, stamp);
            self.relay(stamp);
        }

        if header.is_cell {
            self.receive_cell(index, header.number, body, size, stamp)?;
        } else {
            let (note, content) = Note::parse(body)?;
            self.planner.is_new_note(index, header.number).then_some(())?;
            self.gate.agreement(index)?.keys.confirm(note.generation);
            self.deliver(index, None, content, &body[Note::SIZE..]);
            self.planner.on_note(index, header.number, &note.ack, note.remark, from, stamp);
        }
        let gate = &mut self.gate;
        self.planner.on_heard(index, from, stamp, || gate.agreement(index).map_or(0, |a| a.next_challenge()));
        self.relay(stamp);
        Some(())
    }

    /// Takes in the opened body of a cell of `size` bytes, unless it is refused.
    #[inline]
    pub(crate) fn receive_cell(
        &mut self,
        index: u32,
        number: u64,
        body: &[u8],
        size: usize,
        stamp: Nanos,
    ) -> Option<()> {
        let (Label { exchange, slot, last, term }, content) = Label::parse(body)?;
        let label = pacer_plan::Label { exchange, slot, last, term };
        let admission = self.planner.admit(index, number, &label);
        let lane = match admission {
            Admission::Refused => return None,
            Admission::Slot(lane) => Some(lane),
            // A late guest's replacement can be a dummy, so a second copy of a slot may still be news.
            Admission::Surplus | Admission::Declined => None,
        };
        self.relay(stamp);
        if admission != Admission::Declined {
            self.deliver(index, lane, content, &body[Label::SIZE..][..payload_size(size)]);
        }
        self.planner.on_cell(index, number, &label, admission, stamp);
        Some(())
    }

    #[inline]
    fn deliver(&mut self, tunnel: u32, lane: Option<u32>, content: Content, space: &[u8]) {
        let public = Public { planner: &self.planner, directory: &self.directory };
        self.port.deliver(tunnel, lane, content, space, public);
    }

    /// Reads the guest's commands and runs the timers, ahead of planning.
    pub(crate) fn advance(&mut self, now: Nanos) {
        self.port.advance(now);
        if self.port.is_open() {
            self.listen(now);
        }
        self.planner.sweep(now);
        self.planner.advance(now, &*self.directory, &self.port);
        self.relay(now);
    }

    fn listen(&mut self, now: Nanos) {
        if self.port.poll_attach() {
            self.draft = Directory::default();
            self.hang_up_all(now);
            self.stirred = true;
        }
        self.port.catch_up(Public { planner: &self.planner, directory: &self.directory });
        for _ in 0..COMMANDS {
            // Otherwise each handshake that waits could keep a directory of its own alive.
            if self.retired.strong_count() > 0 {
                break;
            }
            let Some(command) = self.port.end.poll_command() else { break };
            if let Err(fault) = self.obey(command, now) {
                self.port.end.cut_off(fault);
            }
            self.stirred = true;
        }
    }

    fn obey(&mut self, command: Command, now: Nanos) -> Result<(), Fault> {
        let (mut installed, mut public) = (Ok(()), None);
        match command {
            Command::Class(class) => installed = self.draft.add_class(class, &self.limits),
            Command::Key(key) => installed = self.draft.add_key(key),
            Command::Commit => {
                self.retired = Arc::downgrade(&self.directory);
                self.directory = Arc::new(core::mem::take(&mut self.draft));
            }
            Command::Dial { dial, .. } if !self.limits.outward => {
                self.port.end.send(&Event::DialFailed { dial, error: DialError::Forbidden });
            }
            Command::Dial { dial, server, key, class } => {
                let to = Destination { server, key, class };
                ((dial as usize) < MAX_DIALS && self.gate.dial(dial, to, now))
                    .then_some(())
                    .ok_or(Fault::Command)?;
            }
            Command::HangUp { dial } => {
                public = self.gate.hang_up(dial).map(|tunnel| PublicCommand::HangUp { tunnel })
            }
            Command::Open { tunnel, token } => {
                if self.port.mailbox(tunnel.index) == Some(tunnel) {
                    public = Some(PublicCommand::Open { tunnel: tunnel.index, token });
                }
            }
        }
        if let Err(rejection) = installed {
            self.port.end.send(&Event::Rejected(rejection));
        }
        public.map_or(Ok(()), |command| self.planner.handle_command(command, now).map_err(|_| Fault::Command))
    }

    fn hang_up(&mut self, dial: u32, now: Nanos) {
        if let Some(index) = self.gate.hang_up(dial) {
            self.planner.close_tunnel(index, Ending::Closed, now);
        }
    }

    fn hang_up_all(&mut self, now: Nanos) {
        while let Some(dial) = self.gate.any_dial() {
            self.hang_up(dial, now);
        }
    }

    /// Closes every tunnel, in both directions.
    pub(crate) fn close_tunnels(&mut self, now: Nanos) {
        self.hang_up_all(now);
        for index in self.planner.tunnel_indices() {
            self.planner.close_tunnel(index, Ending::Closed, now);
        }
        self.relay(now);
    }

    /// A step of key agreement, unless `share` of them are out already.
    pub(crate) fn poll_job(&mut self, share: usize) -> Option<Job> {
        let (ticket, task) = (self.jobs < share).then(|| self.gate.poll_task())??;
        self.jobs += 1;
        Some(Job { tenant: self.id, ticket, task })
    }

    /// Takes back a job's result.
    pub(crate) fn finish(&mut self, ticket: Ticket, done: Done, now: Nanos) {
        self.jobs = self.jobs.saturating_sub(1);
        self.gate.finish(ticket, done, now);
        self.relay(now);
    }

    /// Step 2: adds up to `quota` packets to the batch, and returns how many.
    pub(crate) fn plan(&mut self, now: Nanos, quota: usize, batch: &mut Batch) -> usize {
        let id = self.id;
        // Handshakes can be provoked from outside, so they leave half of the quota to the tunnels.
        let handshakes = self.gate.plan(now, quota.div_ceil(2), |to, message| {
            let (front, padding) = batch.push(id, to, HANDSHAKE_SIZE).split_at_mut(message.len());
            front.copy_from_slice(message);
            padding.fill(0);
        });
        self.planner.traffic.bytes_sent += (handshakes * HANDSHAKE_SIZE) as u64;
        let planned = self.planner.plan(now, quota - handshakes, &self.port, |p| batch.push_planned(id, p));
        self.stirred |= planned > 0;
        handshakes + planned
    }

    /// Step 3, for one packet.
    #[inline]
    pub(crate) fn fill(&mut self, planned: &Planned, packet: &mut [u8]) {
        let body = &mut packet[HEADER..planned.size - TAG];
        match planned.form {
            Form::Cell { lane, label, source } => {
                let (front, rest) = body.split_at_mut(Label::SIZE);
                let (payload, padding) = rest.split_at_mut(payload_size(planned.size));
                let content = self.port.fill_cell(planned.tunnel, lane, label.slot, source, payload);
                front.copy_from_slice(&Label::from(label).emit(content));
                padding.fill(0);
            }
            Form::Note { ack, frame } => {
                let (front, memo) = body.split_at_mut(Note::SIZE);
                let content = self.port.fill_memo(planned.tunnel, None, memo);
                let generation =
                    self.gate.agreement(planned.tunnel).map_or(0, |a| a.keys.receiving_generation());
                front.copy_from_slice(&Note { ack, generation, remark: frame }.emit(content));
            }
        }
    }

    #[inline]
    pub(crate) fn fetch_key(&mut self, tunnel: u32) {
        if let Some(agreement) = self.gate.agreement(tunnel) {
            agreement.keys.fetch();
        }
    }

    /// Step 4, for one packet.
    #[inline]
    pub(crate) fn seal(&mut self, planned: &Planned, packet: &mut [u8], salt: u64, now: Nanos) {
        let agreement = self.gate.agreement(planned.tunnel).expect("a seat is freed only after the seal");
        let keys = &mut agreement.keys;
        self.planner.traffic.key_renewals += u64::from(keys.renew(now, &self.config));
        let header = Header {
            is_cell: matches!(planned.form, Form::Cell { .. }),
            generation: keys.sending_generation(),
            number: planned.number,
            tunnel: agreement.remote,
            salt,
        };
        keys.seal(&header, packet);
        if keys.is_exhausted() {
            self.planner.close_tunnel(planned.tunnel, Ending::Exhausted, now);
        }
    }

    /// Ends an epoch: shows the guest what happened in it. `shared` is the ledger of the whole shaper.
    pub(crate) fn publish(&mut self, now: Nanos, shared: &Ledger) {
        self.relay(now);
        if !self.port.is_open() {
            return;
        }
        self.port.end.publish();
        if now >= self.next_beat {
            self.next_beat = now + BEAT;
            let mut ledger = self.planner.ledger();
            ledger.merge(&self.port.ledger());
            ledger.merge(shared);
            self.port.end.beat(self.planner.traffic, &ledger);
        }
    }

    /// Passes the gate's news to the planner, and the planner's notices to the guest.
    #[inline]
    fn relay(&mut self, now: Nanos) {
        while let Some(news) = self.gate.poll_news() {
            match news {
                News::Up(index, tunnel) => self.planner.open_tunnel(index, *tunnel, now),
                News::DialFailed(dial, error) => self.port.end.send(&Event::DialFailed { dial, error }),
            }
            self.stirred = true;
        }
        while let Some(notice) = self.planner.poll_notice() {
            if let Notice::TunnelDown { tunnel, role, .. } = notice {
                let dial = if let Role::Client { dial } = role { Some(dial) } else { None };
                self.gate.on_down(tunnel, dial, now);
            }
            self.port.notify(notice, Public { planner: &self.planner, directory: &self.directory });
            self.stirred = true;
        }
    }
}
