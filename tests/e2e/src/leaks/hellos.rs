//! An onlooker sends a server the hellos that it has recorded.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use pacer_rig::http::{self, Page};
use pacer_rig::netns::Link;
use pacer_rig::process::wait_until;
use pacer_rig::rig::Rig;
use pacer_rig::wire::{Direction, Observer};

const TUNNELS: usize = 16;
const PAGE: Page = Page::new("/", 1000, 0);
const CLASS: &str = "[class.default]\ndelay = \"200ms\"\nspacing = \"1ms\"\ncells = 4\n";

pub(super) fn replayed(rig: &mut Rig) -> Result<()> {
    rig.server.shaper = format!("tunnels = {TUNNELS}");
    let (capture, site) = (rig.capture()?, http::serve(rig.origin()?, &[PAGE])?);
    let server = rig.serve(site.address, CLASS)?;
    let visit = || -> Result<()> {
        let client = rig.connect("default")?;
        PAGE.fetch(rig.open(&client)?)?;
        let log = client.process.log()?;
        ensure!(!log.contains("no room"), "a real client was turned away:\n{log}");
        Ok(())
    };
    visit().context("before any replay")?;

    // A server that restarts has forgotten which hellos it has seen.
    let mut hellos = Vec::new();
    for _ in 0..TUNNELS + 2 {
        let start = capture.packets()?.len();
        let client = rig.connect("default")?;
        let packets = capture.packets()?.split_off(start);
        hellos.extend(
            packets.into_iter().find(|packet| packet.direction == Direction::Up && !packet.is_note()),
        );
        drop(client);
    }
    drop(server);
    let _server = rig.serve(site.address, CLASS)?;
    let onlooker = rig.link.client.open(|| UdpSocket::bind((Link::CLIENT_V4, 0)))?;
    for (hello, count) in hellos.iter().zip(1..) {
        onlooker.send_to(&hello.payload, rig.address)?;
        wait_until("the server to answer a replay", || {
            let (packets, address) = (capture.packets()?, onlooker.local_addr()?);
            Ok(packets
                .iter()
                .filter(|packet| packet.direction == Direction::Down && packet.client == address)
                .count()
                >= count)
        })?;
    }
    visit().context("after the replays")
}
