//! What passes through the device, how fast, and what the wire shows of it.

use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, ensure};
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::path::{Bottleneck, Path};
use pacer_rig::rig::Rig;
use pacer_rig::stats::median;
use pacer_rig::wire::{CELL_SIZE, Direction, Packet};

use super::ends::{GATEWAYS, NETWORKS, connect, serve, steady_class};
use super::programs::{iperf, look_up, ping, rates};

/// In a much slower class, TCP's window is a few packets, and its rate erratic.
const SPACING_MICROS: u32 = 750;
/// A note covers the cells that come before its batch is prepared: from 0.32 ms before it is due to 0.01 ms after, as the
/// two shapers' epochs happen to fall. With this delay that is two, except for the rare note that leaves early.
pub(super) const SHAPER: &str = "spin = false\nack_delay = '1300us'";
/// What a cell of the default size carries.
const CELL_BITS: f64 = 1160.0 * 8.0;
/// Packets are counted in windows of this length. A busy machine disturbs some windows, and a leak most.
const WINDOW: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_millis(1200);
/// A flow that took all it could would hold seconds.
const MAX_BUSY_PING_MILLIS: f64 = 50.0;

/// The Mbit/s that a class's cells carry.
fn class_rate(spacing_micros: u32) -> f64 {
    CELL_BITS / f64::from(spacing_micros)
}

pub(super) fn idle_and_busy(rig: &mut Rig) -> Result<()> {
    let (server_host, client_host) = (&rig.link.server, &rig.link.client);
    let server = serve(rig, &steady_class(SPACING_MICROS), NETWORKS)?;
    let (_client, own) = connect(rig, "")?;
    for gateway in GATEWAYS {
        // It takes three fragments.
        ping(client_host, gateway, 2, 3000)?;
        look_up(rig, gateway)?;
    }
    let idle = watch_idle(rig)?;

    for (name, from, to, options) in [
        ("TCP down, IPv4", (server_host, GATEWAYS[0]), client_host, "--congestion cubic"),
        ("TCP up, IPv6", (client_host, own[1]), server_host, "--congestion cubic"),
        ("UDP down, at twice the rate", (server_host, GATEWAYS[0]), client_host, "--udp --bitrate 25M"),
    ] {
        let options = format!("{options} --time 3 --interval 0.2 --length 1400");
        let (busy, (report, pings)) =
            watch(rig, || iperf(rig, from, to, &options, || ping(client_host, GATEWAYS[0], 20, 56)))?;
        let (share, ping) = (median(rates(&report)?) / class_rate(SPACING_MICROS), median(pings));
        println!("   {name}: {:.0}% of the class's rate, and a ping takes {ping} ms", 100.0 * share);
        ensure!(share >= 0.8, "that is too slow");
        ensure!(ping <= MAX_BUSY_PING_MILLIS, "the queue is long");
        idle.compare(&busy)?;
    }
    println!("   idle and busy: {idle:?}");
    ensure!(server.count("/tun/packets/dropped_queue")? > 0, "the flood's drops were not counted");
    Ok(())
}

/// A lease shows when the device is in use, and the comparison must see that.
pub(super) fn control(rig: &mut Rig) -> Result<()> {
    let _server = serve(rig, &(steady_class(SPACING_MICROS) + "lease = '100ms'"), NETWORKS)?;
    let (client, _) = connect(rig, "")?;
    let idle = watch_idle(rig)?;
    let (busy, _) = watch(rig, || ping(&rig.link.client, GATEWAYS[0], 24, 56))?;
    ensure!(idle.compare(&busy).is_err(), "{idle:?} passes for {busy:?}");
    ensure!(client.count("/ledger/lease_renewal/count")? > 0, "the ledger has no lease");
    ensure!(client.process.log()?.contains("this class has a lease"), "the user was not warned");
    Ok(())
}

/// What an observer sees in a typical window, up and down.
#[derive(Debug)]
struct View {
    cells: [usize; 2],
    notes: [usize; 2],
}

