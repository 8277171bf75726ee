//! Whether any field of a packet tells one client from another, or follows a tunnel to a new address.
//!
//! The control is the same observation under shared keys, whose hellos name their key and whose headers are in clear.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use pacer_abi::{ClientKey, ClientName};
use pacer_config::key::{self, KeyFile};
use pacer_rig::netns::Link;
use pacer_rig::process::wait_until;
use pacer_rig::rig::Rig;
use pacer_rig::wire::{Direction, Observer, Packet};

use crate::visitors::{CLASS, Visitors, use_server_key};

const DIALS: usize = 100;
const STEADY: &str = "[class.default]\nsteady = true\nspacing = '2ms'\nup_spacing = '2ms'\n";

/// The distinct packets of each kind in each direction, in order. A hello can be repeated.
fn by_kind<'a>(packets: impl Iterator<Item = &'a Packet>) -> BTreeMap<(bool, u8), Vec<&'a [u8]>> {
    let (mut kinds, mut seen) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    for packet in packets.filter(|packet| seen.insert(&packet.payload)) {
        kinds
            .entry((packet.direction == Direction::Up, packet.payload[0]))
            .or_default()
            .push(&packet.payload[..]);
    }
    kinds
}

/// The bytes, by kind and offset, that link packets. Each byte must be the same in every packet of its kind, or else
/// unpredictable: from the packet before it, and from which of the two sets it is in.
fn links(sets: [Vec<&Packet>; 2]) -> Result<Vec<(u8, usize)>> {
    let ([first, second], mut found, mut kinds) = (sets.map(|set| by_kind(set.into_iter())), Vec::new(), 0);
    for (key, first) in &first {
        let Some(second) = second.get(key).filter(|second| second.len().min(first.len()) >= DIALS) else {
            continue;
        };
        kinds += 1;
        for at in 0..first[0].len() {
            let sets = [first, second].map(|set| set.iter().map(|packet| packet[at]).collect::<Vec<_>>());
            let is_constant = sets.iter().flatten().all(|&byte| byte == sets[0][0]);
            if !is_constant && (sets.iter().any(|bytes| is_predictable(bytes)) || differ(&sets)) {
                found.push((key.1, at));
            }
        }
    }
    ensure!(kinds >= 3, "only {kinds} kinds of packet were seen often enough");
    Ok(found)
}

/// Whether a fifth of the steps from one value to the next are the same, as in a name or a counter.
fn is_predictable(bytes: &[u8]) -> bool {
    let mut steps = [0; 256];
    bytes.windows(2).for_each(|pair| steps[usize::from(pair[1].wrapping_sub(pair[0]))] += 1);
    steps.iter().any(|&count| 5 * count > bytes.len())
}

/// Whether a bit's frequency differs by a half, which is seven standard deviations.
fn differ(sets: &[Vec<u8>; 2]) -> bool {
    let share = |bytes: &[u8], bit| {
        bytes.iter().filter(|&&byte| byte >> bit & 1 == 1_u8).count() as f64 / bytes.len() as f64
    };
    (0..8_u8).any(|bit| (share(&sets[0], bit) - share(&sets[1], bit)).abs() > 0.5)
}

fn judge([control, found]: [Vec<(u8, usize)>; 2]) -> Result<()> {
    println!(
        "   bytes that link packets: {} under shared keys, {} with credentials",
        control.len(),
        found.len()
    );
    ensure!(!control.is_empty(), "the test is blind: it finds nothing under shared keys");
    ensure!(found.is_empty(), "these kinds and offsets link packets: {found:?}");
    Ok(())
}

fn credential(server_key: &pacer_abi::ServerKey, name: &str) -> ClientKey {
    key::issue(server_key, ClientName::new(name).expect("a valid name"), None).into()
}

pub(super) fn dials(rig: &mut Rig) -> Result<()> {
    let files = [rig.key.clone(), rig.pacer.keygen(rig.scratch)?];
    let (server_key, origin, capture) = (use_server_key(rig)?, rig.origin()?, rig.capture()?);
    let mut command = rig.server_command(origin.local_addr()?, CLASS)?;
    let _server = rig.pacer.start(
        rig.scratch,
        "serve",
        command.args(files.iter().flat_map(|file| ["--key".as_ref(), file.as_os_str()])),
    )?;
    let observe = |keys: [ClientKey; 2]| {
        let mut ports = Vec::new();
        for key in keys {
            // One process makes all of a client's dials, so that any counter in it would show.
            let mut client = Visitors::new(rig)?;
            client.visit([key; DIALS + 8], 4)?;
            ports.push(client.port);
        }
        pacer_rig::process::wait_for("the capture", || {
            let packets = capture.packets()?;
            Ok(links(
                [0, 1].map(|at| packets.iter().filter(|packet| packet.client.port() == ports[at]).collect()),
            )
            .ok())
        })
    };
    let shared = [key::load_client(&files[0])?, key::load_client(&files[1])?];
    judge([
        observe(shared)?,
        observe(["alice", "bob.with.a.longer.name"].map(|name| credential(&server_key, name)))?,
    ])
}

pub(super) fn rebinding(rig: &mut Rig) -> Result<()> {
    const MOVED: &str = "192.0.2.3";
    let shared = rig.key.clone();
    let (server_key, origin, capture) = (use_server_key(rig)?, rig.origin()?, rig.capture()?);
    let _server = rig.pacer.start(
        rig.scratch,
        "serve",
        rig.server_command(origin.local_addr()?, STEADY)?.arg("--key").arg(&shared),
    )?;
    let issued = rig.scratch.path("alice.key");
    key::save_any(
        &issued,
        &KeyFile::Credential(key::issue(&server_key, ClientName::new("alice").expect("a valid name"), None)),
    )?;
    rig.link.client.ip(&format!("address add {MOVED}/32 dev {}", Link::DEVICE))?;
    let mut observe = |file| {
        rig.key = file;
        let (start, mut client, mut sets) = (capture.packets()?.len(), None, [Vec::new(), Vec::new()]);
        // The client is not told of its new address, as it would not be of a NAT's.
        for (source, set) in [Link::CLIENT_V4, MOVED.parse()?].into_iter().zip(&mut sets) {
            rig.link.client.ip(&format!(
                "route replace {} dev {} src {source}",
                Link::SERVER_V4,
                Link::DEVICE
            ))?;
            client = Some(client.map_or_else(|| rig.connect("default"), Ok)?);
            wait_until("packets of each kind", || {
                *set = capture.packets()?.split_off(start);
                set.retain(|packet| packet.client.ip() == source);
                Ok(by_kind(set.iter()).values().filter(|kind| kind.len() >= DIALS).count() == 4)
            })?;
        }
        ensure!(
            client.iter().all(|client| client.count("/traffic/tunnels").is_ok_and(|count| count == 1)),
            "it dialled again"
        );
        links([0, 1].map(|at| sets[at].iter().collect()))
    };
    // The control goes last, since a server sends for a while to a client that has gone.
    let found = observe(issued)?;
    judge([observe(shared)?, found])
}
