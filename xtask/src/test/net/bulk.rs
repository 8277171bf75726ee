//! Long transfers through a steady class.

use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::{Result, ensure};

use super::steady_class;
use crate::support::relay::UdpRelay;
use crate::support::rig::Rig;
use crate::support::transfer::Transfer;

const RENEWALS: &str = "/traffic/key_renewals";

/// With the default limit of 2¹⁷ packets a key, a gigabyte takes six keys.
pub(super) fn gigabyte(rig: &mut Rig) -> Result<()> {
    let origin = rig.origin()?;
    let server = rig.serve(origin.local_addr()?, &steady_class("20us"))?;
    let client = rig.connect("default")?;
    let renewals = || Ok::<_, anyhow::Error>([server.count(RENEWALS)?, client.count(RENEWALS)?]);
    let before = renewals()?;
    rig.transfer(&client, &origin, 1_000_000_000)?.finish()?;
    for ((end, before), after) in ["server", "client"].into_iter().zip(before).zip(renewals()?) {
        println!("   the {end} renewed its keys {} times", after - before);
        ensure!(after - before >= 3, "that is too few");
    }
    Ok(())
}

/// Several cells fall in each epoch here, so the fallback has whole batches to send.
pub(super) fn no_offload(rig: &mut Rig) -> Result<()> {
    rig.tune("offload = false");
    let origin = rig.origin()?;
    let server = rig.serve(origin.local_addr()?, &steady_class("50us"))?;
    let client = rig.connect("default")?;
    for end in [&server, &client] {
        ensure!(
            end.status("/shaper/gso")? == false && end.status("/shaper/gro")? == false,
            "offloads are on"
        );
    }
    rig.transfer(&client, &origin, 50_000_000)?.finish()
}

/// Runs on loopback, where a relay drops one datagram in twenty each way.
pub(super) fn lossy_path(rig: &mut Rig) -> Result<()> {
    let Rig { pacer, scratch, ref key, .. } = *rig;
    let any_port = (Ipv4Addr::LOCALHOST, 0).into();
    let origin = TcpListener::bind(any_port)?;
    let classes = scratch.write("classes.toml", steady_class("500us"))?;
    let server =
        pacer.start(scratch, "serve", &mut pacer.serve(any_port, origin.local_addr()?, key, &classes))?;
    let relay = UdpRelay::start(server.address, 0.05)?;
    let client = pacer.start(scratch, "connect", &mut pacer.connect(relay.address, key))?;
    Transfer::start(TcpStream::connect(client.address)?, &origin, 2_000_000)?.finish()?;
    for end in [&server, &client] {
        ensure!(end.count("/counters/retransmissions")? > 0, "an end had nothing to repair");
    }
    Ok(())
}
