//! The VM on an Ethernet of its own, where Linux is the neighbour that checks its frames.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use pacer_build::tools::BUSYBOX;
use pacer_rig::http::Page;
use pacer_rig::netns::Namespace;
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::process::{self, CommandExt};
use pacer_rig::provider::{PORT, Provider};
use pacer_rig::qmp;
use pacer_rig::wire::CELL_SIZE;
use serde_json::json;

use super::{Host, STEADY_CLASS};

/// Many times the first congestion window.
const PAGE: Page = Page::new("/page", 128 << 10, 0);

/// For each family: the tenant's address, its router's, and one of the router's on another network.
const FAMILIES: [[&str; 3]; 2] =
    [["192.0.2.7", "192.0.2.1", "198.51.100.1"], ["2001:db8::7", "2001:db8::1", "2001:db8:1::1"]];

/// There is a client of each family. Tunnels take the transmitters in turn, so each has its own.
pub(super) fn tap(host: &Host) -> Result<()> {
    let [[tenant4, router4, far4], [tenant6, router6, far6]] = FAMILIES;
    let router = Namespace::new()?;
    for line in [
        "tuntap add dev tap0 mode tap multi_queue",
        &format!("address add {router4}/24 dev tap0"),
        &format!("address add {router6}/64 dev tap0 nodad"),
        &format!("address add {far4}/32 dev lo"),
        &format!("address add {far6}/128 dev lo"),
        "link set dev tap0 up",
    ] {
        router.ip(line)?;
    }
    let (mut config, monitor) = (host.config(), host.scratch.path("monitor.sock"));
    config.set("cpus", 3).set("qemu_args", ["-qmp", &qmp::server(&monitor)]);
    config.set("network", "tap:tap0").set("gateway", router4).set("gateway6", router6);
    config.tenant("alice", &format!("address = \"{tenant4}/24\"\naddress6 = \"{tenant6}/64\""));
    let mut provider = Provider::spawn(host.pacer, host.scratch, &config, |command| router.enter(&command))?;
    provider.wait_until_ready(1)?;

    let (nginx, key) = (Nginx::start(host.scratch, &router, &[PAGE])?, host.pacer.keygen(host.scratch)?);
    let server = provider.server("alice", Scheme::Http.address(), &key, STEADY_CLASS)?;
    let _server = host.pacer.start(host.scratch, "serve", &mut router.enter(&server))?;
    let mut clients = Vec::new();
    for [tenant, near, far] in FAMILIES {
        for source in [near, far] {
            router
                .enter(&BUSYBOX.command())
                .args(["ping", "-c", "1", "-w", "20", "-I", source, tenant])
                .read()?;
        }
        let mut command = router.enter(&provider.client((tenant.parse::<IpAddr>()?, PORT).into(), &key));
        let client = host.pacer.dial(host.scratch, &mut command)?;
        let before = frames_sent(&monitor)?;
        nginx.curl(&router, Scheme::Http, client.address, &PAGE).with_context(|| format!("from {tenant}"))?;
        let after = frames_sent(&monitor)?;
        let sent = [0, 1].map(|queue| after[queue].wrapping_sub(before[queue]));
        println!("   the queues sent {sent:?} frames during the fetch from {tenant}");
        // A cell carries less of the page than its own size.
        clients.push((client, sent.map(|frames| usize::from(frames) > PAGE.size / CELL_SIZE)));
    }
    // The first client's class is steady, so its queue goes on sending during the second's fetch.
    let busy: Vec<_> = clients.iter().map(|(_, busy)| *busy).collect();
    ensure!(
        matches!(busy[..], [[true, false], [_, true]] | [[false, true], [true, _]]),
        "each page should have left by its own queue"
    );
    Ok(())
}

/// The frames that QEMU has taken from each of the NIC's two transmit queues.
fn frames_sent(monitor: &Path) -> Result<[u16; 2]> {
    let nic = qmp::execute(monitor, "x-query-virtio", &json!({}))?[0]["path"].take();
    let sent = |queue: u8| {
        let mut status =
            qmp::execute(monitor, "x-query-virtio-queue-status", &json!({ "path": nic, "queue": queue }))?;
        anyhow::Ok(serde_json::from_value(status["used-idx"].take())?)
    };
    Ok([sent(1)?, sent(3)?])
}

/// Two VMs on one bridge. With one address between them, the bridge would send both's frames to the last that spoke.
pub(super) fn two_on_a_lan(host: &Host) -> Result<()> {
    let lan = Namespace::new()?;
    for line in ["link add br0 type bridge", "address add 192.0.2.1/24 dev br0", "link set dev br0 up"] {
        lan.ip(line)?;
    }
    let tenants = ["192.0.2.7", "192.0.2.8"];
    let mut providers = Vec::new();
    for (tap, tenant) in ["tap0", "tap1"].into_iter().zip(tenants) {
        lan.ip(&format!("tuntap add dev {tap} mode tap"))?;
        lan.ip(&format!("link set dev {tap} master br0 up"))?;
        let mut config = host.config();
        config.set("network", format!("tap:{tap}")).set("gateway", "192.0.2.1");
        config.tenant("alice", &format!("address = \"{tenant}/24\""));
        providers.push(Provider::spawn(host.pacer, host.scratch, &config, |command| lan.enter(&command))?);
    }
    providers.iter_mut().try_for_each(|provider| provider.wait_until_ready(1))?;
    let mac_of = |tenant: &str| {
        lan.ip("neighbour flush dev br0")?;
        lan.enter(&BUSYBOX.command()).args(["ping", "-c", "1", "-w", "20", tenant]).read()?;
        let entry = lan.ip(&format!("neighbour show {tenant}"))?;
        let mac = entry.split(' ').skip_while(|word| *word != "lladdr").nth(1);
        mac.map(str::to_owned).with_context(|| format!("{tenant} has no address: {entry}"))
    };
    let [first, second] = [mac_of(tenants[0])?, mac_of(tenants[1])?];
    ensure!(first != second, "both VMs are at {first}");

    process::signal(providers[0].admin.shaper_pid()?, Signal::SIGKILL)?;
    providers[0].wait_until_ready(2)?;
    let again = mac_of(tenants[0])?;
    ensure!(again == first, "a VM was at {first}, and after its restart at {again}");
    Ok(())
}
