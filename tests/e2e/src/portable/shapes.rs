//! A client's secrets are its requests, so these vary them, and tcpdump watches what the client sends.

use std::io::{BufRead, BufReader, Read, Write};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pacer_rig::capture::Capture;
use pacer_rig::pacer::Endpoint;
use pacer_rig::rig::Rig;
use pacer_rig::shape::Shape;
use pacer_rig::tcp::{self, Server};
use pacer_rig::wire::{CELL_SIZE, Observer};

use super::laptop::Laptop;

const REQUEST_CELLS: usize = 20;
const RESPONSE_CELLS: usize = 4;
const ROUNDS: usize = 5;
/// A leak would be the 50 ms of the pause, or the 51 ms that a long request fills.
const TOLERANCE: Duration = Duration::from_millis(20);
/// The response is released only once all of its cells have arrived, so there is little to wait for after it.
const QUIET: Duration = Duration::from_millis(20);

/// One byte, a pause, and `length` more bytes with a newline after them.
#[derive(Clone, Copy)]
struct Request {
    pause: Duration,
    length: usize,
}

const SHORT: Request = Request { pause: Duration::ZERO, length: 0 };
const LATE: Request = Request { pause: Duration::from_millis(50), length: 2000 };
const LONG: Request = Request { pause: Duration::ZERO, length: 20_000 };

fn class(name: &str, request_spacing: &str) -> String {
    format!(
        "[class.{name}]\nrequest_delay = '100ms'\nrequest_cells = {REQUEST_CELLS}\nrequest_spacing = '{request_spacing}'\n\
         delay = '200ms'\nspacing = '1ms'\ncells = {RESPONSE_CELLS}\ngreeting_delay = '10s'\n"
    )
}

pub(super) fn requests(laptop: &Laptop) -> Result<()> {
    let rig = laptop.rig;
    let origin = Server::start(rig.origin()?, |stream| {
        let mut request = Vec::new();
        BufReader::new(&stream).read_until(b'\n', &mut request)?;
        write!(&stream, "{}", request.len())
    })?;
    let _server = rig.serve(origin.address, &(class("default", "3ms") + &class("wider", "6ms")))?;
    let capture = rig.capture()?;
    let [short, late, long] = shapes(rig, &capture, &laptop.connect("default")?, [SHORT, LATE, LONG])?;
    ensure!(short.up.len() == REQUEST_CELLS, "{} cells went up", short.up.len());
    let to_late = short.compare(&late, TOLERANCE).context("the short and the late request")?;
    let to_long = short.compare(&long, TOLERANCE).context("the short and the long request")?;
    println!("   {:?} cells, at the same times within {:.1?}", short.counts(), to_late.max(to_long));

    let [wider] = shapes(rig, &capture, &laptop.connect("wider")?, [SHORT])?;
    match short.compare(&wider, TOLERANCE) {
        Err(difference) if difference.to_string().starts_with("times differ") => {
            println!("   control: {difference}")
        }
        other => bail!("wider slots should be caught by their times, but the result is {other:?}"),
    }
    Ok(())
}

/// The typical shape of each request's exchange. Fails if any has a packet that is neither a cell nor a note. The requests
/// take turns, so that a busy spell falls on all alike.
fn shapes<const N: usize>(
    rig: &Rig,
    capture: &Capture,
    client: &Endpoint,
    requests: [Request; N],
) -> Result<[Shape; N]> {
    let mut runs = requests.map(|_| Vec::new());
    // The first exchange also opens the congestion window.
    capture.during(QUIET, || send(rig, client, SHORT))?;
    for _ in 0..ROUNDS {
        for (&request, runs) in requests.iter().zip(&mut runs) {
            let shape = Shape::of_cells(&capture.during(QUIET, || send(rig, client, request))?);
            ensure!(
                shape.up.iter().all(|packet| packet.size == CELL_SIZE),
                "not all are cells: {:?}",
                shape.up
            );
            runs.push(shape);
        }
    }
    Ok(runs.map(|runs| Shape::typical(&runs)))
}

fn send(rig: &Rig, client: &Endpoint, Request { pause, length }: Request) -> Result<()> {
    let (mut stream, mut answer) = (tcp::prepare(rig.open(client)?)?, String::new());
    stream.write_all(b"?")?;
    thread::sleep(pause);
    stream.write_all(format!("{:length$}\n", "").as_bytes())?;
    stream.read_to_string(&mut answer)?;
    ensure!(answer == (length + 2).to_string(), "the server counted {answer:?} bytes of {}", length + 2);
    Ok(())
}
