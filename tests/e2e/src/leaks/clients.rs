//! What a client's habits show: it polls a fixed time after each answer, or asks again at once.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use pacer_rig::audit::shuffled;
use pacer_rig::curl;
use pacer_rig::http::Page;
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::pacer::Endpoint;
use pacer_rig::process::{CommandExt, wait_until};
use pacer_rig::rig::Rig;
use pacer_rig::stats::{median, shift};
use pacer_rig::tcp::{self, Server};
use pacer_rig::wire::{Direction, Packet};

const MILLI: Duration = Duration::from_millis(1);

const CLASSES: &str = "
[class.default]
steady = true
spacing = \"1ms\"
up_spacing = \"2ms\"
lease = \"80ms\"

[class.exchange]
request_cells = 1
delay = \"40ms\"
spacing = \"1ms\"
cells = 1
";
/// The client's pause after each answer, in which the lease lapses.
const POLL: Duration = Duration::from_millis(120);

/// A server that works for as many milliseconds as each byte says, and echoes it. After a byte of 255 it closes later.
fn slow_echo(rig: &Rig) -> Result<Server> {
    Server::start(rig.origin()?, |mut stream| {
        let mut byte = [0];
        while stream.read(&mut byte)? == 1 && byte != [u8::MAX] {
            thread::sleep(MILLI * byte[0].into());
            stream.write_all(&byte)?;
        }
        thread::sleep(2 * POLL);
        Ok(())
    })
}

fn ask(mut stream: &TcpStream, work: u8) -> Result<()> {
    stream.write_all(&[work])?;
    Ok(stream.read_exact(&mut [0])?)
}

fn cells(packets: &[Packet], direction: Direction) -> impl Iterator<Item = Duration> {
    packets
        .iter()
        .filter(move |packet| packet.direction == direction && !packet.is_note())
        .map(|packet| packet.at)
}

pub(super) fn polling(rig: &mut Rig) -> Result<()> {
    // The second is the control, and the third the secret.
    const WORK: [u8; 3] = [0, 0, 30];
    let origin = slow_echo(rig)?;
    let _server = rig.serve(origin.address, CLASSES)?;
    let mut shifts = Vec::new();
    for flags in [&[][..], &["--lease-grid", "200ms"]] {
        let mut connect = rig.link.client.enter(&rig.pacer.connect(rig.address, &rig.key));
        let (client, capture) = (rig.pacer.dial(rig.scratch, connect.args(flags))?, rig.capture()?);
        let (stream, order) = (tcp::prepare(rig.open(&client)?)?, shuffled(&[0, 1, 2], 5));
        for &arm in order.iter().copied().chain(&[0]) {
            ask(&stream, WORK[arm])?;
            thread::sleep(POLL);
        }
        let times: Vec<_> = cells(&capture.finish()?, Direction::Up).collect();
        let starts: Vec<_> = times.chunk_by(|&a, &b| b - a < 25 * MILLI).map(|lease| lease[0]).collect();
        ensure!(starts.len() == order.len() + 1, "{} polls took {} leases", order.len() + 1, starts.len());
        let period = |arm| {
            median(
                starts
                    .windows(2)
                    .zip(&order)
                    .filter(|(_, of)| ***of == arm)
                    .map(|(pair, _)| pair[1] - pair[0]),
            )
        };
        let [control, secret] = [1, 2].map(|arm| period(arm).abs_diff(period(0)));
        println!(
            "   {flags:?}: the next lease moves by {control:.1?} for the same work, and by {secret:.1?} for 30 ms more"
        );
        client.wait_for_count("/ledger/lease_renewal/count", order.len() as u64)?;
        shifts.push((control, secret));
    }
    ensure!(shifts[0].1 > 20 * MILLI, "this observer cannot see the server's time even without a grid");
    ensure!(shifts[1].1 < shifts[1].0 + 2 * MILLI, "the server's time shows through the grid");
    Ok(())
}

pub(super) fn reported(rig: &mut Rig) -> Result<()> {
    let origin = slow_echo(rig)?;
    let server = rig.serve(origin.address, CLASSES)?;
    let (leased, exchanges) = (rig.connect("default")?, rig.connect("exchange")?);
    let count = |end: &Endpoint, kind: &str| end.count(&format!("/ledger/{kind}/count"));
    let expect = |client: &Endpoint, kind: &str| {
        client.wait_for_count(&format!("/ledger/{kind}/count"), 1)?;
        wait_until(&format!("the server's {kind}"), || Ok(count(&server, kind)? == count(client, kind)?))
    };

    let [mut idle, mut long] = [tcp::prepare(rig.open(&leased)?)?, tcp::prepare(rig.open(&exchanges)?)?];
    ask(&long, 0)?;
    idle.write_all(&[u8::MAX])?;
    ensure!(count(&server, "request_spill")? + count(&server, "late_close")? == 0, "the control was charged");
    ensure!(idle.read(&mut [0])? == 0, "the server should have closed");
    expect(&leased, "late_close")?;
    long.write_all(&[0; 2000])?;
    long.read_exact(&mut [0])?;
    expect(&exchanges, "request_spill")?;

    let verdict = server.status("/verdict/leaks")?.to_string();
    ensure!(verdict.contains("request_cells") && verdict.contains("late_close"), "the verdict is {verdict}");
    Ok(())
}

pub(super) fn eager(rig: &mut Rig) -> Result<()> {
    // The second is the control, and the third the secret.
    const PAGES: [Page; 3] =
        [Page::new("/small", 1000, 0), Page::new("/alike", 1000, 0), Page::new("/large", 450_000, 0)];
    let class = "[class.default]\nrequest_cells = 1\ndelay = \"30ms\"\nspacing = \"50us\"\ncells = 400\n";
    let _nginx = Nginx::start(rig.scratch, &rig.link.server, &PAGES)?;
    let (_server, client) = (rig.serve(Scheme::Http.address(), class)?, rig.connect("default")?);
    let (capture, mut fetches) = (rig.capture()?, Vec::new());
    for page in shuffled(&PAGES, 30) {
        let urls = [page.path, PAGES[0].path].map(|path| format!("http://{}{path}", client.address));
        fetches.push((page.path, SystemTime::UNIX_EPOCH.elapsed()?));
        rig.link.client.enter(curl::command().args(urls)).read()?;
    }
    let packets = capture.finish()?;
    let pause = |&(_, start): &(_, Duration)| {
        let second_request = cells(&packets, Direction::Up).filter(|&at| at > start).nth(1)?;
        let answered = cells(&packets, Direction::Down).take_while(|&at| at < second_request).last()?;
        Some((second_request - answered).as_secs_f64() * 1e6)
    };
    let pauses = |page: &Page| {
        fetches.iter().filter(|fetch| fetch.0 == page.path).map(pause).collect::<Option<Vec<_>>>()
    };
    let [small, alike, large] = PAGES.each_ref().map(|page| pauses(page).context("a request is missing"));
    let small = small?;
    let (control, secret) = (shift(&small, &alike?), shift(&small, &large?));
    println!(
        "   the second request follows 1 kB after {:.0} µs, another 1 kB {control:+.0} µs from that, and 450 kB {secret:+.0} µs",
        median(small)
    );
    // Both ends send on grids of this period, at any offset from each other.
    let epoch_micros = 250.0;
    ensure!(secret.abs() < control.abs() + epoch_micros / 2.0, "the pause shows the answer's size");
    Ok(())
}
