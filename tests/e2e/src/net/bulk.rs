//! Long transfers through a steady class.

use std::net::{TcpListener, TcpStream};

use anyhow::{Result, ensure};
use pacer_rig::pacer::NO_REALTIME;
use pacer_rig::relay::UdpRelay;
use pacer_rig::rig::Rig;
use pacer_rig::tcp::ANY_PORT;
use pacer_rig::transfer::Transfer;

use super::steady_class;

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
    rig.set_shaper_settings("offload = false");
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
    let origin = TcpListener::bind(ANY_PORT)?;
    let server = pacer.serve_locally(
        scratch,
        origin.local_addr()?,
        key,
        &(steady_class("500us") + "[shaper]\n" + NO_REALTIME),
    )?;
    let relay = UdpRelay::start(server.address, 0.05)?;
    let settings = scratch.write("client.toml", format!("[shaper]\n{NO_REALTIME}"))?;
    let client = pacer.dial(scratch, pacer.connect(relay.address, key).arg("--config").arg(settings))?;
    Transfer::start(TcpStream::connect(client.address)?, &origin, 2_000_000)?.finish()?;
    for end in [&server, &client] {
        ensure!(end.count("/counters/retransmissions")? > 0, "an end had nothing to repair");
    }
    Ok(())
}
