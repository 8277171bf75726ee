//! Plays a shaper, a peer and an application to one guest, from a script of bytes. The property tests and the
//! `payload` fuzz target share it.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::atomic::AtomicU64;

use pacer_abi::{
    Calls, Class, Command, DialError, Ending, Event, Exchange, Geometry, Handle, Key, Ledger, MEMO_BYTES,
    MILLIS, Name, Nanos, Release, SECONDS, Schedule, ShaperEnd, Steady, Traffic, TunnelUp,
};
use pacer_core::frame::{self, Builder, Frame, Preamble, State};
use pacer_core::{DialId, FlowId, Guest, Limits, Reason, Storage};

const PAYLOAD: usize = 256;
const GEOMETRY: Geometry = Geometry {
    payload: 256,
    tunnels: 2,
    lanes: 4,
    depth: 4,
    cells: 16,
    event_words: 8192,
    command_words: 64,
};
const LIMITS: Limits = Limits { flows: 8, dials: 1, window: 1 << 16, memory: 1 << 17 };

/// Storage that counts the bytes it has out, apart from the guest's own accounts.
#[derive(Clone, Default)]
struct Metered(Rc<Cell<usize>>);

struct Table<T>(Box<[T]>, Metered);

impl Storage for Metered {
    type Table<T> = Table<T>;

