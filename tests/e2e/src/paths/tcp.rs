//! The TCP carrier, on networks whose firewall drops UDP.

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pacer_build::tools::NFT;
use pacer_rig::audit::{Audit, PLANTED, Sampler, shuffled_with_plants};
use pacer_rig::http::Page;
use pacer_rig::netns::Link;
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::path::{Bottleneck, Path};
use pacer_rig::process::{CommandExt, wait_until};
use pacer_rig::rig::Rig;
use pacer_rig::stats::median;

use super::outages::CLASSES;
use super::traffic::{ask, back_end, connect, download, fetch, steady_class};
use super::{over, side_by_side};
use crate::parts::Length;

const PORT: u16 = 443;

const DROP_UDP: &str = "meta l4proto udp drop";
const RESET_TCP: &str = "tcp dport 443 reject with tcp reset";

/// Gives the server's host these rules for what comes from the link and, if `is_both_ways`, the client's too.
fn firewall(rig: &Rig, rules: &[&str], is_both_ways: bool) -> Result<()> {
    let mut script = String::from(
        "flush ruleset; add table inet wall; add chain inet wall in { type filter hook input priority 0; }",
    );
    script
        .extend(rules.iter().map(|rule| format!("; add rule inet wall in iifname {} {rule}", Link::DEVICE)));
    let hosts = [&rig.link.server, &rig.link.client];
    hosts[..=usize::from(is_both_ways)]
        .iter()
        .try_for_each(|host| host.enter(&NFT.command()).arg(&script).read().map(drop))
}

fn serve(rig: &Rig, origin: SocketAddr, classes: &str) -> Result<Endpoint> {
    let mut command = rig.server_command(origin, classes)?;
    rig.pacer.start(
        rig.scratch,
        "serve",
        command.args(["--tcp", &SocketAddr::new(rig.address.ip(), PORT).to_string()]),
    )
}

/// A client that may fall back, whose tunnel is up.
fn dial(rig: &Rig, class: &str) -> Result<Endpoint> {
    rig.pacer.dial(rig.scratch, rig.client_command(class)?.args(["--tcp", &PORT.to_string()]))
}

fn wait_for_carrier(client: &Endpoint, is_tcp: bool) -> Result<()> {
    wait_until(if is_tcp { "TCP" } else { "UDP" }, || Ok(client.status("/tcp/in_use")? == is_tcp))
}

/// UDP stops, TCP is reset, and UDP comes back.
pub(super) fn changes(rig: &mut Rig) -> Result<()> {
    let origin = back_end(rig)?;
    let server = serve(rig, origin.address, CLASSES)?;
    let mut client = dial(rig, "leased")?;
    let stream = connect(rig, client.address)?;
    ask(&stream, 1000)?;

    firewall(rig, &[DROP_UDP], true)?;
    let took = ask(&stream, 1000).context("when UDP stopped")?;
    println!("   the first answer after UDP stopped took {took:.2?}");
    wait_for_carrier(&client, true)?;

    firewall(rig, &[DROP_UDP, RESET_TCP], false)?;
    client.process.wait_for_line("refuses connections")?;
    firewall(rig, &[DROP_UDP], false)?;
    ask(&stream, 1000).context("after TCP was reset")?;

    firewall(rig, &[], true)?;
    wait_for_carrier(&client, false)?;
    wait_until("the client to close its connection", || Ok(client.status("/tcp/connections")? == 0))?;
    ask(&stream, 1000).context("when UDP came back")?;
    ensure!(server.count("/traffic/tunnels")? == 1, "the tunnel was replaced");
    Ok(())
}

/// The server's heartbeats still arrive, so UDP is never silent for long.
pub(super) fn one_way(rig: &mut Rig) -> Result<()> {
    let origin = back_end(rig)?;
    let _server = serve(rig, origin.address, CLASSES)?;
    let client = dial(rig, "default")?;
    let stream = connect(rig, client.address)?;
    ask(&stream, 1000)?;
    firewall(rig, &[DROP_UDP], false)?;
    println!("   the next answer took {:.2?}", ask(&stream, 1000)?);
    wait_for_carrier(&client, true)
}

/// They differ in size, and in how long their server works on them.
const PAGES: [Page; 4] = [
    Page::new("/small.html", 500, 0),
    Page::new("/large.html", 21_000, 0),
    Page::new("/slow-small.html", 500, 10),
    Page::new("/slow-large.html", 21_000, 10),
];

pub(super) fn audit(pacer: &Pacer, length: Length) -> Result<()> {
    if length == Length::Full {
        for busy_threads in [0, 2] {
            let audit = beside_busy_threads(busy_threads, || audit_once(pacer, 150, "40500us"))?;
            println!("   beside {busy_threads} busy threads: {audit}");
            audit.expect("the TCP carrier", "pass")?;
        }
        return Ok(());
    }
    // A clean capture fails about one audit in a hundred by chance, and a leak fails them all.
    let attempt = || {
        audit_once(pacer, 25, "80ms").and_then(|audit| {
            println!("   {audit}");
            audit.expect("the TCP carrier", "pass")
        })
    };
    attempt().or_else(|_| attempt()).or_else(|_| attempt())
}

