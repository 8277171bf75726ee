//! From the shaper to the guest: the payloads that arrive, and the planner's notices.

use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{ClassOptions, Event, Handle, Key, MEMO_BYTES, Nanos, Offer, Report, TunnelUp};
use pacer_cpu::claim_word;
use pacer_plan::{Health, LaneId, Notice, Planner, PublicDirectory, Role, TunnelId};

use super::{Lane, Mailbox, Port};
use crate::directory::Directory;
use crate::handshake::Handshakes;
use crate::wire::{Content, payload_size};

/// Tunnels that are announced in one epoch to a guest that has just attached.
const ANNOUNCEMENTS_PER_EPOCH: usize = 64;

/// The public state that the port reads to describe a tunnel.
#[derive(Clone, Copy)]
pub(crate) struct PublicState<'a> {
    pub(crate) planner: &'a Planner,
    pub(crate) directory: &'a Directory,
    pub(crate) handshakes: &'a Handshakes,
}

impl<M: Deref<Target = [AtomicU64]>> Port<M> {
    /// Answers a guest that asks to attach, and returns whether one did.
    pub(crate) fn poll_attach(&mut self) -> bool {
        let attached = self.end.poll_attach();
        if attached {
            (self.announced, *self.fault.get_mut()) = (0, None);
        }
        attached
    }

    /// Tells a new guest of some of the tunnels that were there before it.
    pub(crate) fn announce_existing(&mut self, public: PublicState<'_>) {
        for index in public.planner.tunnel_indices().skip(self.announced).take(ANNOUNCEMENTS_PER_EPOCH) {
            self.announce(TunnelId(index), public);
            self.announced += 1;
        }
    }

