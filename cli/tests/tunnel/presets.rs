//! What the classes of `pacer init` cost.

use std::io::Write;
use std::{fs, thread};

use crate::rig::{Home, Rig, SHAPER, expect, pattern};

#[test]
fn five_megabytes_up_cost_under_one_down() {
    const UPLOAD: usize = 5_000_000;
    /// Ethernet, IPv6 and UDP.
    const HEADERS: u64 = 14 + 40 + 8;
    /// The client's cells in one lease, which hold the whole upload.
    const LEASE_CELLS: u64 = 5_100;

    let home = Home::new();
    assert!(home.run("init --preset upload preset").status.success());
    let classes = fs::read_to_string(home.path("preset/classes.toml")).unwrap();
    fs::write(home.path("classes.toml"), [SHAPER, &classes].concat()).unwrap();
    let rig = Rig::with(home, "--to {}", "");
    let client = rig.connect.open();
    thread::scope(|scope| {
        scope.spawn(|| (&client).write_all(&pattern(UPLOAD)).unwrap());
        let mut server = rig.accept();
        expect(&server, &pattern(UPLOAD));
        server.write_all(b"stored").unwrap();
        expect(&client, b"stored");
    });

    // A busy machine sends dummies and may need more leases, so this compares the two directions.
    let traffic = &rig.home.status("serve")["traffic"];
    let [bytes, cells, notes, up] = ["bytes_sent", "cells_sent", "notes_sent", "cells_received"]
        .map(|name| traffic[name].as_u64().unwrap());
    let down = (bytes + HEADERS * (cells + notes)) * LEASE_CELLS / up;
    assert!(down < 1_000_000, "a lease costs {down} bytes down: {traffic}");
}
