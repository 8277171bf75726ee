//! A front end that calls a back end over an anchored class.

use pacer_abi::{Calls, Exchange, MICROS, MILLIS, Name, Nanos, SECONDS};
use pacer_core::{Error, FlowId, Reason};
use pacer_engine::TenantConfig;
use pacer_sim::{KEY, Setup, Sighting, World};

use crate::{UP, cell_times, exchange, name};

const BACK: usize = 0;
const STEP: Nanos = 250 * MICROS;

/// Whose requests start the calls.
#[derive(Clone, Copy)]
enum Caller {
    SameTenant,
    Family,
    Stranger,
}

struct Tiers {
    world: World,
    front: usize,
    caller: usize,
    client: usize,
    /// Whether the request's later cells are lost at first.
    loses_a_cell: bool,
}

impl Tiers {
    fn new(kind: Caller) -> Self {
        let anchored = Some(Calls { count: 2, spacing: 20 * MILLIS });
        let call = Exchange { anchored, request_delay: 8 * MILLIS, ..Exchange::new(4 * MILLIS, STEP, 8) };
        let mut setup = Setup { clients: Vec::new(), ..Setup::new(exchange(call)) };
        setup.link.rtt = MILLIS;
        let mut world = World::new(&setup, Vec::new());
        let config =
            TenantConfig { outward: true, family: Some(name("shop")), ..TenantConfig::new(setup.geometry) };
        let front = world.add_server(None, config, &[exchange(Exchange::new(80 * MILLIS, STEP, 8))]);
        let caller = match kind {
            Caller::SameTenant => front,
            Caller::Family => world.add_server(Some(front), config, &[]),
            Caller::Stranger => {
                world.add_server(Some(front), TenantConfig { family: Some(name("other")), ..config }, &[])
            }
        };
        world.add_client(front, Name::DEFAULT);
        world.stop_applications();
        Self { client: world.nodes.len() - 1, world, front, caller, loses_a_cell: false }
    }

    /// Runs for a while, with a back end that says again what it hears.
    fn wait(&mut self, time: Nanos) {
        let end = self.world.now + time;
        while self.world.now < end {
            let now = self.world.now;
            let back = &mut self.world.nodes[BACK].guest;
            while let Some(flow) = back.accept().or_else(|| back.poll_ready()) {
                let mut bytes = [0; 64];
                if let Ok(len @ 1..) = back.read(flow, &mut bytes) {
                    back.write(flow, &bytes[..len], now).unwrap();
                }
            }
            self.world.nodes.iter_mut().for_each(|node| node.poll_guest(now));
            self.world.run_until(now + STEP);
        }
    }

    fn write(&mut self, node: usize, flow: FlowId, bytes: &[u8]) {
        self.world.nodes[node].guest.write(flow, bytes, self.world.now).unwrap();
    }

    fn read(&mut self, node: usize, flow: FlowId) -> Result<Vec<u8>, Error> {
        let mut bytes = [0; 64];
        loop {
            match self.world.nodes[node].guest.read(flow, &mut bytes) {
                Err(Error::WouldBlock) if self.world.now < 2 * SECONDS => self.wait(STEP),
                result => return result.map(|len| bytes[..len].to_vec()),
            }
        }
    }

    /// Serves one request, with a call after each of these pauses. Returns the first error, if any.
    fn serve(&mut self, pauses: &[Nanos]) -> Result<(), Error> {
        let back = self.world.nodes[BACK].address;
        let dial = self.world.nodes[self.caller].guest.dial(back, KEY, Name::DEFAULT).unwrap();
        self.wait(UP);
        let (now, own) = (self.world.now, self.world.dial(0));
        let outer = self.world.nodes[self.client].guest.connect(own, now).unwrap();
        self.write(self.client, outer, b"page");
        if self.loses_a_cell {
            self.wait(6 * MILLIS);
            self.world.link.loss = 100;
            self.wait(3 * MILLIS);
            self.world.link.loss = 0;
        }
        while !self.world.nodes[self.front].guest.can_accept() {
            self.wait(STEP);
        }
        let served = self.world.nodes[self.front].guest.accept().unwrap();
        let inner = self.world.nodes[self.caller].guest.connect(dial, now).unwrap();
        let called = pauses.iter().try_for_each(|&pause| {
            self.wait(pause);
            let question = pause.to_string().into_bytes();
            self.write(self.caller, inner, &question);
            self.read(self.caller, inner).map(|answer| assert_eq!(answer, question))
        });
        self.write(self.front, served, b"answer");
        assert_eq!(self.read(self.client, outer).unwrap(), b"answer");
        self.wait(2 * SECONDS - self.world.now);
        called
    }
}

fn observe(kind: Caller, pauses: &[Nanos]) -> (Result<(), Error>, Vec<Sighting>) {
    let mut tiers = Tiers::new(kind);
    let result = tiers.serve(pauses);
    assert_eq!(cell_times(&tiers.world, BACK).len(), 2 * 8);
    (result, tiers.world.trace)
}

#[test]
fn neither_hop_shows_how_many_calls_a_request_made_or_when() {
    for kind in [Caller::SameTenant, Caller::Family] {
        let (_, unused) = observe(kind, &[]);
        for pauses in [&[0][..], &[3 * MILLIS], &[15 * MILLIS], &[0, 0], &[2 * MILLIS, 8 * MILLIS]] {
            assert!(observe(kind, pauses) == (Ok(()), unused.clone()), "{pauses:?}");
        }
        let too_many = observe(kind, &[0, 0, 0]);
        assert!(too_many == (Err(Error::Reset(Reason::Uncalled)), unused));
    }
}

#[test]
fn another_guest_s_requests_start_no_call() {
    let mut tiers = Tiers::new(Caller::Stranger);
    assert_eq!(tiers.serve(&[0]), Err(Error::Reset(Reason::Uncalled)));
    assert!(cell_times(&tiers.world, BACK).is_empty());
}

#[test]
fn a_lost_request_cell_does_not_make_the_call_too_early() {
    for kind in [Caller::SameTenant, Caller::Family] {
        let mut tiers = Tiers { loses_a_cell: true, ..Tiers::new(kind) };
        assert_eq!(tiers.serve(&[0]), Ok(()));
        assert!(tiers.world.nodes[tiers.client].traffic().cells_lost > 0);
    }
}
