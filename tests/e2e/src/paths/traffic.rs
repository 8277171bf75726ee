//! An origin with a chosen congestion control, and clients that check every byte.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::rig::Rig;
use pacer_rig::tcp::{self, Server};
use socket2::SockRef;

use crate::load::traffic::{request, response};

const SEED: u64 = 1;

/// Answers the requests of [`fetch`] and [`download`] at `address` on `host`.
pub(super) fn origin(host: &Namespace, address: SocketAddr, congestion: &str) -> Result<Server> {
    let listener = host.open(|| TcpListener::bind(address))?;
    let chosen = SockRef::from(&listener).set_tcp_congestion(congestion.as_bytes());
    chosen.with_context(|| format!("this kernel has no {congestion}; try `modprobe tcp_{congestion}`"))?;
    Server::start(listener, |mut stream| {
        stream.set_read_timeout(None)?;
        loop {
            let mut request = [[0; 8]; 2];
            stream.read_exact(request.as_flattened_mut())?;
            let mut left = usize::try_from(u64::from_be_bytes(request[1])).unwrap_or(usize::MAX);
            while left > 0 {
                stream.write_all(response(SEED, left))?;
                left -= response(SEED, left).len();
            }
        }
    })
}

/// One for Pacer to relay to.
pub(super) fn back_end(rig: &Rig) -> Result<Server> {
    origin(&rig.link.server, tcp::ANY_PORT, "reno")
}

/// One that the client reaches over plain TCP.
pub(super) fn plain(rig: &Rig, congestion: &str) -> Result<Server> {
    origin(&rig.link.server, (Link::SERVER_V4, 0).into(), congestion)
}

pub(super) fn connect(rig: &Rig, address: SocketAddr) -> Result<TcpStream> {
    rig.link.client.open(|| tcp::prepare(TcpStream::connect(address)?))
}

/// Asks for up to a mebibyte, and returns how long that took.
pub(super) fn ask(mut stream: &TcpStream, size: usize) -> Result<Duration> {
    let (start, mut answer) = (Instant::now(), vec![0; size]);
    stream.write_all(&request(SEED, size))?;
    stream.read_exact(&mut answer)?;
    ensure!(answer == response(SEED, size), "a response has a wrong byte");
    Ok(start.elapsed())
}

/// The same on a new connection, whose handshake counts.
pub(super) fn fetch(rig: &Rig, address: SocketAddr, size: usize) -> Result<Duration> {
    let start = Instant::now();
    ask(&connect(rig, address)?, size).map(|_| start.elapsed())
}

/// Downloads until the end of `seconds`, and returns the Mbit/s within them.
pub(super) fn download(rig: &Rig, address: SocketAddr, seconds: Range<f64>) -> Result<f64> {
    let (mut stream, start) = (connect(rig, address)?, Instant::now());
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    stream.write_all(&request(SEED, usize::MAX))?;
    let (mut expected, mut buffer, mut counted) = (&[][..], vec![0; 1 << 16], 0);
    while start.elapsed().as_secs_f64() < seconds.end {
        if expected.is_empty() {
            expected = response(SEED, usize::MAX);
        }
        let length = stream.read(&mut buffer[..expected.len().min(1 << 16)])?;
        ensure!(length > 0, "a download was cut short without an error");
        expected = expected.strip_prefix(&buffer[..length]).context("a download has a wrong byte")?;
        counted += if seconds.contains(&start.elapsed().as_secs_f64()) { length } else { 0 };
    }
    Ok(8e-6 * counted as f64 / (seconds.end - seconds.start))
}

/// A default class that sends so many Mbit/s of cells to the client.
pub(super) fn steady_class(megabits: u32) -> String {
    format!("[class.default]\nsteady = true\nspacing = '{}us'\nup_spacing = '20ms'\n", 10_000 / megabits)
}