    fn table<T: Default>(&self, len: usize) -> Option<Table<T>> {
        self.0.update(|used| used + len * size_of::<T>());
        Some(Table(std::iter::repeat_with(T::default).take(len).collect(), self.clone()))
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        self.1.0.update(|used| used - size_of_val(&*self.0));
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

/// Writes frames into a payload of `len` bytes, as far as they fit, and returns it with how many did.
pub(crate) fn build(preamble: Preamble, frames: &[Frame<'_>], len: usize) -> (Vec<u8>, usize) {
    let mut payload = vec![0xff; len];
    let mut builder = Builder::new(&mut payload, preamble);
    let written = frames.iter().map_while(|frame| match *frame {
        Frame::Data(data) => builder
            .data(data.flow, data.offset, data.bytes.len(), data.fin)
            .map(|space| space.copy_from_slice(data.bytes)),
        Frame::State(state) => builder.state(&state),
        Frame::Gone(flow) => builder.gone(flow),
    });
    let count = written.count();
    builder.finish();
    (payload, count)
}

/// Checks that whatever the parser accepts survives being written and read again.
pub(crate) fn parse(bytes: &[u8]) {
    let Some((preamble, frames)) = frame::parse(bytes) else { return };
    let frames: Vec<_> = frames.collect();
    let (payload, count) = build(preamble, &frames, bytes.len());
    let (again, frames_again) = frame::parse(&payload).unwrap();
    assert_eq!((again, count, frames_again.collect()), (preamble, frames.len(), frames));
}

#[derive(Clone, Copy)]
struct Lane {
    handle: Handle,
    tunnel: u32,
    taken: u32,
}

struct Harness<'a> {
    shaper: ShaperEnd<&'a [AtomicU64]>,
    guest: Guest<&'a [AtomicU64], Metered>,
    dial: DialId,
    now: Nanos,
    serial: u32,
    /// Tunnel 0 is inward and tunnel 1 outward.
    tunnels: [Option<Handle>; 2],
    lanes: [Option<Lane>; 4],
    flows: Vec<FlowId>,
}

impl Harness<'_> {
    /// Lets the guest act, and answers it as a shaper would.
    fn poll(&mut self) {
        self.shaper.publish();
        self.guest.poll(self.now);
        if self.shaper.poll_attach() {
            (self.tunnels, self.lanes) = Default::default();
        }
        while let Some(command) = self.shaper.poll_any() {
            if let pacer_abi::AnyCommand::V1(Command::Open { tunnel, token: token @ 1.. }) = command {
                self.open(tunnel.index, token);
            }
        }
        self.flows.extend(std::iter::from_fn(|| self.guest.accept()));
        assert_eq!(self.shaper.fault(), None, "the guest broke the interface");
    }

    fn handle(&mut self, index: u32) -> Handle {
        self.serial += 1;
        Handle { index, serial: self.serial }
    }

    fn start(&mut self, index: u32, kind: u8) {
        let steady =
            |lease| Schedule::Steady(Steady { spacing: MILLIS, up_spacing: MILLIS, lease, linger: 0 });
        let exchange = Exchange::new(MILLIS, MILLIS, 6);
        let schedule = match kind % 7 {
            0 => Schedule::Exchange(exchange),
            1 => Schedule::Exchange(Exchange { indicator_at: Some(0), ..exchange }),
            2 => Schedule::Exchange(Exchange { extend: Some(64), release: Release::Immediate, ..exchange }),
            3 => Schedule::Exchange(Exchange {
                anchored: Some(Calls { count: 2, spacing: SECONDS }),
                ..exchange
            }),
            4 | 5 => steady(None),
            _ => steady(Some(SECONDS)),
        };
        let tunnel = self.handle(index);
        self.tunnels[index as usize] = Some(tunnel);
        self.shaper.send(&Event::TunnelUp(TunnelUp {
            tunnel,
            dial: index.checked_sub(1),
            key: None,
            peer: ([192, 0, 2, 1], 7443).into(),
            payload: GEOMETRY.payload,
            guest_delay: MILLIS,
            heartbeat: SECONDS,
            class: Class { name: Name::DEFAULT, schedule },
        }));
        self.open(index, 0);
    }

    fn open(&mut self, tunnel: u32, token: u64) {
        if self.tunnels[tunnel as usize].is_some()
            && let Some(index) = (0..4).find(|&index| self.lanes[index as usize].is_none())
        {
            let handle = self.handle(index);
            self.lanes[index as usize] = Some(Lane { handle, tunnel, taken: 0 });
            self.shaper.reset(handle);
            self.shaper.send(&Event::Opened { lane: handle, tunnel, token });
        }
    }

    fn stop(&mut self, tunnel: u32) {
        for lane in self.lanes.iter_mut().filter_map(|lane| lane.take_if(|lane| lane.tunnel == tunnel)) {
            self.shaper.send(&Event::Ended { lane: lane.handle.index });
        }
        if self.tunnels[tunnel as usize].take().is_some() {
            self.shaper.send(&Event::TunnelDown { tunnel, ending: Ending::Silence });
        }
    }

    /// Sends one of a lane's events, in any order, or takes its cells.
    fn shaper_step(&mut self, lane: u32, [kind, n]: [u8; 2]) -> Option<()> {
        let state = self.lanes[lane as usize].as_mut()?;
        let event = match kind % 12 {
            0 => Event::Scheduled { lane, class: Class::default() },
            1 => Event::Lost { lane, repair: n.into(), slot: (n % 8).into() },
            2 => Event::Spent { lane, taken: state.taken },
            3 => Event::Arrived { lane },
            4 => Event::Lease { lane, running: n & 1 == 0 },
            5 => Event::Ended { lane: self.lanes[lane as usize].take()?.handle.index },
            6 if n < 128 && state.tunnel == 0 => Event::Anchored { lane },
            _ => {
                let mut payload = [0; PAYLOAD];
                while self.shaper.take(state.handle, state.taken, state.taken.into(), &mut payload) {
                    assert!(frame::parse(&payload).is_some_and(|(_, frames)| frames.count() > 0));
                    state.taken += 1;
                }
                self.shaper.settle(lane, state.taken.saturating_sub((n % 2).into()).into());
                let tunnel = self.tunnels[state.tunnel as usize]?;
                let edition = self.shaper.read_memo(tunnel, None, &mut [0; MEMO_BYTES])?;
                self.shaper.memo_left(tunnel, edition);
                return None;
            }
        };
        self.shaper.send(&event);
        Some(())
    }

    /// Does something that a correct shaper never would, or only rarely.
    fn misbehave(&mut self, tunnel: u32, lane: u32, [kind, n]: [u8; 2]) {
        match kind % 16 {
            0 => {
                // Its lanes stay open.
                self.tunnels[tunnel as usize] = None;
                self.shaper.send(&Event::TunnelDown { tunnel, ending: Ending::Silence });
            }
            1 if n < 32 => self.shaper.send(&Event::Arrived { lane: n.into() }),
            2..=4 if self.lanes[lane as usize].is_some() => {
                self.shaper.send(&Event::Spent { lane, taken: 1 << 20 })
            }
            5..=7 => self.open(tunnel, u64::from(n % 3) << 32 | u64::from(n % 10)),
            8 | 9 => self.shaper.settle(lane, u64::MAX),
            10 | 11 => self.shaper.send(&Event::DialFailed { dial: (n % 2).into(), error: DialError::Full }),
            _ => self.peer_step((n % 3).into(), Some((n % 7).into()), [n; 6]),
        }
    }

    /// Delivers a well-formed frame. Most values are small, so that frames meet flows and each other.
    fn peer_step(&mut self, tunnel: u32, lane: Option<u32>, [kind, flow, a, b, c, d]: [u8; 6]) {
        let flow = u32::from(if flow < 200 { flow % 4 } else { flow });
        let offset = u64::from(a) << [0, 0, 4, 8, 9, 54][usize::from(b % 6)] & if b < 96 { 0 } else { !0 };
        let frame = match kind % 8 {
            0 => Frame::Gone(flow),
            1..=3 => Frame::State(State {
                flow,
                received: offset,
                room: u32::from(c) << (d % 24),
                change: (c % 4).into(),
                echo: (d % 4).into(),
                ask: c & 4 != 0,
                reset: (d > 240).then_some(Reason::Aborted),
            }),
            _ => Frame::Data(frame::Data {
                flow,
                offset,
                fin: d > 200,
                bytes: &[a; 200][..usize::from(c % 200)],
            }),
        };
        let preamble =
            Preamble { from: if kind > 252 { a.max(1).into() } else { 1 }, to: 0, pulse: d.into() };
        let _ = self.shaper.deliver(tunnel, lane, &build(preamble, &[frame], PAYLOAD).0);
    }

    fn application_step(&mut self, [kind, which, n]: [u8; 3]) -> Option<()> {
        if kind % 8 == 0 {
            self.flows.push(self.guest.connect(self.dial, self.now).ok()?);
        }
        let at = usize::from(which).checked_rem(self.flows.len())?;
        let (flow, mut bytes) = (self.flows[at], vec![n; usize::from(n) << (which / 29)]);
        match kind % 8 {
            2 if n & 1 == 1 => {
                // The count may be more than the space that was lent.
                assert!(self.guest.write_in_place(flow, self.now, |_| bytes.len()).ok()? <= bytes.len());
            }
            4 if n & 1 == 1 => self.guest.consume(flow, self.guest.peek_in_place(flow).len()),
            0..=2 => assert!(self.guest.write(flow, &bytes, self.now).ok()? <= bytes.len()),
            3 | 4 => assert!(self.guest.read(flow, &mut bytes).ok()? <= bytes.len()),
            5 => self.guest.shutdown(flow).ok()?,
            6 if n < 64 => self.guest.abort(flow),
            6 if n < 128 => self.guest.indicate(flow, Name::DEFAULT).ok()?,
            6 if n == 255 => self.guest.retire(self.dial),
            _ => self.guest.close(self.flows.swap_remove(at)),
        }
        Some(())
    }
}

/// Runs a script of 8-byte steps. The guest must not panic, loop, break the interface or one of its own
/// invariants, or pass its budget, and must hold nothing once its tunnels have ended and its flows are closed.
pub(crate) fn run(script: &[u8]) {
    let region: Vec<_> = (0..GEOMETRY.words().unwrap()).map(|_| AtomicU64::new(0)).collect();
    let (shaper, storage) = (ShaperEnd::format(&region[..], GEOMETRY, 1).unwrap(), Metered::default());
    let mut guest = Guest::new(&region[..], storage.clone(), LIMITS).unwrap();
    let dial = guest.dial(([192, 0, 2, 1], 7443).into(), Key::default(), Name::DEFAULT).unwrap();
    guest.configure(&[Class::default()], &[]).unwrap();
    let (tunnels, lanes, flows) = Default::default();
    let mut harness = Harness { shaper, guest, dial, now: 0, serial: 0, tunnels, lanes, flows };
    harness.poll();
    harness.poll();
    assert!(harness.guest.is_attached());
    let tables = storage.0.get();

    for (step, &[op, place, ref rest @ ..]) in script.as_chunks::<8>().0.iter().enumerate() {
        let (tunnel, lane, &[a, b, c, ..]) = (u32::from(place % 2), u32::from(place / 2 % 4), rest);
        let in_lane = Some(lane).filter(|_| place < 200);
        if harness.tunnels[tunnel as usize].is_none() && harness.guest.is_attached() {
            harness.start(tunnel, a);
        }
        match op % 32 {
            0..=10 => harness.peer_step(tunnel, in_lane, *rest),
            11..=18 => _ = harness.application_step([a, b, c]),
            19..=26 => _ = harness.shaper_step(lane, [a, b]),
            27 => harness.open(tunnel, 0),
            28 if a < 32 => harness.stop(tunnel),
            28 if a < 160 => harness.misbehave(tunnel, lane, [b, c]),
            29 => {
                _ = harness.shaper.deliver(
                    tunnel,
                    in_lane,
                    script[step * 8..].chunks(PAYLOAD).next().unwrap(),
                )
            }
            _ => {
                harness.now += u64::from(a) * MILLIS;
                harness.shaper.beat(Traffic::default(), &Ledger::default());
            }
        }
        if op < 192 {
            harness.poll();
        }
        let counters = harness.guest.counters();
        assert_eq!((storage.0.get() - tables) as u64, counters.memory);
        assert!(counters.memory <= LIMITS.memory && counters.open_flows <= LIMITS.flows.into());
        assert_eq!(harness.guest.broken_invariants(), 0);
    }

    harness.guest.hang_up(dial);
    (0..2).for_each(|tunnel| harness.stop(tunnel));
    harness.poll();
    harness.flows.into_iter().for_each(|flow| harness.guest.close(flow));
    assert_eq!((harness.guest.counters().open_flows, storage.0.get()), (0, tables));
    assert_eq!(harness.guest.broken_invariants(), 0);
}
