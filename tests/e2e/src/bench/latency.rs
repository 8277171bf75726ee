//! The time that a request takes beyond the round trip and its class's own schedule.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::rig::Rig;
use pacer_rig::stats::{Spread, median};
use pacer_rig::tcp::{self, Server};

const CLASS: &str = "[class.default]\nrequest_delay = \"10ms\"\nrequest_cells = 1\ndelay = \"10ms\"\nspacing = \"250us\"\ncells = 9\n";
/// From the write to the last slot of the response.
const SCHEDULE: Duration = Duration::from_millis(10 + 10 + 2);
const REQUESTS: usize = 100;

/// Measures, and prints the figures.
pub fn run(pacer: &Pacer, rounds: u32) -> Result<()> {
    println!(
        "Latency beyond the round trip and the schedule, in us: median (range) of {rounds} medians of {REQUESTS} \
         requests"
    );
    for (name, shaper) in [("default settings", ""), ("a 120 us epoch", "epoch = \"120us\"")] {
        // Each round has shapers of its own, since the offset between their boundaries is drawn when they start.
        let added = (0..rounds).map(|_| Rig::with(pacer, |rig| added(rig, shaper)));
        println!("  {name:<20}{:.0}", added.collect::<Result<Spread>>()?);
    }
    Ok(())
}

/// Microseconds, with these settings of both shapers.
fn added(rig: &mut Rig, shaper: &str) -> Result<f64> {
    rig.set_shaper_settings(shaper);
    let listener = rig.link.server.open(|| TcpListener::bind(SocketAddr::new(Link::SERVER_V4, 0)))?;
    let echo = Server::echo(listener)?;
    let _server = rig.serve(echo.address, CLASS)?;
    let client = rig.connect("default")?;
    let plain = time(rig.link.client.open(|| TcpStream::connect(echo.address))?)?;
    let shaped = time(rig.open(&client)?)?;
    Ok((shaped.as_secs_f64() - (plain + SCHEDULE).as_secs_f64()) * 1e6)
}

/// The median time to an echo. The pauses are random, so that writes fall anywhere in an epoch.
fn time(stream: TcpStream) -> Result<Duration> {
    let (mut stream, mut random, mut bytes) = (tcp::prepare(stream)?, fastrand::Rng::with_seed(1), [0; 500]);
    let mut echo = |_| {
        thread::sleep(Duration::from_micros(random.u64(2000..3000)));
        let start = Instant::now();
        stream.write_all(&bytes)?;
        stream.read_exact(&mut bytes)?;
        Ok(start.elapsed())
    };
    Ok(median((0..REQUESTS).map(&mut echo).collect::<Result<Vec<_>>>()?))
}
