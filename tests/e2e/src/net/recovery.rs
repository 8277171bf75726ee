//! What happens to real deployments: addresses change, processes die and clocks step.

use std::ffi::OsString;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use pacer_build::tools::{CONNTRACK, NFT};
use pacer_rig::netns::Link;
use pacer_rig::pacer::Endpoint;
use pacer_rig::process::{self, CommandExt, wait_until};
use pacer_rig::rig::Rig;
use pacer_rig::scratch::Scratch;
use pacer_rig::transfer::Outcome;
use pacer_rig::wire::Direction;

use super::steady_class;

/// A megabyte takes about half a second.
const SPACING: &str = "500us";
const MB: u64 = 1_000_000;
const DAY: i64 = 24 * 60 * 60;

/// The client's host translates its own address, and changes first the port and then the address too.
pub(super) fn nat_rebinding(rig: &mut Rig) -> Result<()> {
    let other = Ipv4Addr::new(192, 0, 2, 3).into();
    let mappings = [(Link::CLIENT_V4, 4001), (Link::CLIENT_V4, 4002), (other, 4003)].map(SocketAddr::from);
    let host = &rig.link.client;
    host.ip(&format!("address add {other}/24 dev {}", Link::DEVICE))?;
    // It drops unsolicited packets, as a NAT does. Otherwise the server's path challenge could take the new mapping's
    // port in the connection tracker.
    let rebind = |mapping: SocketAddr| {
        let rules = format!(
            "flush ruleset; add table ip nat; add chain ip nat out {{ type nat hook postrouting priority 100; }}; \
             add rule ip nat out udp dport {port} snat to {mapping}; \
             add chain ip nat unsolicited {{ type filter hook input priority 0; }}; \
             add rule ip nat unsolicited udp sport {port} ct state new drop",
            port = rig.address.port()
        );
        host.enter(&NFT.command()).arg(rules).read()?;
        host.enter(&CONNTRACK.command()).arg("--flush").read()
    };

    rebind(mappings[0])?;
    let (origin, capture) = (rig.origin()?, rig.capture()?);
    let _server = rig.serve(origin.local_addr()?, &steady_class(SPACING))?;
    let client = rig.connect("default")?;
    let transfer = rig.transfer(&client, &origin, 12 * MB)?;
    for (progress, mapping) in [(MB, mappings[1]), (6 * MB, mappings[2])] {
        transfer.reach(progress)?;
        rebind(mapping)?;
    }
    transfer.finish()?;

    let packets = capture.finish()?;
    for mapping in mappings {
        let cells = packets.iter().filter(|p| p.direction == Direction::Down && p.client == mapping).count();
        ensure!(cells >= 100, "only {cells} packets went to {mapping}");
    }
    Ok(())
}

pub(super) fn server_killed(rig: &mut Rig) -> Result<()> {
    let origin = rig.origin()?;
    let serve = || rig.serve(origin.local_addr()?, &steady_class(SPACING));
    let server = serve()?;
    let client = rig.connect("default")?;
    let transfer = rig.transfer(&client, &origin, 1_000 * MB)?;
    transfer.reach(MB)?;
    kill(server)?;
    let _server = serve()?;
    let (_, down) = transfer.outcomes();
    ensure!(matches!(down, Outcome::Error(_)), "the client's application should get an error, not {down:?}");
    rig.transfer(&client, &origin, MB)?.finish().context("after the restart")
}

pub(super) fn client_killed(rig: &mut Rig) -> Result<()> {
    // A server cannot tell this from an outage, and waits for 90 heartbeats.
    rig.server.shaper += "heartbeat = '100ms'\n";
    let origin = rig.origin()?;
    let _server = rig.serve(origin.local_addr()?, &steady_class(SPACING))?;
    let client = rig.connect("default")?;
    let transfer = rig.transfer(&client, &origin, 1_000 * MB)?;
    transfer.reach(MB)?;
    kill(client)?;
    let client = rig.connect("default")?;
    rig.transfer(&client, &origin, MB)?.finish().context("after the restart")?;
    let (up, _) = transfer.outcomes();
    ensure!(matches!(up, Outcome::Error(_)), "the server's application should get an error, not {up:?}");
    Ok(())
}

/// Kills an end without warning. Its shaper must not outlive it.
fn kill(mut end: Endpoint) -> Result<()> {
    let shaper = end.shaper_pid()?;
    end.process.kill()?;
    wait_until("the shaper to end with its parent", || Ok(!process::is_running(shaper)))
}

pub(super) fn clock_steps(rig: &mut Rig) -> Result<()> {
    let (server_clock, client_clock) = (WallClock::new(rig.scratch)?, WallClock::new(rig.scratch)?);
    rig.server.environment = server_clock.environment.clone();
    rig.client.environment = client_clock.environment.clone();
    let origin = rig.origin()?;
    let server = rig.serve(origin.local_addr()?, &steady_class(SPACING))?;
    let client = rig.connect("default")?;
    for pid in [server.process.id(), server.shaper_pid()?, client.process.id(), client.shaper_pid()?] {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        ensure!(maps.contains("libfaketime"), "process {pid} runs on the machine's own clock");
    }

    let transfer = rig.transfer(&client, &origin, 12 * MB)?;
    for (progress, server_offset, client_offset) in [(MB, DAY, -400 * DAY), (5 * MB, -400 * DAY, DAY)] {
        transfer.reach(progress)?;
        server_clock.set(server_offset)?;
        client_clock.set(client_offset)?;
    }
    transfer.finish()?;

    drop(client);
    client_clock.set(-800 * DAY)?;
    rig.transfer(&rig.connect("default")?, &origin, MB)?.finish().context("a new tunnel from the past")
}

/// A wall clock for the processes that have its environment. Their monotonic clock stays true.
struct WallClock {
    file: PathBuf,
    environment: Vec<(&'static str, OsString)>,
}

impl WallClock {
    fn new(scratch: &Scratch) -> Result<Self> {
        let file = scratch.write("clock", "+0")?;
        let environment = vec![
            ("LD_PRELOAD", libfaketime()?.into()),
            ("FAKETIME_TIMESTAMP_FILE", file.clone().into()),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ];
        Ok(Self { file, environment })
    }

    /// Steps it to that many seconds from the true time, and checks that a process sees the step.
    fn set(&self, offset: i64) -> Result<()> {
        let draft = self.file.with_extension("new");
        fs::write(&draft, format!("{offset:+}"))?;
        fs::rename(draft, &self.file)?;
        let seen: i64 =
            Command::new("date").arg("+%s").envs(self.environment.clone()).read()?.trim().parse()?;
        let now = i64::try_from(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs())?;
        ensure!((seen - now - offset).abs() < DAY / 2, "libfaketime did not step the clock");
        Ok(())
    }
}

pub(super) fn libfaketime() -> Result<PathBuf> {
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib"]
        .map(|dir| PathBuf::from(dir).join("faketime/libfaketimeMT.so.1"))
        .into_iter()
        .find(|library| library.is_file())
        .context("not installed: libfaketime. On Debian: apt-get install libfaketime")
}
