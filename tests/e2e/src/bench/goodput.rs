//! One iperf3 download through Pacer and through GotaTun, a WireGuard in user space, over the same link.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::{self, Command};

use anyhow::{Context, Result, ensure};
use pacer_build::cache;
use pacer_build::tools::WG;
use pacer_rig::iperf;
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::{CommandExt, Process};
use pacer_rig::rig::Rig;
use pacer_rig::stats::Spread;
use serde_json::Value;

const GOTATUN_VERSION: &str = "0.10.2";
const SECONDS: u32 = 5;
const IPERF_PORT: u16 = 5201;
const WIREGUARD_PORT: u16 = 51820;

/// GotaTun's packets fill the link's 1,500 bytes: less IPv4 and UDP, and WireGuard's own 32 bytes.
const WIREGUARD_MTU: usize = 1500 - 28 - 32;
/// With its Ethernet header.
const LARGEST_FRAME: u64 = 1514;

/// Pacer's goodput divided by GotaTun's, in each round.
pub struct Ratios {
    /// Over veth as it comes, which passes a batch of datagrams across whole.
    pub with_offloads: Spread,
    /// With each frame sent and received by itself.
    pub without_offloads: Spread,
}

/// A link, and the steady class that Pacer uses on it. Every other setting has its default.
struct Setup {
    has_offloads: bool,
    spacing: &'static str,
}

// Each spacing is about the shortest that two cores can fill. A shorter one spends their time on dummies.
const WITH_OFFLOADS: Setup = Setup { has_offloads: true, spacing: "2us" };
const WITHOUT_OFFLOADS: Setup = Setup { has_offloads: false, spacing: "4us" };

/// Measures, and prints the figures.
pub fn run(pacer: &Pacer, rounds: u32) -> Result<Ratios> {
    let gotatun = cache::cargo_tool("gotatun-cli", GOTATUN_VERSION, "gotatun")?;
    println!(
        "iperf3 goodput over veth, MTU 1500: median (range) of {rounds} alternating runs of {SECONDS} s"
    );
    let peer = format!("GotaTun {GOTATUN_VERSION}, Gbit/s");
    println!("  {:10}{:10}{:22}{peer:26}ratio", "offloads", "spacing", "Pacer, Gbit/s");
    Ok(Ratios {
        with_offloads: WITH_OFFLOADS.compare(pacer, &gotatun, rounds)?,
        without_offloads: WITHOUT_OFFLOADS.compare(pacer, &gotatun, rounds)?,
    })
}

impl Setup {
    /// Prints one row, and returns its ratios.
    fn compare(&self, pacer: &Pacer, gotatun: &Path, rounds: u32) -> Result<Spread> {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            ours.push(self.on_new_link(pacer, |rig| through_pacer(rig, self.spacing))?);
            theirs.push(self.on_new_link(pacer, |rig| through_gotatun(rig, gotatun))?);
        }
        let ratios: Spread = ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect();
        let offloads = if self.has_offloads { "on" } else { "off" };
        println!("  {offloads:10}{:10}{:22}{:26}{ratios}", self.spacing, Spread(ours), Spread(theirs));
        Ok(ratios)
    }

    fn on_new_link(&self, pacer: &Pacer, measure: impl FnOnce(&Rig) -> Result<f64>) -> Result<f64> {
        Rig::with(pacer, |rig| {
            if self.has_offloads {
                return measure(rig);
            }
            rig.link.disable_offloads()?;
            let rate = measure(rig)?;
            // A batch that crosses whole counts as one frame.
            let mean = rig.link.mean_frame_to_client()?;
            ensure!(
                mean <= LARGEST_FRAME,
                "the mean frame had {mean} bytes, so batches still cross the link"
            );
            Ok(rate)
        })
    }
}

fn through_pacer(rig: &Rig, spacing: &str) -> Result<f64> {
    let class = format!("[class.default]\nsteady = true\nspacing = \"{spacing}\"\nup_spacing = \"1ms\"\n");
    let _server = rig.serve((Ipv4Addr::LOCALHOST, IPERF_PORT).into(), &class)?;
    let client = rig.connect("default")?;
    rate(rig, client.address)
}

fn through_gotatun(rig: &Rig, gotatun: &Path) -> Result<f64> {
    let server = Peer::start(rig, gotatun, &rig.link.server, 1)?;
    let client = Peer::start(rig, gotatun, &rig.link.client, 2)?;
    server.trust(&client, (Link::CLIENT_V4, WIREGUARD_PORT).into())?;
    client.trust(&server, (Link::SERVER_V4, WIREGUARD_PORT).into())?;
    rate(rig, (server.address, IPERF_PORT).into())
}

/// Gigabits a second as the receiver counts them, after a first second that is left out.
fn rate(rig: &Rig, address: SocketAddr) -> Result<f64> {
    let _server = iperf::listen(rig, IPERF_PORT)?;
    let report = iperf::download(rig, address, SECONDS).args(["--omit", "1"]).read()?;
    let report: Value = serde_json::from_str(&report)?;
    let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(bits.with_context(|| format!("iperf3 gave no result: {}", report["error"]))? / 1e9)
}

/// One end of a GotaTun tunnel.
struct Peer<'a> {
    host: &'a Namespace,
    device: String,
    address: Ipv4Addr,
    public_key: String,
    _process: Process,
}

impl<'a> Peer<'a> {
    fn start(rig: &Rig, gotatun: &Path, host: &'a Namespace, number: u8) -> Result<Self> {
        // The control socket takes the device's name, in a directory that all namespaces share.
        let device = format!("wg{}-{number}", process::id());
        let mut command = host.enter(&Command::new(gotatun));
        command.args(["--foreground", "--disable-drop-privileges", "--verbosity", "error", &device]);
        let mut process = Process::spawn(rig.scratch, "gotatun", &mut command)?;

        let key = rig.scratch.write("wireguard.key", WG.command().arg("genkey").read()?)?;
        let public_key = WG.command().arg("pubkey").stdin(File::open(&key)?).read()?.trim().to_owned();
        let mut configure = host.enter(&WG.command());
        configure.args(["set", &device, "listen-port", &WIREGUARD_PORT.to_string(), "private-key"]).arg(&key);
        process.wait_for("GotaTun's control socket", |_| Ok(configure.read().ok()))?;

        let address = Ipv4Addr::new(198, 51, 100, number);
        host.ip(&format!("address add {address}/24 dev {device}"))?;
        host.ip(&format!("link set dev {device} mtu {WIREGUARD_MTU} up"))?;
        Ok(Self { host, device, address, public_key, _process: process })
    }

    fn trust(&self, other: &Peer, endpoint: SocketAddr) -> Result<()> {
        (self.host.enter(&WG.command()))
            .args(["set", &self.device, "peer", &other.public_key, "endpoint", &endpoint.to_string()])
            .args(["allowed-ips", &other.address.to_string()])
            .read()
            .map(drop)
    }
}

impl Drop for Peer<'_> {
    fn drop(&mut self) {
        // GotaTun leaves its control socket behind when it is stopped by a signal.
        let _ = fs::remove_file(format!("/var/run/wireguard/{}.sock", self.device));
    }
}
