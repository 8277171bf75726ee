//! The secret half of a run: a guest that does anything at any time, through the real region.

use core::fmt;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use std::rc::Rc;

use pacer_abi::{Attachment, Event, GuestEnd, Handle, Incoming, MEMO_BYTES, Received};

/// The size of the region's cell buffers, which is the least allowed.
pub(super) const PAYLOAD: u32 = 256;

#[derive(Clone)]
pub(super) struct Region(pub(super) Rc<[AtomicU64]>);

impl Deref for Region {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        &self.0
    }
}

/// A fingerprint takes in the words directly, which is far quicker than printing them.
impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Region")
    }
}

/// Something secret that happens between two boundaries. A guest that is slow, or hangs, does none of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Act {
    /// Queues a cell.
    Queue,
    /// Writes a standby cell.
    Standby,
    /// Answers the losses that it has been told of.
    Answer,
    /// Names the class with this number.
    Name(u32),
    /// Says that data waits, or takes that back.
    More,
    /// Posts a memo.
    Post,
    /// The client's next cell holds a payload.
    ReceivePayload,
    /// Publishes an impossible count of cells.
    CorruptIndex,
    /// Overwrites the whole region.
    CorruptRegion,
    /// Dies, and attaches again.
    Restart,
}

#[derive(Debug)]
pub(super) struct Guest {
    pub(super) end: GuestEnd<Region>,
    pub(super) region: Region,
    pub(super) memory: Memory,
    pub(super) receives_payload: bool,
}

/// What a restart or a corrupted region takes from a guest.
#[derive(Debug, Default)]
pub(super) struct Memory {
    tunnel: Option<Handle>,
    lane: Option<Handle>,
    queued: u32,
    /// The numbers of the losses that it has not answered.
    losses: core::ops::Range<u32>,
    more: bool,
    pub(super) named: Option<u32>,
}

impl Guest {
    pub(super) fn new(region: Region) -> Self {
        let mut end = GuestEnd::new(region.clone());
        end.greet_newest().unwrap();
        Self { end, region, memory: Memory::default(), receives_payload: false }
    }

    pub(super) fn act(&mut self, act: Act) {
        self.catch_up();
        let Self { end, memory, .. } = self;
        match (act, memory.lane) {
            (Act::Queue, Some(lane)) => {
                end.queue(lane, memory.queued, 0, b"a secret");
                memory.queued += 1;
            }
            (Act::Standby, Some(lane)) => end.set_standby(lane, memory.queued, 1, 0, b"a secret"),
            (Act::Answer, Some(lane)) => {
                memory.losses.by_ref().for_each(|loss| end.repair(lane, loss, Some(0)))
            }
            (Act::Name(class), Some(lane)) => {
                end.indicate(lane, class);
                memory.named = Some(class);
            }
            (Act::More, Some(lane)) => {
                memory.more = !memory.more;
                end.set_more(lane, memory.more);
            }
            (Act::More, None) => {
                memory.more = !memory.more;
                memory.tunnel.into_iter().for_each(|tunnel| end.set_tunnel_more(tunnel, memory.more));
            }
            (Act::CorruptIndex, Some(lane)) => end.queue(lane, 1 << 20, 0, &[]),
            (Act::Post, _) => {
                memory.tunnel.into_iter().for_each(|tunnel| end.post(tunnel, 1, &[1; MEMO_BYTES]))
            }
            (Act::ReceivePayload, _) => self.receives_payload = true,
            (Act::CorruptRegion, _) => {
                self.region.iter().for_each(|word| word.store(u64::MAX, Relaxed));
                *memory = Memory::default();
            }
            (Act::Restart, _) => {
                // In a corrupted region this fails, and the guest stays away.
                let _ = end.greet_newest();
                *memory = Memory::default();
            }
            (_, None) => {}
        }
    }

    fn catch_up(&mut self) {
        if !matches!(self.end.attachment(), Ok(Attachment::Attached(_))) {
            return;
        }
        while let Some(received) = self.end.receive_any(&mut [0; 2048]).unwrap() {
            let Received::Incoming(incoming) = received else { continue };
            match incoming {
                Incoming::Event(Event::TunnelUp(up)) => self.memory.tunnel = Some(up.tunnel),
                Incoming::Event(Event::Opened { lane, .. }) => {
                    self.memory =
                        Memory { tunnel: self.memory.tunnel, lane: Some(lane), ..Memory::default() };
                }
                Incoming::Event(Event::Ended { lane }) => {
                    self.memory.lane.take_if(|own| own.index == lane);
                }
                Incoming::Event(Event::Lost { repair, .. }) => self.memory.losses.end = repair + 1,
                _ => {}
            }
        }
    }
}
