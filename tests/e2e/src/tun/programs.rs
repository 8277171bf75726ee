//! Real programs that use the tunnel.

use std::net::IpAddr;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use pacer_build::tools::{BUSYBOX, DNSMASQ, IPERF3, PING};
use pacer_rig::netns::Namespace;
use pacer_rig::process::{CommandExt, Process};
use pacer_rig::rig::Rig;
use serde_json::Value;

/// The round trips, in milliseconds and in ascending order, of pings that are 50 ms apart. It waits for `count` answers.
pub(super) fn ping(host: &Namespace, to: IpAddr, count: u32, bytes: u32) -> Result<Vec<f64>> {
    let options = format!("-n -i 0.05 -w 60 -c {count} -s {bytes} {to}");
    let output = host.enter(&PING.command()).args(options.split(' ')).read()?;
    let times = output.lines().filter_map(|line| line.split_once("time=")?.1.strip_suffix(" ms"));
    let mut times = times.map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    ensure!(times.len() >= count as usize, "pings went unanswered: {output}");
    times.sort_by(f64::total_cmp);
    Ok(times)
}

/// Has the client look a name up at a DNS server on the server's host, which listens at this address.
pub(super) fn look_up(rig: &Rig, server: IpAddr) -> Result<()> {
    const ANSWER: &str = "198.51.100.77";
    let options = format!(
        "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces --listen-address={server} \
         --host-record=pacer.test,{ANSWER}"
    );
    let mut command = rig.link.server.enter(&DNSMASQ.command());
    let mut dnsmasq = Process::spawn(rig.scratch, "dnsmasq", command.args(options.split(' ')))?;
    dnsmasq.wait_for_line("started")?;
    let mut query = rig.link.client.enter(&BUSYBOX.command());
    let output = query.args(["nslookup", "-type=a", "pacer.test", &server.to_string()]).read()?;
    ensure!(output.contains(ANSWER), "the answer is: {output}");
    Ok(())
}

/// Has iperf3 send from one host, at its address, to another, while `meanwhile` runs. Returns the receiver's report.
pub(super) fn iperf<T>(
    rig: &Rig,
    (from, address): (&Namespace, IpAddr),
    to: &Namespace,
    options: &str,
    meanwhile: impl FnOnce() -> Result<T>,
) -> Result<(Value, T)> {
    let mut command = from.enter(&IPERF3.command());
    let mut sender = Process::spawn(rig.scratch, "iperf3", command.args(["--server", "--forceflush"]))?;
    sender.wait_for_line("Server listening")?;
    let mut receiver = to.enter(&IPERF3.command());
    receiver.args(["--client", &address.to_string(), "--reverse", "--json"]).args(options.split(' '));
    thread::scope(|scope| {
        let report = scope.spawn(|| receiver.read());
        sender.wait_for_line("connected to")?;
        let result = meanwhile()?;
        let report = report.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        Ok((serde_json::from_str(&report)?, result))
    })
}

/// The Mbit/s that arrived in each interval of a report.
pub(super) fn rates(report: &Value) -> Result<Vec<f64>> {
    let intervals = report["intervals"].as_array().filter(|intervals| !intervals.is_empty());
    let rate = |interval: &Value| Some(interval["sum"]["bits_per_second"].as_f64()? / 1e6);
    intervals.and_then(|all| all.iter().map(rate).collect()).with_context(|| format!("iperf3 says {report}"))
}
