//! A tenant's share of the engine's heap stays within what its configuration promises, and holds all that its guest may ask for.

#![allow(unsafe_code, reason = "it counts allocations")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};

use pacer_abi::{
    AnyCommand, Attachment, Claims, Class, ClientName, Command, Credential, DialError, Event, Exchange,
    Fault, Geometry, GuestEnd, Incoming, Key, MAX_DIALS, MAX_KEYS, MAX_REVOCATIONS, MICROS, MILLIS, Name,
    Nanos, Rejection, Revocation, Revocations, SECONDS, Schedule, Trouble,
};
use pacer_engine::{Batch, Config, Engine, TenantConfig};
use pacer_sim::{DATE, Flow, KEY, Setup, World};

thread_local!(static FREED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed unchanged to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + layout.size());
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What the server's engine holds after `busy` of its 8 clients have each in turn filled their lanes on a long path,
/// and the bound on that.
fn held_after(busy: usize) -> (usize, usize) {
    let schedule = Schedule::Exchange(Exchange::new(MILLIS, 20 * MICROS, 2000));
    let mut setup = Setup::new(Class { name: Name::DEFAULT, schedule });
    (setup.clients, setup.link.rtt) = (vec![Name::DEFAULT; 8], 40 * MILLIS);
    setup.geometry = Geometry { lanes: 8, depth: 1024, ..setup.geometry };
    let flow = |n: usize| Flow { client: n / 2, ..Flow::new((1 + n as u64 / 2) * SECONDS, 4, 4) };
    let mut world = World::new(&setup, (0..2 * busy).map(flow).collect());
    world.run_until(11 * SECONDS);
    assert!(world.outcomes.iter().all(|outcome| outcome.result == Some(Ok(()))), "{:?}", world.outcomes);

    let (empty, before) = (Engine::new(setup.config).unwrap(), FREED.get());
    world.nodes[0].shaper.borrow_mut().engine = empty;
    (FREED.get() - before, TenantConfig { max_classes: 1, ..TenantConfig::new(setup.geometry) }.heap())
}

#[test]
fn tunnels_that_were_busy_in_turn_keep_little_more_than_one() {
    let [(one, _), (all, bound)] = [1, 8].map(held_after);
    // Each had 1,536 cells in flight, whose records took 64 KiB.
    assert!(one > 8 << 10 && all < one + 7 * (8 << 10), "{one} and {all} bytes");
    assert!(all <= bound, "{all} of {bound} bytes");
}

/// The least that a tenant can be given.
const SMALLEST: TenantConfig = TenantConfig {
    max_classes: 1,
    ..TenantConfig::new(Geometry {
        payload: 1184,
        tunnels: 1,
        lanes: 1,
        depth: 4,
        cells: 16,
        event_words: 1 << 15,
        command_words: 1 << 13,
    })
};

/// A shaper with no network, and a guest that writes what it is told to.
struct Lone {
    engine: Engine<Arc<[AtomicU64]>>,
    guest: GuestEnd<Arc<[AtomicU64]>>,
    batch: Batch,
    now: Nanos,
    events: Vec<Event>,
}

impl Lone {
    fn new(limits: TenantConfig) -> Self {
        let region: Arc<[_]> = (0..limits.geometry.words().unwrap()).map(|_| AtomicU64::new(0)).collect();
        let (mut engine, batch) = (Engine::new(Config::default()).unwrap(), Batch::new(&Config::default()));
        engine.add_tenant(Arc::clone(&region), limits, 1).unwrap();
        let mut lone = Self { engine, guest: GuestEnd::new(region), batch, now: 0, events: Vec::new() };
        lone.guest.greet_newest().unwrap();
        lone.epoch();
        lone
    }

    fn epoch(&mut self) {
        self.now += Config::default().epoch;
        while let Some(job) = self.engine.poll_job() {
            self.engine.finish(job.run_at(DATE, [1; 32]));
        }
        self.engine.prepare(self.now, &mut self.batch, || 1);
        while let Ok(Some(Incoming::Event(event))) = self.guest.receive(&mut [0; 2048]) {
            self.events.push(event);
        }
        self.guest.release();
    }

