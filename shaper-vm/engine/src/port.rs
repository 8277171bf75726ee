//! A tenant's port: the only code in the engine that touches a guest's region, and so its secrets.
//!
//! The port fills packets that the planner has already fixed, and passes payloads and the planner's notices
//! to the guest. It can fail in many ways, and each of them ends in a dummy.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Event, Handle, Ledger, MEMO_BYTES, Nanos, Offer, ShaperEnd, TunnelUp};
use pacer_cpu::{claim_word, prefetch, prefetch_word};
use pacer_plan::{Declassified, MoreQuery, Notice, Planner, Role, Source};

use crate::directory::Directory;
use crate::interval::Interval;
use crate::wire::{Content, payload_size};

/// Tunnels that are announced in one epoch to a guest that has just attached.
const ANNOUNCEMENTS: u32 = 64;

/// Whether the guest knows of a lane or a mailbox, and under which serial.
#[derive(Clone, Copy, Debug, Default)]
struct Binding {
    serial: u32,
    /// The guest's incarnation that was told, or 0.
    told: u32,
}

impl Binding {
    fn next(self, incarnation: u32) -> Self {
        Self { serial: self.serial.wrapping_add(1).max(1), told: incarnation }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Lane {
    binding: Binding,
    taken: u32,
    /// The number of the first loss that this guest heard of. Earlier ones were its predecessor's.
    first_repair: Option<u32>,
    /// When a payload last passed, in either direction.
    used: Option<Nanos>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mailbox {
    binding: Binding,
    sent: Option<u32>,
}

/// The public state that the port reads to describe a tunnel.
#[derive(Clone, Copy)]
pub(crate) struct Public<'a> {
    pub(crate) planner: &'a Planner,
    pub(crate) directory: &'a Directory,
}

#[derive(Debug)]
pub(crate) struct Port<M> {
    pub(crate) end: ShaperEnd<M>,
    /// The boundary being prepared, or the arrival time of the packet being read.
    pub(crate) now: Nanos,
    guest_delay: Nanos,
    lanes: Vec<Lane>,
    mailboxes: Vec<Mailbox>,
    /// The next tunnel to announce since the guest attached.
    announced: u32,
    interval: Option<Interval>,
}

impl<M: Deref<Target = [AtomicU64]>> Port<M> {
    pub(crate) fn new(end: ShaperEnd<M>, guest_delay: Nanos, interval: Option<Nanos>) -> Self {
        let geometry = end.geometry();
        Self {
            end,
            now: 0,
            guest_delay,
            lanes: vec![Lane::default(); geometry.lanes as usize],
            mailboxes: vec![Mailbox::default(); geometry.tunnels as usize],
            announced: 0,
            interval: interval.map(|period| Interval::new(period, &geometry)),
        }
    }

    /// The next boundary of the tenant's interval, if it has one.
    pub(crate) fn next_due(&self) -> Option<Nanos> {
        self.interval.as_ref().map(Interval::next_due)
    }

    /// What the interval's boundaries have been charged.
    pub(crate) fn ledger(&self) -> Ledger {
        self.interval.as_ref().map(|interval| interval.ledger).unwrap_or_default()
    }

    /// Whether data may cross in this epoch.
    pub(crate) fn is_open(&self) -> bool {
        self.interval.as_ref().is_none_or(|interval| interval.is_open)
    }

    /// Moves to the epoch at `now`. At a boundary of the interval, it notes what the guest has on offer.
    pub(crate) fn advance(&mut self, now: Nanos) {
        self.now = now;
        let Some(mut interval) = self.interval.take() else { return };
        interval.advance(now);
        if interval.is_open {
            for (lane, offer) in (0..).zip(&mut interval.offers) {
                *offer = self.lane(lane).map(|lane| self.end.offer(lane)).unwrap_or_default();
            }
            for (tunnel, memo) in (0..).zip(&mut interval.memos) {
                let mut text = [0; MEMO_BYTES];
                let edition =
                    self.mailbox(tunnel).and_then(|tunnel| self.end.read_memo(tunnel, None, &mut text));
                *memo = edition.map(|edition| (edition, text));
            }
        }
        self.interval = Some(interval);
    }

    /// What a lane had on offer at the last boundary, if the tenant has an interval.
    #[inline]
    fn offer(&self, lane: u32) -> Option<Offer> {
        Some(self.interval.as_ref()?.offers[lane as usize])
    }

    /// Answers a guest that asks to attach, and returns whether one did.
    pub(crate) fn poll_attach(&mut self) -> bool {
        let attached = self.end.poll_attach();
        if attached {
            self.announced = 0;
        }
        attached
    }

    /// Tells a new guest of some of the tunnels that were there before it.
    pub(crate) fn catch_up(&mut self, public: Public<'_>) {
        let end = public.planner.tunnel_indices().end.min(self.announced + ANNOUNCEMENTS);
        for tunnel in self.announced..end {
            self.announce(tunnel, public);
        }
        self.announced = self.announced.max(end);
    }

    /// Starts to fetch the words that lead to a lane's next cell.
    #[inline]
    pub(crate) fn fetch_queue(&self, lane: u32) {
        if let Some([read, written]) = self.end.words_ahead(lane, self.lanes[lane as usize].taken) {
            read.into_iter().for_each(prefetch_word);
            written.into_iter().for_each(claim_word);
        }
    }

    /// Starts to fetch the cell that a lane has after its next `skip`.
    #[inline]
    pub(crate) fn fetch_cell(&self, lane: u32, skip: u32) {
        let position = self.lanes[lane as usize].taken.wrapping_add(skip);
        if let Some(cell) = self.lane(lane).and_then(|handle| self.end.cell_ahead(handle, position)) {
            prefetch(cell);
        }
    }

    /// Fills a cell's payload, which follows its label.
    #[inline]
    pub(crate) fn fill_cell(
        &mut self,
        tunnel: u32,
        lane: u32,
        slot: u64,
        source: Source,
        payload: &mut [u8],
    ) -> Content {
        if let Some(handle) = self.lane(lane) {
            let offer = self.offer(lane);
            let state = &mut self.lanes[lane as usize];
            match source {
                Source::Fresh
                    if offer.is_none_or(|offer| covers(offer.queued, state.taken))
                        && self.end.take(handle, state.taken, slot, payload) =>
                {
                    (state.taken, state.used) = (state.taken.wrapping_add(1), Some(self.now));
                    return Content::Payload;
                }
                Source::Repair(number)
                    if state.first_repair.is_some_and(|first| !covers(Some(first), number))
                        && offer.is_none_or(|offer| covers(offer.repairs, number))
                        && self.end.take_repair(handle, number, payload) =>
                {
                    return Content::Payload;
                }
                _ => {}
            }
        }
        // Dummies are many, so they carry each memo once. Notes repeat it.
        self.fill_memo(tunnel, self.mailboxes[tunnel as usize].sent, payload)
    }

    /// Fills `space` with the tunnel's memo, unless there is none or it is the edition `except`, and zeros.
    #[inline]
    pub(crate) fn fill_memo(&mut self, tunnel: u32, except: Option<u32>, space: &mut [u8]) -> Content {
        if let Some(handle) = self.mailbox(tunnel)
            && let Some((text, rest)) = space.split_first_chunk_mut::<MEMO_BYTES>()
            && let Some(edition) = self.read_memo(handle, except, text)
        {
            self.end.memo_left(handle, edition);
            self.mailboxes[tunnel as usize].sent = Some(edition);
            rest.fill(0);
            return Content::Memo;
        }
        space.fill(0);
        Content::Empty
    }

    #[inline]
    fn read_memo(&self, tunnel: Handle, except: Option<u32>, text: &mut [u8; MEMO_BYTES]) -> Option<u32> {
        let Some(interval) = &self.interval else { return self.end.read_memo(tunnel, except, text) };
        let (edition, noted) = interval.memos[tunnel.index as usize].as_ref()?;
        *text = *noted;
        Some(*edition).filter(|&edition| except != Some(edition))
    }

    /// Hands the guest what a packet held for it.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        tunnel: u32,
        lane: Option<u32>,
        content: Content,
        space: &[u8],
        public: Public<'_>,
    ) {
        let (lane, bytes) = match content {
            Content::Empty => return,
            Content::Memo => (None, &space[..MEMO_BYTES]),
            Content::Payload => (lane, space),
        };
        if self.announce(tunnel, public) {
            let lane = lane.filter(|&lane| self.lane(lane).is_some());
            if let Some(lane) = lane {
                self.lanes[lane as usize].used = Some(self.now);
            }
            // What finds no room is a gap, which the two guests repair or report.
            let _ = self.end.deliver(tunnel, lane, bytes);
        }
    }

    /// Passes on one of the planner's notices.
    pub(crate) fn notify(&mut self, notice: Notice, public: Public<'_>) {
        match notice {
            Notice::TunnelUp { tunnel } => {
                self.announce(tunnel, public);
            }
            Notice::TunnelDown { tunnel, ending, .. } => {
                if self.mailbox(tunnel).is_some() {
                    self.end.send(&Event::TunnelDown { tunnel, ending });
                }
                self.mailboxes[tunnel as usize].binding.told = 0;
            }
            Notice::Opened { lane, tunnel, token } => {
                if self.announce(tunnel, public) {
                    self.bind(lane, tunnel, token);
                }
            }
            Notice::Anchored { lane } => self.tell(lane, Event::Anchored { lane }),
            Notice::Scheduled { lane, class } => self.tell(lane, Event::Scheduled { lane, class }),
            Notice::Lost { lane, repair, slot } => {
                self.lanes[lane as usize].first_repair.get_or_insert(repair);
                self.tell(lane, Event::Lost { lane, repair, slot });
            }
            Notice::Settled { lane, slot } => self.end.settle(lane, slot),
            Notice::Spent { lane } => {
                self.tell(lane, Event::Spent { lane, taken: self.lanes[lane as usize].taken })
            }
            Notice::Arrived { lane } => self.tell(lane, Event::Arrived { lane }),
            Notice::Ended { lane } => {
                self.tell(lane, Event::Ended { lane });
                self.lanes[lane as usize].binding.told = 0;
            }
            Notice::Lease { lane, running } => self.tell(lane, Event::Lease { lane, running }),
        }
    }

    /// A tunnel's mailbox, if the guest in force knows of it.
    #[inline]
    pub(crate) fn mailbox(&self, index: u32) -> Option<Handle> {
        self.handle(index, self.mailboxes.get(index as usize)?.binding)
    }

    #[inline]
    fn lane(&self, index: u32) -> Option<Handle> {
        self.handle(index, self.lanes.get(index as usize)?.binding)
    }

    #[inline]
    fn handle(&self, index: u32, binding: Binding) -> Option<Handle> {
        (self.end.incarnation() == Some(binding.told)).then_some(Handle { index, serial: binding.serial })
    }

    fn tell(&mut self, lane: u32, event: Event) {
        if self.lane(lane).is_some() {
            self.end.send(&event);
        }
    }

    /// Tells the guest of a tunnel, and of its lane if it is steady, unless it knows. Returns whether it knows.
    #[inline]
    fn announce(&mut self, index: u32, public: Public<'_>) -> bool {
        self.mailbox(index).is_some() || self.introduce(index, public).is_some()
    }

    #[cold]
    fn introduce(&mut self, index: u32, Public { planner, directory }: Public<'_>) -> Option<()> {
        let (tunnel, incarnation) = (planner.tunnel(index)?, self.end.incarnation()?);
        let mailbox = &mut self.mailboxes[index as usize];
        *mailbox = Mailbox { binding: mailbox.binding.next(incarnation), sent: None };
        self.interval.iter_mut().for_each(|interval| interval.memos[index as usize] = None);
        let (dial, key) = match tunnel.role {
            Role::Client { dial } => (Some(dial), None),
            Role::Server { key } => (None, directory.key(key).copied()),
        };
        self.end.send(&Event::TunnelUp(TunnelUp {
            tunnel: Handle { index, serial: mailbox.binding.serial },
            dial,
            key,
            peer: tunnel.peer,
            payload: payload_size(tunnel.terms.cell_size).try_into().ok()?,
            guest_delay: self.guest_delay,
            heartbeat: tunnel.terms.heartbeat,
            class: tunnel.terms.class,
        }));
        if let Some((lane, running)) = planner.steady_lane(index) {
            self.bind(lane, index, 0);
            if running {
                self.tell(lane, Event::Lease { lane, running });
            }
        }
        Some(())
    }

    fn bind(&mut self, index: u32, tunnel: u32, token: u64) {
        let Some(incarnation) = self.end.incarnation() else { return };
        let state = &mut self.lanes[index as usize];
        *state = Lane { binding: state.binding.next(incarnation), ..Lane::default() };
        let lane = Handle { index, serial: state.binding.serial };
        self.interval.iter_mut().for_each(|interval| interval.offers[index as usize] = Offer::default());
        self.end.reset(lane);
        self.end.send(&Event::Opened { lane, tunnel, token });
    }
}

impl<M: Deref<Target = [AtomicU64]>> Declassified for Port<M> {
    fn indicator(&self, lane: u32) -> Option<u32> {
        let handle = self.lane(lane)?;
        self.offer(lane).map_or_else(|| self.end.indicator(handle), |offer| offer.indicator)
    }

    fn more(&self, &MoreQuery { lane, linger, .. }: &MoreQuery) -> bool {
        let Lane { taken, used, .. } = self.lanes[lane as usize];
        let lingers = linger > 0 && used.is_some_and(|used| self.now < used + linger);
        let waits = |handle| match self.offer(lane) {
            Some(offer) => offer.more || covers(offer.queued, taken),
            None => self.end.more(handle, taken),
        };
        self.lane(lane).is_some_and(|handle| lingers || waits(handle))
    }
}

/// Whether a count, which wraps, includes the entry at `position`.
#[inline]
fn covers(count: Option<u32>, position: u32) -> bool {
    count.is_some_and(|count| count.wrapping_sub(position).cast_signed() > 0)
}
