//! A flood at one tenant, and the cells that it costs another.

use std::net::{IpAddr, TcpListener, UdpSocket};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pacer_build::tools::NFT;
use pacer_rig::netns::Namespace;
use pacer_rig::pacer::Endpoint;
use pacer_rig::process::{CommandExt, wait_until};
use pacer_rig::provider::{PORT, Provider};
use pacer_rig::tcp::ANY_PORT;
use pacer_rig::wire::CELL_SIZE;

use super::{Host, STEADY_CLASS};

const ROUTER: &str = "192.0.2.1";
const BYSTANDER: &str = "192.0.2.7";
const VICTIM: &str = "192.0.2.8";
/// The first byte of a cell.
const CELL: u8 = 3;
/// What an epoch reads of its input.
const READ_LIMIT: u64 = 256;

/// The epoch is long, so that a busy machine keeps up. The tap's queue covers a stall of half a second, and is a third
/// of what would pile up if the VM only read its limit.
pub(super) fn spares_others(host: &Host) -> Result<()> {
    let lan = Lan::start(host, Duration::from_millis(100), 4000)?;
    let Outcome { per_epoch, sent, lost } = lan.flood(700, Duration::from_secs(3))?;
    ensure!(per_epoch > READ_LIMIT * 3 / 2, "the flood reached only {per_epoch} frames an epoch");
    ensure!(sent >= 50 && lost == 0, "the other tenant lost {lost} of {sent} cells");
    ensure!(lan.provider.process.log()?.contains("a flood: "), "the log does not tell of the flood");
    Ok(())
}

/// Prints the loss at each rate, with the tap's default queue. The last is the control: a rate above the ring's size
/// must show as loss.
pub(super) fn sweep(host: &Host) -> Result<()> {
    let lan = Lan::start(host, Duration::from_millis(100), 1000)?;
    let outcomes = [0, 200, 400, 750, 950, 1500, 3000].map(|rate| lan.flood(rate, Duration::from_secs(5)));
    let [calm, .., control] = outcomes.into_iter().collect::<Result<Vec<_>>>()?[..] else { unreachable!() };
    ensure!(calm.lost == 0, "{} cells were lost with no flood", calm.lost);
    ensure!(control.lost > 0, "no loss was seen at {} frames an epoch", control.per_epoch);
    Ok(())
}

#[derive(Clone, Copy)]
struct Outcome {
    /// The flood's rate, as it was achieved.
    per_epoch: u64,
    /// The cells that the bystander's client put on the tap, and those of them that its tenant did not get.
    sent: u64,
    lost: u64,
}

/// A VM with two tenants on a tap.
struct Lan<'a> {
    host: &'a Host<'a>,
    router: Namespace,
    provider: Provider<'a>,
    epoch: Duration,
    key: PathBuf,
    /// That of a client.
    shaper_table: String,
    _server: (Endpoint, TcpListener),
}

impl<'a> Lan<'a> {
    fn start(host: &'a Host<'a>, epoch: Duration, queue: u32) -> Result<Self> {
        let router = Namespace::new()?;
        router.ip("tuntap add dev tap0 mode tap")?;
        router.ip(&format!("address add {ROUTER}/24 dev tap0"))?;
        router.ip(&format!("link set dev tap0 txqueuelen {queue} up"))?;
        let rules = format!(
            "add table ip t; add chain ip t out {{ type filter hook output priority 0; }}; \
             add rule ip t out ip daddr {BYSTANDER} udp dport {PORT} @th,64,8 {CELL} counter"
        );
        router.enter(&NFT.command()).arg(rules).read()?;

        let mut config = host.config();
        config.epoch = epoch;
        config.set("network", "tap:tap0").set("gateway", ROUTER);
        config.tenant("alice", &format!("address = \"{BYSTANDER}/24\""));
        config.tenant("victim", &format!("address = \"{VICTIM}/24\""));
        let mut provider =
            Provider::spawn(host.pacer, host.scratch, &config, |command| router.enter(&command))?;
        provider.wait_until_ready(1)?;
        let (origin, key) = (TcpListener::bind(ANY_PORT)?, host.pacer.keygen(host.scratch)?);
        let server = provider.serve("alice", origin.local_addr()?, &key, STEADY_CLASS)?;
        let shaper_table = config.tolerant_shaper_table();
        Ok(Self { host, router, provider, epoch, key, shaper_table, _server: (server, origin) })
    }

    /// The bystander's cells that have gone onto the tap, and those that have reached it.
    fn cells(&self) -> Result<(u64, u64)> {
        let rules = self.router.enter(&NFT.command()).args(["list", "ruleset"]).read()?;
        let (_, rest) = rules.split_once("counter packets ").context("nft shows no counter")?;
        let sent = rest.split(' ').next().unwrap_or_default().parse()?;
        Ok((sent, self.provider.admin.traffic("alice", "cells_received")?))
    }

    /// Sends forged cells to the victim while the bystander has a client.
    fn flood(&self, per_epoch: u32, time: Duration) -> Result<Outcome> {
        const BURSTS: u32 = 10;
        let before = self.cells()?;
        // A late client sends several cells at once, and nft would count an offloaded batch as one packet.
        let settings =
            self.host.scratch.write("client.toml", format!("{}\noffload = false\n", self.shaper_table))?;
        let server = (BYSTANDER.parse::<IpAddr>()?, PORT).into();
        let mut command =
            self.router.enter(self.host.pacer.connect(server, &self.key).arg("--config").arg(settings));
        let mut client = self.host.pacer.dial(self.host.scratch, &mut command)?;
        let socket = self.router.open(|| UdpSocket::bind((ROUTER, 0)))?;
        socket.connect((VICTIM, PORT))?;

        let (start, mut frames) = (Instant::now(), 0);
        while start.elapsed() < time {
            let next = Instant::now() + self.epoch / BURSTS;
            for _ in 0..per_epoch / BURSTS {
                socket.send(&[CELL; CELL_SIZE])?;
                frames += 1;
            }
            sleep(next.saturating_duration_since(Instant::now()));
        }
        let per_epoch = u64::try_from(frames * self.epoch.as_micros() / start.elapsed().as_micros())?;
        client.process.stop()?;

        let (mut after, mut since) = (before, Instant::now());
        wait_until("the tap's queue to empty", || {
            let latest = self.cells()?;
            if std::mem::replace(&mut after, latest) != latest {
                since = Instant::now();
            }
            Ok(after.0 - before.0 == after.1 - before.1 || since.elapsed() > Duration::from_secs(3))
        })?;
        let sent = after.0 - before.0;
        let lost = sent.checked_sub(after.1 - before.1).context("more cells arrived than were sent")?;
        println!("   {per_epoch} frames an epoch at one tenant: the other lost {lost} of {sent} cells");
        Ok(Outcome { per_epoch, sent, lost })
    }
}