fn beside_busy_threads<T>(count: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let outcome = work();
        is_done.store(true, Relaxed);
        outcome
    })
}

/// Fetches each page so many times. The control is a few fetches in a class whose delay is `planted`, in place of 40 ms.
fn audit_once(pacer: &Pacer, rounds: usize, planted: &str) -> Result<Audit> {
    Rig::with(pacer, |rig| {
        rig.link.disable_offloads()?;
        firewall(rig, &[DROP_UDP], true)?;
        let nginx = Nginx::start(rig.scratch, &rig.link.server, &PAGES)?;
        let class =
            |name, delay| format!("[class.{name}]\ndelay = '{delay}'\nspacing = '250us'\ncells = 20\n");
        let classes = class("default", "40ms") + &class(PLANTED, planted) + &class("patient", "800ms");
        let server = serve(rig, Scheme::Http.address(), &classes)?;

        let (start, patient) = (Instant::now(), dial(rig, "patient")?);
        println!("   the tunnel was up {:.2?} after its client started", start.elapsed());
        nginx.curl(&rig.link.client, Scheme::Http, patient.address, &PAGES[1])?;
        let client_address = format!("the tunnel with {}:", Link::CLIENT_V4);
        ensure!(
            server.process.log()?.contains(&client_address),
            "the server does not see its client's address"
        );
        drop(patient);

        let clients = [dial(rig, "default")?, dial(rig, PLANTED)?];
        let mut sampler =
            Sampler::start(rig.scratch, &rig.link.client, Link::DEVICE, PORT, Duration::from_millis(25))?;
        let (order, mut failures) = (shuffled_with_plants(&PAGES, rounds), 0);
        for &(page, is_planted) in &order {
            let label = if is_planted { PLANTED } else { &page.path[1..] };
            // A busy machine makes some answers late. That fails the fetch, and should change nothing on the wire.
            let fetch = || Ok(page.fetch(rig.open(&clients[usize::from(is_planted)])?).is_err());
            failures += usize::from(sampler.sample(label, fetch)?);
        }
        ensure!(2 * failures < order.len(), "{failures} of {} fetches failed", order.len());
        sampler.finish()?.audit_beside_plant(pacer, &PAGES.map(|page| &page.path[1..]))
    })
}

/// What a carrier makes of a path.
struct Speed {
    /// The median and the slowest of some fetches.
    fetches: [Duration; 2],
    megabits: f64,
}

/// The carrier's TCP has this congestion control. With none, UDP is not blocked.
fn measure(pacer: &Pacer, path: Path, congestion: Option<&str>) -> Result<Speed> {
    over(path, pacer, |rig| {
        if let Some(name) = congestion {
            firewall(rig, &[DROP_UDP], true)?;
            for host in [&rig.link.server, &rig.link.client] {
                host.ip(&format!("route replace 192.0.2.0/24 dev {} congctl {name}", Link::DEVICE))?;
            }
        }
        let origin = back_end(rig)?;
        let classes = steady_class(20) + "[class.page]\ndelay = '20ms'\nspacing = '200us'\ncells = 400\n";
        let _server = serve(rig, origin.address, &classes)?;
        let client = dial(rig, "page")?;
        // A fetch that a busy machine makes late is reset, which says nothing of the path.
        let times: Vec<_> =
            (0..12).filter_map(|_| fetch(rig, client.address, 100_000).ok()).take(9).collect();
        ensure!(times.len() == 9, "only {} of 12 fetches succeeded", times.len());
        let slowest = times.iter().copied().fold(Duration::ZERO, Duration::max);
        drop(client);
        let megabits = download(rig, dial(rig, "default")?.address, 4.0..14.0)?;
        Ok(Speed { fetches: [median(times), slowest], megabits })
    })
}

/// Prints the figures of the guide. It has no short version.
pub(super) fn speed(pacer: &Pacer, _: Length) -> Result<()> {
    let path = |round_trip, loss| Path {
        loss,
        bottleneck: Some(Bottleneck::new(60, 50)),
        ..Path::clean(Duration::from_millis(round_trip))
    };
    let narrow = Path { bottleneck: Some(Bottleneck::new(5, 100)), ..path(50, 0.0) };
    println!(
        "   by UDP, by TCP with BBR, and by TCP with CUBIC: median and slowest seconds for 100 kB, and steady Mbit/s"
    );
    for path in [
        path(20, 0.0),
        path(100, 0.0),
        narrow,
        Path::MOBILE,
        path(100, 0.01),
        path(20, 0.05),
        path(100, 0.05),
    ] {
        let mut row = format!("   | {path:<48} |");
        for speed in side_by_side(&[None, Some("bbr"), Some("cubic")], 3, |&name| measure(pacer, path, name))
        {
            let Speed { fetches, megabits } = speed.with_context(|| format!("over {path}"))?;
            let [median, slowest] = fetches.map(|time| time.as_secs_f64());
            row += &format!(" {median:.2} ({slowest:.2}) | {megabits:.1} |");
        }
        println!("{row}");
    }
    Ok(())
}
