//! A steady class that asks for more than the path has, beside a TCP flow of the kernel.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, SystemTime};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use pacer_build::tools::{ETHTOOL, IP, IPERF3, NSENTER, TC, TCPDUMP};
use pacer_rig::audit::Sampler;
use pacer_rig::iperf;
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::process::Process;
use pacer_rig::rig::Rig;
use serde_json::Value;

use super::row::{Leaks, Pair, Row};
use super::{Length, Service};

pub(super) const SERVICE: Service = Service {
    name: "fairness",
    claim: "a class backs off at a bottleneck, and a TCP flow gets through",
    tools: &[ETHTOOL, IP, IPERF3, NSENTER, TC, TCPDUMP],
    run,
};

const ROUND_TRIP: Duration = Duration::from_millis(20);
const BITS_PER_SECOND: u64 = 20_000_000;
/// Two and a half times the bottleneck's rate.
const CLASS: &str = "[class.default]\nsteady = true\nspacing = \"200us\"\nup_spacing = \"20ms\"\n";
const PORT: u16 = 5201;
const COMPETITOR_PORT: u16 = 5202;

fn run(pacer: &Pacer, length: Length) -> Result<Vec<Row>> {
    if length == Length::Short {
        return backs_off(pacer).map(|()| Vec::new());
    }
    println!(
        "   {} Mbit/s over {ROUND_TRIP:?}: each flow's goodput as a share of the link",
        BITS_PER_SECOND / 1_000_000
    );
    let (mut rows, mut unfair) = (Vec::new(), Vec::new());
    for competitor in ["cubic", "reno", "bbr"] {
        // Each has a link of its own.
        let [plain, shaped] = thread::scope(|scope| {
            [false, true]
                .map(|shaped| scope.spawn(move || share_bottleneck(pacer, shaped, competitor, 30)))
                .map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        });
        let (plain, shaped) = (plain?, shaped?);
        let [ours, theirs, cubic, other] =
            [shaped.ours, shaped.competitor, plain.ours, plain.competitor].map(|flow| 100.0 * flow.share());
        println!(
            "   Pacer {ours:.0}%, {competitor} {theirs:.0}%; with cubic in Pacer's place {cubic:.0}%, {other:.0}%"
        );
        // BBR does not take loss for congestion, so no flow that does can count on a share beside it.
        if competitor != "bbr" && ours.min(theirs) < 100.0 / 3.0 {
            unfair.push(competitor);
        }
        rows.push(Row {
            name: format!("1 MB at a bottleneck, beside {competitor}"),
            latency: Pair { plain: plain.ours.time_per_megabyte(), shaped: shaped.ours.time_per_megabyte() },
            bytes: Pair { plain: plain.megabyte_on_wire, shaped: shaped.megabyte_on_wire },
            leaks: shaped.leaks,
            audit: None,
        });
    }
    ensure!(unfair.is_empty(), "beside {}, a flow kept less than a third", unfair.join(" and "));
    Ok(rows)
}

/// Checks only that Pacer backs off. Shares take long to settle, so the simulator's tests check those.
fn backs_off(pacer: &Pacer) -> Result<()> {
    let Outcome { ours, competitor, loss, .. } = share_bottleneck(pacer, true, "reno", 4)?;
    let [ours, competitor] = [ours, competitor].map(Flow::share);
    println!(
        "   Pacer {:.0}%, reno {:.0}%; {:.1}% of cells lost",
        100.0 * ours,
        100.0 * competitor,
        100.0 * loss
    );
    ensure!(ours > 0.0 && competitor > 0.0, "a flow was starved");
    ensure!(loss > 0.0, "the link was no bottleneck");
    ensure!(
        loss < 0.2,
        "a class that ignored the bottleneck would lose 60% of its cells, and this is too near"
    );
    Ok(())
}

struct Outcome {
    ours: Flow,
    competitor: Flow,
    /// The bytes of our frames that crossed, both ways, for each megabyte delivered.
    megabyte_on_wire: u64,
    /// The share of cells that were lost.
    loss: f64,
    leaks: Leaks,
}

/// Two downloads at once: ours, through Pacer or else over cubic, and a competitor with this congestion control.
fn share_bottleneck(pacer: &Pacer, shaped: bool, competitor: &str, seconds: u32) -> Result<Outcome> {
    Rig::with(pacer, |rig| {
        rig.link = Link::long(ROUND_TRIP)?;
        rig.link.limit(BITS_PER_SECOND)?;
        let _servers = [iperf::listen(rig, PORT)?, iperf::listen(rig, COMPETITOR_PORT)?];
        let port = if shaped { rig.address.port() } else { PORT };
        let mut sampler = Sampler::start(rig.scratch, &rig.link.client, Link::DEVICE, port, Duration::ZERO)?;
        let mut ends = Vec::new();
        if shaped {
            ends = vec![rig.serve((Ipv4Addr::LOCALHOST, PORT).into(), CLASS)?, rig.connect("default")?];
        }
        let address = ends.last().map_or((Link::SERVER_V4, PORT).into(), |client| client.address);
        let downloads = [
            download(rig, address, "cubic", seconds)?,
            download(rig, (Link::SERVER_V4, COMPETITOR_PORT).into(), competitor, seconds)?,
        ];
        let [ours, competitor] = downloads.map(Flow::of);
        let (ours, competitor) = (ours?, competitor?);

        // A steady class sends before and after the download too.
        sampler.add("ours", ours.start..ours.start + ours.time, None);
        let megabyte_on_wire = sampler.finish()?.bytes * 1_000_000 / ours.bytes.max(1);
        let loss = match ends.first() {
            Some(server) => {
                server.count("/traffic/cells_lost")? as f64 / server.count("/traffic/cells_sent")? as f64
            }
            None => 0.0,
        };
        Ok(Outcome { ours, competitor, megabyte_on_wire, loss, leaks: Leaks::of(&ends)? })
    })
}

fn download(rig: &Rig, from: SocketAddr, congestion: &str, seconds: u32) -> Result<Process> {
    Process::spawn(
        rig.scratch,
        "iperf3",
        iperf::download(rig, from, seconds).args(["--congestion", congestion]),
    )
}

/// A download, as its receiver counted it.
#[derive(Clone, Copy)]
struct Flow {
    start: SystemTime,
    time: Duration,
    bytes: u64,
}

impl Flow {
    fn of(mut download: Process) -> Result<Self> {
        download.wait()?;
        let report: Value = serde_json::from_str(&download.log()?).context("iperf3 printed no JSON")?;
        let sum = &report["end"]["sum_received"];
        let fields = [&report["start"]["timestamp"]["timesecs"], &sum["seconds"], &sum["bytes"]];
        let (start, seconds, bytes) = serde_json::from_value(fields.into_iter().cloned().collect())
            .with_context(|| format!("iperf3 gave no result: {}", report["error"]))?;
        let start = SystemTime::UNIX_EPOCH + Duration::from_secs(start);
        Ok(Self { start, time: Duration::try_from_secs_f64(seconds)?, bytes })
    }

    fn share(self) -> f64 {
        8.0 * self.bytes as f64 / self.time.as_secs_f64() / BITS_PER_SECOND as f64
    }

    fn time_per_megabyte(self) -> Duration {
        self.time.mul_f64(1e6 / self.bytes.max(1) as f64)
    }
}
