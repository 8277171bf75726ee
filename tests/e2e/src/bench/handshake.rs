//! What credentials cost a server: its memory as they come and go, and a real client's wait during a flood of hellos.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use pacer_abi::{ClientKey, ClientName, ServerKey};
use pacer_config::key;
use pacer_engine::HANDSHAKE_SIZE;
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::cpu_time;
use pacer_rig::rig::Rig;

use crate::load::resident_mb;
use crate::visitors::{CLASS, Visitors, use_server_key};

const CREDENTIALS: usize = 100_000;
const RATE: f64 = 50_000.0;
const DIALS: usize = 200;
const FLOODER: &str = "192.0.2.3";
/// Where a hello has its MAC, and then its cookie.
const MAC_AT: usize = 253;

/// What the sender of a flood knows and does.
#[derive(Clone, Copy, PartialEq)]
enum Flood {
    None,
    Stranger,
    /// It has the server's public key, as every client does.
    Insider,
    /// It also returns the cookies that it is sent.
    Persistent,
}

/// Measures, and prints the figures.
pub fn run(pacer: &Pacer) -> Result<()> {
    Rig::with(pacer, |rig| {
        let (server_key, origin) = (use_server_key(rig)?, rig.origin()?);
        let server = rig.serve(origin.local_addr()?, CLASS)?;
        let (pids, mut visitors) = ([server.process.id(), server.shaper_pid()?], Visitors::new(rig)?);
        let credential = |number: usize| -> ClientKey {
            key::issue(&server_key, ClientName::new(&format!("user{number}")).expect("a valid name"), None)
                .into()
        };

        println!("The slowest of {DIALS} dials, during a flood of bad hellos from another address");
        rig.link.client.ip(&format!("address add {FLOODER}/32 dev {}", Link::DEVICE))?;
        for (name, kind) in [
            ("no flood", Flood::None),
            ("a stranger's", Flood::Stranger),
            ("with valid MACs", Flood::Insider),
            ("with cookies too", Flood::Persistent),
        ] {
            let (socket, stop) =
                (rig.link.client.open(|| UdpSocket::bind((FLOODER, 0)))?, AtomicBool::new(false));
            socket.connect(rig.address)?;
            let (start, before) = (Instant::now(), cpu_time(pids[1])?);
            let (slowest, sent) = thread::scope(|scope| {
                let flood = scope.spawn(|| flood(&socket, kind, &server_key, &stop));
                let slowest = visitors.visit((0..DIALS).map(credential), 1);
                stop.store(true, Relaxed);
                anyhow::Ok((slowest?, flood.join().map_err(|_| anyhow!("the flood panicked"))??))
            })?;
            let seconds = start.elapsed().as_secs_f64();
            let (rate, share) =
                (sent as f64 / seconds, 100.0 * (cpu_time(pids[1])? - before).as_secs_f64() / seconds);
            println!(
                "  {name:18}{rate:6.0} a second {slowest:8.0?}   the shaper takes {share:.0}% of a core"
            );
        }

        println!("The server's memory, as each of {CREDENTIALS} credentials is issued and starts a tunnel");
        let start = Instant::now();
        for done in (0..CREDENTIALS).step_by(CREDENTIALS / 5) {
            visitors.visit((done..done + CREDENTIALS / 5).map(credential), 64)?;
            let memory = pids.iter().map(|&pid| resident_mb(pid)).sum::<Result<f64>>()?;
            println!("  {:7} after {:5.1?}: {memory:.1} MB", done + CREDENTIALS / 5, start.elapsed());
        }
        server.wait_for_count("/traffic/tunnels", CREDENTIALS as u64).map(drop)
    })
}

/// Sends hellos of random bytes until `stop`, and returns how many.
fn flood(socket: &UdpSocket, kind: Flood, server_key: &ServerKey, stop: &AtomicBool) -> Result<usize> {
    let mut rng = fastrand::Rng::with_seed(1);
    let hello = |_| {
        let mut bytes = [0; HANDSHAKE_SIZE];
        bytes[..2].copy_from_slice(&[0x11, 2]);
        rng.fill(&mut bytes[4..MAC_AT + 16]);
        if kind != Flood::Stranger {
            let mac = pacer_credential::mac(&server_key.public, &[b"pacer hello", &bytes[..MAC_AT]]);
            bytes[MAC_AT..][..16].copy_from_slice(&mac[..16]);
        }
        bytes
    };
    let mut hellos: Vec<_> = (0..4096).map(hello).collect();
    hellos.sort_by(|a, b| a[MAC_AT..].cmp(&b[MAC_AT..]));
    socket.set_nonblocking(true)?;
    let (start, mut sent, mut reply) = (Instant::now(), 0, [0; 36]);
    while kind != Flood::None && !stop.load(Relaxed) {
        while (sent as f64) < RATE * start.elapsed().as_secs_f64() && !stop.load(Relaxed) {
            sent += usize::from(socket.send(&hellos[sent % hellos.len()]).is_ok());
        }
        while kind == Flood::Persistent && socket.recv(&mut reply).is_ok() {
            let at = hellos.binary_search_by(|hello| hello[MAC_AT..][..16].cmp(&reply[4..20])).ok();
            hellos[at.context("a cookie for no hello")?][MAC_AT + 16..][..16].copy_from_slice(&reply[20..]);
        }
        thread::sleep(Duration::from_micros(200));
    }
    Ok(sent)
}
