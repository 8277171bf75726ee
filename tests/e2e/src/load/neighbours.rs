//! What one client's requests meet with while other clients take all that they can.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::process::wait_until;
use pacer_rig::scratch::Scratch;

use super::traffic::{Load, Tally, request};
use super::{Server, default_class, resident_mb};
use crate::parts::Length;

/// For the others: one that opens a flow cheaply, and one in which a download is buffered.
const CLASSES: &str = "[class.tiny]\ndelay = '300ms'\nspacing = '1ms'\ncells = 1\n\
                       [class.bulk]\nsteady = true\nspacing = '200us'\nup_spacing = '1ms'\n";

/// Starts to take something from the server, and calls the last argument while it holds that.
type Case = fn(&Server<'_>, Length, &dyn Fn() -> Result<Tally>) -> Result<Tally>;

const CASES: [(&str, Case); 5] = [
    ("alone", |_, _, measure| measure()),
    ("beside idle connections", idle_connections),
    ("beside downloads", downloads),
    ("beside one client's flood", |server, length, measure| flood(server, length, 1, 2000, measure)),
    ("beside five that want every lane", |server, length, measure| flood(server, length, 5, 200, measure)),
];

pub(super) fn run(pacer: &Pacer, length: Length) -> Result<()> {
    let (mut alone, mut harmed) = (None, Vec::new());
    for (name, case) in CASES {
        let (tally, memory, refusals) = Scratch::with(|scratch| {
            let server = Server::start(pacer, scratch, &[default_class(length), CLASSES].concat(), 6)?;
            let memory = std::cell::Cell::new(0.0);
            let tally = case(&server, length, &|| {
                // It dials only now, since a full server must still admit it.
                let client = server.connect(0, "default")?;
                let until = Duration::from_secs(if length == Length::Full { 6 } else { 1 });
                let tally = Load { connections: 1, size: 400_000, warm_up: Duration::ZERO, until }
                    .run(client.address);
                memory.set(resident_mb(server.serve.process.id())?);
                tally
            })?;
            if tally.failed > 0 {
                println!("{}", server.serve.process.log()?);
            }
            let mut refusals = server.serve.status("/refusals")?.as_object().cloned().unwrap_or_default();
            refusals.retain(|_, count| count != 0);
            Ok((tally, memory.get(), serde_json::Value::from(refusals)))
        })?;
        let Tally { answered, failed, median, .. } = tally;
        println!(
            "   {name:<33} {answered} answered, {failed} failed, median {median:.0?}; serve {memory:.0} MB; refused {refusals}"
        );
        if answered == 0 || failed > 0 || length == Length::Full && median > 2 * *alone.get_or_insert(median)
        {
            harmed.push(name);
        }
    }
    ensure!(harmed.is_empty(), "a request failed, or the median doubled, {}", harmed.join(" and "));
    Ok(())
}

/// Connections that have each sent a request for `size` bytes, and reached the server.
fn open(server: &Server<'_>, client: &Endpoint, count: u64, size: usize) -> Result<Vec<TcpStream>> {
    let connect = |seed| {
        let mut stream = TcpStream::connect(client.address)?;
        stream.write_all(&request(seed, size))?;
        Ok(stream)
    };
    let streams = (0..count).map(connect).collect::<Result<_>>()?;
    wait_until("the flows", || Ok(server.serve.count("/counters/flows")? >= count))?;
    Ok(streams)
}

fn idle_connections(
    server: &Server<'_>,
    length: Length,
    measure: &dyn Fn() -> Result<Tally>,
) -> Result<Tally> {
    let client = server.connect_greedy(1, "tiny")?;
    let _streams = open(server, &client, if length == Length::Full { 4096 } else { 400 }, 0)?;
    measure()
}

/// Endless downloads that nobody reads.
fn downloads(server: &Server<'_>, length: Length, measure: &dyn Fn() -> Result<Tally>) -> Result<Tally> {
    let client = server.connect_greedy(1, "bulk")?;
    let _streams = open(server, &client, if length == Length::Full { 400 } else { 150 }, usize::MAX)?;
    measure()
}

/// Clients that keep so many requests each waiting. None of those may fail either.
fn flood(
    server: &Server<'_>,
    length: Length,
    clients: usize,
    connections: usize,
    measure: &dyn Fn() -> Result<Tally>,
) -> Result<Tally> {
    let (connections, seconds) =
        if length == Length::Full { (connections, 8) } else { (connections / 10, 3) };
    let load =
        Load { connections, size: 400_000, warm_up: Duration::ZERO, until: Duration::from_secs(seconds) };
    let clients =
        (1..=clients).map(|client| server.connect_greedy(client, "default")).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let floods: Vec<_> =
            clients.iter().map(|&Endpoint { address, .. }| scope.spawn(move || load.run(address))).collect();
        wait_until("the flood", || Ok(server.serve.count("/counters/flows")? >= 20))?;
        let tally = measure()?;
        for flood in floods {
            let Tally { answered, failed, .. } = flood.join().map_err(|_| anyhow!("a flood panicked"))??;
            ensure!(
                100 * failed < answered,
                "{failed} of a flood's own requests failed, and {answered} were answered"
            );
        }
        Ok(tally)
    })
}

/// The back end goes, and each of 100 idle connections must learn of it within a few heartbeats.
pub(super) fn closes(pacer: &Pacer, _: Length) -> Result<()> {
    const CONNECTIONS: u64 = 100;
    Scratch::with(|scratch| {
        let mut server = Server::start(pacer, scratch, CLASSES, 1)?;
        let client = server.connect(0, "tiny")?;
        let mut streams = open(&server, &client, CONNECTIONS, 1)?;
        streams.iter_mut().try_for_each(|stream| stream.read_exact(&mut [0]))?;
        // The notes that follow the exchanges must be over, or they would carry the closes.
        let notes = || server.serve.count("/traffic/notes_sent");
        wait_until("the tunnel to be idle", || {
            let before = notes()?;
            thread::sleep(Duration::from_millis(500));
            Ok(notes()? <= before + 1)
        })?;

        let (before, start) = (notes()?, Instant::now());
        server.backend = None;
        for stream in &mut streams {
            stream.set_read_timeout(Some(pacer_rig::process::TIMEOUT))?;
            ensure!(stream.read(&mut [0])? == 0, "an idle connection got bytes");
        }
        let notes = server.serve.count("/traffic/notes_sent")? - before;
        println!("   {CONNECTIONS} connections knew after {:.1?} and {notes} notes", start.elapsed());
        ensure!(notes <= 5, "the closes took {notes} heartbeats");
        Ok(())
    })
}
