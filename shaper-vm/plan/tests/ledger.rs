//! What the planner charges for the answers that it takes from a guest.

use std::net::{Ipv4Addr, SocketAddr};

use pacer_plan::{
    Declassified, Established, Instant, KeyId, Label, LaneId, Limits, MoreQuery, Planner, PublicDirectory,
    Role, Settings, Subject, Terms, TunnelId,
};
use pacer_vocabulary::{
    Class, ClassOptions, Exchange, Leak, Ledger, MICROS, MILLIS, Name, SECONDS, Schedule, Steady,
};

/// A guest for which data waits in every eighth lane.
struct Sparse;

impl Declassified for Sparse {
    fn indicator(&self, _: LaneId) -> Option<u32> {
        None
    }

    fn more(&self, query: &MoreQuery) -> bool {
        matches!(query.subject, Subject::Lane(lane) if lane.0 % 8 == 7)
    }
}

impl PublicDirectory for Sparse {
    fn class(&self, _: u32) -> Option<&(Class, ClassOptions)> {
        None
    }

    fn options(&self, _: &Name) -> Option<&ClassOptions> {
        None
    }

    fn client(&self, key: KeyId) -> KeyId {
        key
    }
}

/// Runs 64 tunnels side by side, until each has been asked once.
fn ledger(schedule: Schedule) -> Ledger {
    let settings = Settings {
        epoch: 250 * MICROS,
        batch_limit: 128,
        cores: 1,
        first_core: 0,
        ack_delay: MILLIS,
        guest_delay: 5 * MILLIS,
    };
    let limits = Limits { tunnels: 64, lanes: 64, depth: 64, cells: 4096, max_rate: None, outward: false };
    let mut planner = Planner::new(settings, limits);
    let mut sharing = pacer_plan::Sharing { has_one_client: true, ..Default::default() };
    (sharing.policy.per_response, sharing.policy.per_cell) = (0, 0);
    planner.configure(sharing, Instant(0));
    let (class, peer) = (Class { name: Name::DEFAULT, schedule }, SocketAddr::from((Ipv4Addr::LOCALHOST, 1)));
    let terms = Terms {
        site: 0,
        version: 2,
        class,
        options: ClassOptions::NONE,
        cell_size: 1232,
        heartbeat: SECONDS,
        exchanges: 1,
        peer_ack_delay: 0,
    };
    for id in (0..64).map(TunnelId) {
        let role = Role::Server { key: KeyId(7) };
        planner.open_tunnel(id, Established { role, peer, terms, rtt: MILLIS }, &Sparse, Instant(0));
        let request = Label { exchange: 0, slot: 0, last: false, term: 0 };
        let admission = planner.admit(id, 0, &request, Instant(0));
        planner.on_cell(id, 0, &request, admission, Instant(0));
    }
    for now in [MILLIS, 2 * MILLIS].map(Instant) {
        planner.advance(now, &Sparse, &Sparse);
        planner.plan(now, 0, 256, &Sparse, |_| {});
    }
    planner.ledger()
}

#[test]
fn a_charge_pays_for_saying_in_which_of_many_tunnels_data_waited() {
    let extended = Exchange { request_cells: 1, extend: Some(1000), ..Exchange::new(MILLIS, MILLIS, 1) };
    let leased = Steady { lease: Some(2 * MILLIS), ..Steady::new(MILLIS, MILLIS) };
    for (leak, schedule) in
        [(Leak::Extension, Schedule::Exchange(extended)), (Leak::LeaseRenewal, Schedule::Steady(leased))]
    {
        let entry = ledger(schedule).entry(leak);
        // There are more than 2^32 ways to choose 8 of 64.
        assert!(entry.count == 8 && entry.bits > 32, "{leak:?}: {entry:?}");
    }
}