    /// Hands the guest what a packet held for it.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        tunnel: TunnelId,
        lane: Option<LaneId>,
        content: Content,
        space: &[u8],
        public: PublicState<'_>,
    ) {
        let (lane, bytes) = match content {
            Content::Empty => return,
            Content::Memo => (None, &space[..MEMO_BYTES]),
            Content::Payload => (lane, space),
        };
        if self.announce(tunnel, public) {
            let lane = lane.filter(|&lane| self.lane(lane).is_some());
            if let Some(lane) = lane {
                *self.lanes[lane.index()].last_payload.get_mut() = self.now.0;
            }
            // If the ring is full the payload is dropped, and the two guests repair or report the gap.
            let _ = self.end.deliver(tunnel.0, lane.map(|lane| lane.0), bytes);
        }
    }

    /// Passes on one of the planner's notices.
    pub(crate) fn notify(&mut self, notice: Notice, public: PublicState<'_>) {
        match notice {
            Notice::TunnelUp { tunnel } => {
                self.announce(tunnel, public);
            }
            Notice::TunnelDown { tunnel, ending, .. } => {
                if self.mailbox(tunnel).is_some() {
                    self.end.send(&Event::TunnelDown { tunnel: tunnel.0, ending });
                }
                self.mailboxes[tunnel.index()].binding.told = 0;
            }
            Notice::Health { tunnel, before, now, .. } => {
                if before.max(now) == Health::Silent && self.mailbox(tunnel).is_some() {
                    self.end.report(&Report::Silence { tunnel: tunnel.0, is_silent: now == Health::Silent });
                }
            }
            Notice::Restarted { tunnel, ago } => {
                if self.mailbox(tunnel).is_some() {
                    // By a domain's clock, a flow can look younger than it is.
                    let ago = if self.is_gated() { 0 } else { ago };
                    self.end.report(&Report::Restarted { tunnel: tunnel.0, ago });
                }
            }
            Notice::Unopened { lane } => self.report(lane, Report::Unopened { lane: lane.0 }),
            Notice::Opened { lane, tunnel, token } => {
                // Announcing a steady tunnel binds its lane.
                if self.announce(tunnel, public) && self.lane(lane).is_none() {
                    self.bind(lane, tunnel, token, public.planner);
                }
            }
            Notice::Waiting { lane } => self.report(lane, Report::Waiting { lane: lane.0 }),
            Notice::Expired { tunnel, token } => {
                self.end.report(&Report::Expired { tunnel: tunnel.0, token })
            }
            Notice::Anchored { lane, postponed } => {
                if postponed > 0 {
                    let grain = self.interval.as_ref().filter(|it| it.is_gated).map_or(1, |it| it.period);
                    self.report(lane, Report::Postponed { lane: lane.0, by: postponed - postponed % grain });
                }
                self.tell(lane, Event::Anchored { lane: lane.0 });
            }
            Notice::Scheduled { lane, tunnel, named } => {
                let class = match named {
                    Some(number) => public.directory.class(number).map(|&(class, _)| class),
                    None => public.planner.tunnel(tunnel).map(|tunnel| tunnel.terms.class),
                };
                class.into_iter().for_each(|class| self.tell(lane, Event::Scheduled { lane: lane.0, class }));
            }
            Notice::Lost { lane, repair, slot } => {
                self.lanes[lane.index()].first_repair.get_or_insert(repair);
                self.tell(lane, Event::Lost { lane: lane.0, repair, slot });
            }
            Notice::Settled { lane, slot } => {
                // One note settles many lanes. The hint lets their stores' misses overlap.
                self.end.words_ahead(lane.0, 0).inspect(|&[_, [same_line, _]]| claim_word(same_line));
                self.end.settle(lane.0, slot);
            }
            Notice::Spent { lane, slot } => {
                let state = &mut self.lanes[lane.index()];
                let (taken, standby) = (*state.taken.get_mut(), *state.standby.get_mut());
                // A domain is told no real time. This one gives the report an age of 0.
                let time = if self.is_gated() { Nanos::MAX } else { self.now.0 };
                self.report(lane, Report::LastSlot { lane: lane.0, slot, time, standby });
                self.tell(lane, Event::Spent { lane: lane.0, taken });
            }
            Notice::Arrived { lane } => self.tell(lane, Event::Arrived { lane: lane.0 }),
            Notice::Ended { lane } => {
                self.tell(lane, Event::Ended { lane: lane.0 });
                self.lanes[lane.index()].binding.told = 0;
            }
            Notice::Lease { lane, running } => self.tell(lane, Event::Lease { lane: lane.0, running }),
            Notice::Spacing { lane, spacing } => self.report(lane, Report::Spacing { lane: lane.0, spacing }),
        }
    }

    fn tell(&mut self, lane: LaneId, event: Event) {
        if self.lane(lane).is_some() {
            self.end.send(&event);
        }
    }

    fn report(&mut self, lane: LaneId, report: Report) {
        if self.lane(lane).is_some() {
            self.end.report(&report);
        }
    }

    /// Tells the guest of a tunnel, and of its lane if it is steady, unless it knows. Returns whether it knows.
    #[inline]
    fn announce(&mut self, id: TunnelId, public: PublicState<'_>) -> bool {
        self.mailbox(id).is_some() || self.send_tunnel_up(id, public)
    }

    /// Returns false if the tunnel is closing or no guest is attached.
    #[cold]
    fn send_tunnel_up(
        &mut self,
        id: TunnelId,
        PublicState { planner, directory, handshakes }: PublicState<'_>,
    ) -> bool {
        let (Some(tunnel), Some(incarnation)) = (planner.tunnel(id), self.end.incarnation()) else {
            return false;
        };
        let mailbox = &mut self.mailboxes[id.index()];
        *mailbox = Mailbox { binding: mailbox.binding.next(incarnation), ..Mailbox::default() };
        self.interval.iter_mut().for_each(|interval| interval.memos[id.index()] = None);
        let (dial, key) = match tunnel.role {
            Role::Client { dial } => (Some(dial.0), None),
            Role::Server { key } => (None, directory.key(key).map(|key| Key(key.0))),
        };
        if let Some(bearer) = handshakes.bearer(id) {
            self.end.report(&Report::Admitted { client: bearer.id.0, holder: bearer.holder() });
        }
        self.end.send(&Event::TunnelUp(TunnelUp {
            tunnel: Handle { index: id.0, serial: mailbox.binding.serial },
            dial,
            key,
            peer: tunnel.peer,
            payload: payload_size(tunnel.terms.cell_size).try_into().expect("a cell is at most 8,972 bytes"),
            guest_delay: self.guest_delay,
            heartbeat: tunnel.terms.heartbeat,
            class: tunnel.terms.class,
        }));
        if tunnel.is_client() && tunnel.terms.options != ClassOptions::NONE {
            self.end.report(&Report::Options { tunnel: id.0, options: tunnel.terms.options });
        }
        if let Some((lane, running)) = planner.steady_lane(id) {
            self.bind(lane, id, 0, planner);
            if running {
                self.tell(lane, Event::Lease { lane: lane.0, running });
            }
        }
        true
    }

    /// Tells the guest of an exchange, under a new serial of its lane.
    fn bind(&mut self, id: LaneId, tunnel: TunnelId, token: u64, planner: &Planner) {
        let Some(incarnation) = self.end.incarnation() else { return };
        let state = &mut self.lanes[id.index()];
        *state = Lane { binding: state.binding.next(incarnation), ..Lane::default() };
        let lane = Handle { index: id.0, serial: state.binding.serial };
        self.interval.iter_mut().for_each(|interval| interval.offers[id.index()] = Offer::default());
        self.end.reset(lane);
        self.end.send(&Event::Opened { lane, tunnel: tunnel.0, token });
        if let Some(spacing) = planner.lease_spacing(id) {
            self.end.report(&Report::Spacing { lane: id.0, spacing });
        }
    }
}
