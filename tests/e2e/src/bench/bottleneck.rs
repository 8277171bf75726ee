//! Appendix A of the Pacer paper: a neighbour that shares only a link with a video server names the video, from the
//! times of its own packets.
//!
//! The neighbour has the lower priority and always has packets queued, so it gets just the capacity that the server
//! leaves. Time runs faster than in the paper, whose 1,500 streams last for days.

use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use pacer_build::tools::{PYTHON, TC};
use pacer_build::workspace;
use pacer_rig::audit::shuffled;
use pacer_rig::http::{self, Page};
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::CommandExt;
use pacer_rig::rig::Rig;

const CLASSIFIER: &str = "tests/e2e/src/bench/classifier.py";

const VIDEOS: usize = 10;
const SEGMENTS: u32 = 6;
const SEGMENT_BYTES: std::ops::Range<usize> = 20_000..200_000;
const SEGMENT_PERIOD: Duration = Duration::from_millis(100);
/// The neighbour counts its packets in windows of this length.
const WINDOW: Duration = Duration::from_millis(5);
const LINK_RATE: &str = "50mbit";
const NEIGHBOUR_PORT: u16 = 9;
/// It holds the largest segment, at two thirds of the link's rate.
const CLASS: &str =
    "[class.default]\nrequest_cells = 1\ndelay = \"15ms\"\nspacing = \"300us\"\ncells = 175\n";

/// Streams each video this often, without Pacer and through it, and prints how well the neighbour names them.
pub fn run(pacer: &Pacer, streams: usize) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut segment =
        |video, number| Page::new(format!("/{video}/{number}").leak(), random.usize(SEGMENT_BYTES), 0);
    let videos: Vec<Vec<_>> =
        (0..VIDEOS).map(|video| (0..SEGMENTS).map(|number| segment(video, number)).collect()).collect();

    println!("A neighbour on a shared link names one of {VIDEOS} videos, from {streams} streams of each");
    let [plain, shaped] = Rig::with(pacer, |rig| {
        share_link(&rig.link)?;
        let site = http::serve(
            rig.link.server.open(|| std::net::TcpListener::bind((Link::SERVER_V4, 80)))?,
            &videos.concat(),
        )?;
        let plain = classify(rig, "Unshaped", &observe(rig, site.address, &videos, streams)?)?;
        let (_server, client) = (rig.serve(site.address, CLASS)?, rig.connect("default")?);
        Ok([plain, classify(rig, "Through Pacer", &observe(rig, client.address, &videos, streams)?)?])
    })?;
    ensure!(plain.accuracy > 0.9, "the neighbour should name over 90% of the unshaped videos");
    ensure!(shaped.accuracy <= shaped.chance_limit, "the neighbour beats chance through Pacer");
    Ok(())
}

/// Gives the server's end of the link one rate, of which the neighbour gets what is left.
fn share_link(link: &Link) -> Result<()> {
    link.disable_offloads()?;
    let device = Link::DEVICE;
    // The buckets hold 2 ms, to keep the rate when the kernel's timer is late.
    let class = |id, parent, rate, priority| {
        format!(
            "class add dev {device} parent {parent} classid {id} htb rate {rate} ceil {LINK_RATE} burst 12k cburst 12k quantum 1514 prio {priority}"
        )
    };
    let commands = [
        format!("qdisc add dev {device} root handle 1: htb default 2"),
        class("1:1", "1:", LINK_RATE, 0),
        class("1:2", "1:1", "49mbit", 0),
        // A socket whose priority is a class's id sends in that class.
        class("1:3", "1:1", "100kbit", 1),
    ];
    commands
        .iter()
        .try_for_each(|command| link.server.enter(&TC.command()).args(command.split(' ')).read().map(drop))
}

/// For each stream, its video and how many of the neighbour's packets arrived in each window.
fn observe(
    rig: &Rig,
    site: SocketAddr,
    videos: &[Vec<Page>],
    streams: usize,
) -> Result<Vec<(usize, Vec<usize>)>> {
    let sink = rig.link.client.open(|| UdpSocket::bind((Link::CLIENT_V4, NEIGHBOUR_PORT)))?;
    let source = rig.link.server.open(|| UdpSocket::bind((Link::SERVER_V4, 0)))?;
    source.connect(sink.local_addr()?)?;
    socket2::SockRef::from(&source).set_priority(0x1_0003)?;
    sink.set_read_timeout(Some(Duration::from_secs(1)))?;

    let done = AtomicBool::new(false);
    let (starts, arrivals) = thread::scope(|scope| {
        // A send waits while the socket's buffer is full of packets that are still queued.
        scope.spawn(|| while source.send(&[0; 1000]).is_ok_and(|_| !done.load(Relaxed)) {});
        let arrivals = scope.spawn(|| {
            std::iter::from_fn(|| sink.recv(&mut [0]).ok().map(|_| Instant::now())).collect::<Vec<_>>()
        });
        let order: Vec<_> = (0..VIDEOS).collect();
        let starts = rig.link.client.open(|| {
            let stream = |&video: &usize| {
                play(site, &videos[video]).map(|start| (video, start)).map_err(io::Error::other)
            };
            shuffled(&order, streams).into_iter().map(stream).collect::<io::Result<Vec<_>>>()
        });
        done.store(true, Relaxed);
        (starts, arrivals.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause)))
    });
    let windows = u32::try_from((SEGMENT_PERIOD * SEGMENTS).as_nanos() / WINDOW.as_nanos())?;
    let before = |time: Instant| arrivals.partition_point(|&arrival| arrival < time);
    let counts = |start: Instant| {
        (0..windows).map(|at| before(start + WINDOW * (at + 1)) - before(start + WINDOW * at)).collect()
    };
    Ok(starts?.into_iter().map(|(video, start)| (video, counts(start))).collect())
}

/// Fetches a video's segments at the player's pace, and returns when it began.
fn play(site: SocketAddr, segments: &[Page]) -> Result<Instant> {
    let start = Instant::now();
    for (segment, number) in segments.iter().zip(1..) {
        // A response that a stall made late is reset, and a player asks again.
        let fetch = || segment.fetch(TcpStream::connect(site)?);
        fetch().or_else(|_| fetch())?;
        thread::sleep((SEGMENT_PERIOD * number).saturating_sub(start.elapsed()));
    }
    Ok(start)
}

struct Score {
    accuracy: f64,
    /// Guessing does better than this about one time in 200.
    chance_limit: f64,
}

/// Fails unless Debian's Python has PyTorch.
pub fn require_classifier() -> Result<()> {
    let found = PYTHON.command().args(["-c", "import torch"]).read();
    found.map(drop).context("the classifier needs PyTorch. On Debian: apt-get install python3-torch")
}

/// Has the paper's network learn the series.
fn classify(rig: &Rig, name: &str, series: &[(usize, Vec<usize>)]) -> Result<Score> {
    let file = rig.scratch.write("series.json", serde_json::to_vec(series)?)?;
    let result = PYTHON.command().arg(workspace::root().join(CLASSIFIER)).arg(file).read()?;
    let (right, tested): (f64, f64) = serde_json::from_str(&result)?;
    let (accuracy, chance) = (right / tested, 1.0 / VIDEOS as f64);
    println!(
        "  {name:<16}{:.1}% of {tested} streams that it had not seen; chance is {:.0}%",
        100.0 * accuracy,
        100.0 * chance
    );
    Ok(Score { accuracy, chance_limit: chance + 3.0 * (chance * (1.0 - chance) / tested).sqrt() })
}
