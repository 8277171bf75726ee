//! A network or a server that goes away and comes back.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_build::tools::NFT;
use pacer_rig::path::Path;
use pacer_rig::process::{CommandExt, is_running, wait_until};
use pacer_rig::rig::Rig;

use super::traffic::{ask, back_end, connect, fetch};

/// An exchange class with time for a busy machine, and a steady one.
pub(super) const CLASSES: &str = "[class.default]\ndelay = '800ms'\nspacing = '1ms'\ncells = 8\nrequest_delay = '50ms'\n\
                                  [class.leased]\nsteady = true\nspacing = '20ms'\nlease = '1s'\n";

pub(super) fn a_minute(rig: &mut Rig) -> Result<()> {
    let origin = back_end(rig)?;
    let _server = rig.serve(origin.address, CLASSES)?;
    let clients = [rig.connect("default")?, rig.connect("leased")?];
    let streams = [connect(rig, clients[0].address)?, connect(rig, clients[1].address)?];
    streams.iter().try_for_each(|stream| ask(stream, 1000).map(drop))?;

    rig.link.set_path(Path { loss: 1.0, ..Path::default() })?;
    thread::sleep(Duration::from_secs(61));
    for client in &clients {
        ensure!(client.status("/tunnel/state")? == "failed", "the status hides the outage");
    }
    rig.link.set_path(Path::default())?;
    for (stream, client) in streams.iter().zip(&clients) {
        ask(stream, 1000).context("after the outage")?;
        ensure!(client.count("/traffic/tunnels")? == 1, "the tunnel was replaced");
    }
    Ok(())
}

/// The server's host drops all that comes from the client's port.
pub(super) fn stuck_mapping(rig: &mut Rig) -> Result<()> {
    let origin = back_end(rig)?;
    let nft = |rules: &str| rig.link.server.enter(&NFT.command()).arg(rules).read();
    nft("add table ip nat; add set ip nat stuck { type inet_service; }; \
         add chain ip nat in { type filter hook input priority 0; }; add rule ip nat in udp sport @stuck drop")?;
    let mut server = rig.serve(origin.address, CLASSES)?;
    let client = rig.connect("default")?;
    let stream = connect(rig, client.address)?;
    ask(&stream, 1000)?;

    let peer = server.process.wait_for_line("the tunnel with ")?;
    let port = peer.split([':', ' ']).nth(1).context("the log names no port")?;
    nft(&format!("add element ip nat stuck {{ {port} }}"))?;
    ask(&stream, 1000).context("an open connection")?;
    fetch(rig, client.address, 1000).context("a new connection").map(drop)
}

pub(super) fn restart(rig: &mut Rig) -> Result<()> {
    let origin = back_end(rig)?;
    for class in ["default", "leased"] {
        let mut server = rig.serve(origin.address, CLASSES)?;
        let client = rig.connect(class)?;
        fetch(rig, client.address, 1000)?;

        // A shaper that saw its parent die would close its tunnels.
        let shaper = server.shaper_pid()?;
        rig.link.set_path(Path { loss: 1.0, ..Path::default() })?;
        server.process.kill()?;
        wait_until("the shaper to end", || Ok(!is_running(shaper)))?;
        let _server = rig.serve(origin.address, CLASSES)?;
        thread::sleep(Duration::from_millis(100));
        rig.link.set_path(Path::default())?;
        let took = fetch(rig, client.address, 1000).with_context(|| format!("in class {class}"))?;
        println!("   in class {class}, it took {took:.2?}");
        ensure!(client.wait_for_count("/traffic/tunnels", 2)? == 2, "the tunnel was replaced more than once");
    }
    Ok(())
}