    /// Gives one command in each epoch.
    fn give(&mut self, commands: impl IntoIterator<Item = AnyCommand>) -> Result<Attachment, Trouble> {
        for command in commands {
            assert!(self.guest.send_any(&command));
            self.epoch();
        }
        self.guest.attachment()
    }

    /// The bytes that the engine holds.
    fn held(self) -> usize {
        let before = FREED.get();
        drop(self.engine);
        FREED.get() - before
    }
}

static CREDENTIAL: LazyLock<Credential> = LazyLock::new(|| {
    let claims = Claims { name: ClientName::new("alice").unwrap(), issued: DATE, expires: Claims::NEVER };
    pacer_credential::issue(&World::server_key(), claims)
});

fn dial(dial: usize, has_credential: bool) -> AnyCommand {
    let (dial, server, class) =
        (dial.try_into().unwrap(), SocketAddr::from(([192, 0, 2, 1], 1)), Name::DEFAULT);
    if has_credential {
        AnyCommand::Dial { dial, server, credential: *CREDENTIAL, class }
    } else {
        Command::Dial { dial, server, key: KEY, class }.into()
    }
}

/// So many revocations, and then so many keys.
fn lists(revocations: usize, keys: usize) -> Vec<AnyCommand> {
    let revocations: Vec<_> =
        (0..revocations as u64).map(|client| Revocation { client, before: 1 }).collect();
    let key = |number: usize| Key(std::array::from_fn(|at| number.to_le_bytes()[at % size_of::<usize>()]));
    (revocations.chunks(Revocations::MAX).map(|part| AnyCommand::Revoke(Revocations::new(part))))
        .chain((0..keys).map(|number| Command::Key(key(number)).into()))
        .collect()
}

#[test]
fn the_smallest_tenant_keeps_every_dial_and_a_bad_number_is_a_fault() {
    let limits = TenantConfig { outward: true, ..SMALLEST };
    for (has_credential, bad) in [(false, MAX_DIALS), (false, 0), (true, MAX_DIALS), (true, 0)] {
        let mut lone = Lone::new(limits);
        assert!(lone.give((0..MAX_DIALS).map(|number| dial(number, has_credential))).is_ok());
        // The first has the only place for a tunnel. The others are told so, and kept.
        let last = u32::try_from(MAX_DIALS - 1).unwrap();
        let is_full = |event: &&Event| **event == Event::DialFailed { dial: last, error: DialError::Full };
        lone.now += 3 * SECONDS;
        (0..MAX_DIALS / 8).for_each(|_| lone.epoch());
        assert_eq!(lone.events.iter().filter(is_full).count(), 2, "it was not tried again");

        assert_eq!(lone.give([dial(bad, has_credential)]), Err(Trouble::CutOff(Fault::Command)));
        let held = lone.held();
        assert!(held > MAX_DIALS * 200 && held <= limits.heap(), "{held} of {} bytes", limits.heap());
    }
}

#[test]
fn each_list_fits_at_its_longest_and_keys_give_way_to_revocations() {
    for (max_classes, revocations, room) in
        [(1, 4096, MAX_KEYS), (1, MAX_REVOCATIONS, 512), (601, MAX_REVOCATIONS, MAX_KEYS)]
    {
        let limits = TenantConfig { max_classes, ..SMALLEST };
        let (mut lone, lists) = (Lone::new(limits), lists(revocations, room + 1));
        // One configuration is in force, and the next is all but committed.
        assert!(lone.give([&lists[..], &[Command::Commit.into()], &lists].concat()).is_ok());
        assert_eq!(lone.events, [Event::Rejected(Rejection::TooManyKeys); 2]);
        let held = lone.held();
        assert!(held > 500_000 && held <= limits.heap(), "{held} of {} bytes", limits.heap());
    }
}