impl View {
    fn compare(&self, other: &Self) -> Result<()> {
        let is_near = |a: [usize; 2], b: [usize; 2], percent| {
            a.into_iter().zip(b).all(|(a, b)| 100 * a.abs_diff(b) <= percent * a.max(b))
        };
        let is_same = is_near(self.cells, other.cells, 2) && is_near(self.notes, other.notes, 5);
        ensure!(is_same, "the wire differs: {self:?} and {other:?}");
        Ok(())
    }
}

fn watch_idle(rig: &Rig) -> Result<View> {
    let wait = || {
        thread::sleep(IDLE);
        Ok(())
    };
    Ok(watch(rig, wait)?.0)
}

/// Captures the link during `action`. Fails if any packet is neither a cell nor a note.
fn watch<T>(rig: &Rig, action: impl FnOnce() -> Result<T>) -> Result<(View, T)> {
    let capture = rig.capture()?;
    let start = UNIX_EPOCH.elapsed()?;
    let result = action()?;
    let windows = u32::try_from((UNIX_EPOCH.elapsed()? - start).as_millis() / WINDOW.as_millis())?;
    let packets = capture.finish()?;
    for packet in &packets {
        let size = packet.payload.len();
        ensure!(
            size == CELL_SIZE || packet.is_note(),
            "a packet of {size} bytes went {:?}",
            packet.direction
        );
    }
    let typical = |is_note| {
        [Direction::Up, Direction::Down].map(|direction| {
            median((0..windows).map(|index| {
                let window = start + WINDOW * index..start + WINDOW * (index + 1);
                let is_counted =
                    |packet: &&Packet| (packet.direction, packet.is_note()) == (direction, is_note);
                packets.iter().filter(is_counted).filter(|packet| window.contains(&packet.at)).count()
            }))
        })
    };
    Ok((View { cells: typical(false), notes: typical(true) }, result))
}

/// Prints the rate of a download beside what the cells that arrived could carry, and the round trip of pings.
pub fn bench(pacer: &Pacer) -> Result<()> {
    const SPACING_MICROS: u32 = 464;
    let class = steady_class(SPACING_MICROS) + "up_spacing = '2ms'";
    let far = Path::clean(Duration::from_millis(60));
    let narrow = Path { bottleneck: Some(Bottleneck::new(5, 100)), ..far };
    println!("Through a TUN device and a class of {} Mbit/s; pings in ms", class_rate(SPACING_MICROS));
    println!("  Path                        Load     Mbit/s   Cells  Idle ping  Busy ping  Busy, 95%");
    for path in [Path::default(), far, Path { loss: 0.01, ..far }, narrow] {
        Rig::on(Link::over(path)?, pacer, |rig| {
            rig.set_shaper_settings("spin = false");
            let (server_host, client_host) = (&rig.link.server, &rig.link.client);
            let (_server, (client, _)) = (serve(rig, &class, NETWORKS)?, connect(rig, "")?);
            let idle = median(ping(client_host, GATEWAYS[0], 60, 56)?);
            let meanwhile = || {
                let cells = || client.count("/traffic/cells_received");
                let (before, start) = (cells()?, Instant::now());
                let pings = ping(client_host, GATEWAYS[0], 280, 56)?;
                Ok((pings, (cells()? - before) as f64 * CELL_BITS / start.elapsed().as_micros() as f64))
            };
            for (load, options) in [("CUBIC", "--congestion cubic"), ("UDP", "--udp --bitrate 40M")] {
                let (from, options) = ((server_host, GATEWAYS[0]), format!("{options} --time 15"));
                let (report, (pings, cells)) = iperf(rig, from, client_host, &options, meanwhile)?;
                let rates = rates(&report)?;
                let rate = rates.iter().sum::<f64>() / rates.len() as f64;
                let (usual, high) = (pings[pings.len() / 2], pings[pings.len() * 95 / 100]);
                println!("  {path:<28}{load:<7}{rate:>8.1}{cells:>8.1}{idle:>11.1}{usual:>11.1}{high:>11.1}");
            }
            Ok(())
        })?;
    }
    Ok(())
}
