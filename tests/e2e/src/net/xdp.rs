//! The hosted shaper through AF_XDP, on veth.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use pacer_rig::admin::Admin;
use pacer_rig::http::Page;
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::process::{self, Process, TIMEOUT, wait_until};
use pacer_rig::rig::Rig;

use super::steady_class;

const PAGE: Page = Page::new("/page", 100_000, 0);
const SPACING: &str = "1ms";

/// As `docs/operate/af-xdp.md` lists them.
const CAPABILITIES: &str = "+net_raw,+net_admin,+bpf,+ipc_lock";

/// A second link between the rig's hosts, with several queues.
const WIDE: &str = "wide0";
const WIDE_SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));

pub(super) fn nginx(rig: &mut Rig) -> Result<()> {
    let (link, device) = (&rig.link, Link::DEVICE);
    rig.server.shaper += &format!("xdp = '{device}'\n");
    let nginx = Nginx::start(rig.scratch, &link.server, &[PAGE])?;
    let v6 = SocketAddr::new(Link::SERVER_V6, rig.address.port());
    let mut command = with_only(CAPABILITIES, &link.server, &serve_command(rig)?);
    let mut server = rig.pacer.start(rig.scratch, "serve", command.args(["--listen", &v6.to_string()]))?;
    server.process.wait_for_line("in copy mode")?;
    let fetch = |rig: &Rig| {
        let client = rig.connect("default")?;
        nginx.curl(&rig.link.client, Scheme::Http, client.address, &PAGE)
    };
    fetch(rig).context("over IPv4")?;

    // The client moves beyond the server's prefix. Its link's address becomes the gateway, in a table of its own.
    let (far, near) = ("2001:db8:1::7", Link::CLIENT_V6);
    link.client.ip(&format!("address add {far}/128 dev {device} nodad"))?;
    link.client.ip(&format!("route add {} dev {device} src {far}", v6.ip()))?;
    link.server.ip(&format!("route add ::/0 via {near} dev {device} table 101"))?;
    rig.address = v6;
    fetch(rig).context("over IPv6, through a new gateway")?;
    process::signal(server.shaper_pid()?, Signal::SIGKILL)?;
    server.process.wait_for_line("joined a new shaper")?;
    fetch(rig).context("after the shaper was killed")?;
    ensure!(datagrams_through_sockets(&rig.link.server)? == 0, "the server has used a socket");

    let host = rig.link.server.open(|| UdpSocket::bind((Link::SERVER_V4, 7444)))?;
    rig.link.client.open(|| UdpSocket::bind((Link::CLIENT_V4, 0))?.send_to(&[7; 100], host.local_addr()?))?;
    host.set_read_timeout(Some(TIMEOUT))?;
    host.recv(&mut [0; 100]).context("the host should keep its other ports")?;
    ensure!(datagrams_through_sockets(&rig.link.server)? == 1, "the kernel's counters do not count");

    let has_program =
        || Ok::<_, anyhow::Error>(rig.link.server.ip(&format!("link show {device}"))?.contains("xdp"));
    ensure!(has_program()?, "ip shows no program");
    server.process.kill()?;
    wait_until("the program to go with its shaper", || Ok(!has_program()?))
}

pub(super) fn queues(rig: &mut Rig) -> Result<()> {
    add_wide_link(rig, 4)?;
    let origin = rig.origin()?;
    let mut server = rig.serve(origin.local_addr()?, &steady_class(SPACING))?;
    // The link spreads these over its queues by their ports.
    let strangers = rig.link.client.open(|| {
        (0..100).map(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))).collect::<std::io::Result<Vec<_>>>()
    })?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut send_all = |sizes: std::ops::RangeInclusive<usize>| {
        strangers.iter().try_for_each(|stranger| {
            let garbage: Vec<_> = (0..random.usize(sizes.clone())).map(|_| random.u8(..)).collect();
            stranger.send_to(&garbage, rig.address).map(drop)
        })
    };
    send_all(16..=1472)?;
    server.wait_for_count("/shaper/received", 100)?;

    // While the shaper stands still, every ring overflows. Runts and fragments go to the host, which never reads them.
    let shaper = server.shaper_pid()?;
    process::signal(shaper, Signal::SIGSTOP)?;
    let flood =
        [0..=15, 1473..=4000].into_iter().chain(std::iter::repeat_n(16..=64, 200)).try_for_each(send_all);
    process::signal(shaper, Signal::SIGCONT)?;
    flood?;
    server.process.wait_for_line("more frames arrive than can be read")?;
    rig.transfer(&rig.connect("default")?, &origin, 100_000)?.finish()?;

    rig.link.server.ip(&format!("link delete {WIDE}"))?;
    server.process.wait_for_line("has been removed")?;
    add_wide_link(rig, 4)?;
    server.process.wait_for_line("joined a new shaper")?;
    rig.transfer(&rig.connect("default")?, &origin, 100_000)?
        .finish()
        .context("on a new interface of that name")
}

pub(super) fn provider(rig: &mut Rig) -> Result<()> {
    add_wide_link(rig, 4)?;
    let tenant = |(name, port)| format!("[tenant.{name}]\naddress = '{WIDE_SERVER}'\nport = {port}\n");
    let tenants = [("alice", 7443), ("bob", 7444)];
    let text = format!(
        "run_dir = 'run'\n[shaper]\ncores = '0,1'\n{}{}",
        rig.server.shaper,
        tenants.map(tenant).concat()
    );
    let admin = Admin { pacer: rig.pacer, file: rig.scratch.write("shaper.toml", text)? };
    let report =
        String::from_utf8(rig.link.server.enter(&admin.command("doctor --provider")).output()?.stdout)?;
    ensure!(
        report.contains("the shaper gets wide0 (veth, 4 queues) in copy mode"),
        "the doctor says:\n{report}"
    );

    let mut shaper =
        Process::spawn(rig.scratch, "shaper", &mut rig.link.server.enter(&admin.command("shaper run")))?;
    shaper.wait_for_line("ready: hosted")?;
    let (origin, classes) = (rig.origin()?, rig.scratch.write("classes.toml", steady_class(SPACING))?);
    for (name, port) in tenants {
        let mut serve = rig.pacer.command();
        serve.args(["serve", "--to", &origin.local_addr()?.to_string(), "--key"]).arg(&rig.key);
        serve
            .arg("--classes")
            .arg(&classes)
            .arg("--shaper")
            .arg(admin.file.with_file_name(format!("run/{name}.sock")));
        let _server = rig.pacer.start(rig.scratch, name, &mut rig.link.server.enter(&serve))?;
        rig.address.set_port(port);
        // Two tunnels have a core each.
        for client in [rig.connect("default")?, rig.connect("default")?] {
            rig.transfer(&client, &origin, 50_000)?.finish().context(name)?;
        }
    }
    ensure!(datagrams_through_sockets(&rig.link.server)? == 0, "the shaper has used a socket");
    Ok(())
}

pub(super) fn refusals(rig: &mut Rig) -> Result<()> {
    // With a back end, the doctor has no other reason to fail.
    let _origin = rig.link.server.open(|| TcpListener::bind(Scheme::Http.address()))?;
    let (own, any) = (rig.address, SocketAddr::from((Ipv4Addr::UNSPECIFIED, 7443)));
    for (table, address, flags, capabilities, fix) in [
        ("xdp = 'eth7'", own, "", CAPABILITIES, "name one of this host's in `xdp`: wire0"),
        ("xdp = 'lo'", own, "", CAPABILITIES, "lo is not an Ethernet interface"),
        ("xdp = 'wire0'", any, "", CAPABILITIES, "listen on an address of wire0, such as 192.0.2.1"),
        ("xdp = 'wire0'", (Ipv4Addr::LOCALHOST, 7443).into(), "", CAPABILITIES, "is not an address of wire0"),
        ("xdp = 'wire0'\ncell_size = 1473", own, "", CAPABILITIES, "set `cell_size = 1472`"),
        ("xdp = 'wire0'\ncores = '0,1'", own, "", CAPABILITIES, "name fewer `cores`"),
        ("xdp = 'wire0'", own, "--tcp=192.0.2.1:7443", CAPABILITIES, "remove --tcp"),
        ("xdp = 'wire0'", own, "", "+net_admin,+ipc_lock", "grant CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF"),
        ("xdp = 'wire0'", own, "", "+net_raw,+ipc_lock", "grant CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF"),
    ] {
        (rig.server.shaper, rig.address) = (format!("cells = 1024\ntunnels = 4\n{table}"), address);
        let mut serve = serve_command(rig)?;
        serve.args(flags.split_whitespace());
        let mut doctor = rig.pacer.command();
        doctor.arg("doctor").args(serve.get_args());
        for command in [serve, doctor] {
            let mut command = with_only(capabilities, &rig.link.server, &command);
            let mut process = Process::spawn(rig.scratch, "refused", &mut command)?;
            let (exit, log) = (process.wait()?, process.log()?);
            ensure!(
                !exit.success() && log.contains(fix),
                "{command:?} ended with {exit}, and not with {fix:?}:\n{log}"
            );
        }
    }
    Ok(())
}

/// veth refuses a program if it has fewer receive queues than its peer has transmit queues.
pub(super) fn generic(rig: &mut Rig) -> Result<()> {
    add_wide_link(rig, 1)?;
    rig.client.shaper += "offload = false\n";
    let nginx = Nginx::start(rig.scratch, &rig.link.server, &[PAGE])?;
    let mut server = rig.serve(Scheme::Http.address(), &steady_class(SPACING))?;
    server.process.wait_for_line("through generic XDP")?;
    server.process.wait_for_line("give it as many receive queues")?;
    let client = rig.connect("default")?;
    nginx.curl(&rig.link.client, Scheme::Http, client.address, &PAGE)
}

/// Moves the server to a link whose client's end has four queues.
fn add_wide_link(rig: &mut Rig, queues: u32) -> Result<()> {
    let Link { server, client, .. } = &rig.link;
    let end = |queues| format!("name {WIDE} numtxqueues {queues} numrxqueues {queues}");
    server.ip(&format!("link add {} type veth peer {} netns {}", end(queues), end(4), client.path()))?;
    for (host, last) in [(client, 2), (server, 1)] {
        host.ip(&format!("address add 203.0.113.{last}/24 dev {WIDE}"))?;
        host.ip(&format!("link set dev {WIDE} up"))?;
    }
    for host in [server, client] {
        wait_until("the link", || Ok(host.ip(&format!("link show dev {WIDE}"))?.contains("state UP")))?;
    }
    if rig.address.ip() != WIDE_SERVER {
        rig.address.set_ip(WIDE_SERVER);
        rig.server.shaper += &format!("xdp = '{WIDE}'\n");
    }
    Ok(())
}

/// `pacer serve` in front of nginx, in no namespace yet.
fn serve_command(rig: &Rig) -> Result<Command> {
    let classes = format!("{}[shaper]\n{}\n", steady_class(SPACING), rig.server.shaper);
    Ok(rig.pacer.serve(
        rig.address,
        Scheme::Http.address(),
        &rig.key,
        &rig.scratch.write("classes.toml", classes)?,
    ))
}

fn with_only(capabilities: &str, host: &Namespace, command: &Command) -> Command {
    let mut limited = Command::new("setpriv");
    limited
        .arg(format!("--bounding-set=-all,{capabilities}"))
        .arg(command.get_program())
        .args(command.get_args());
    host.enter(&limited)
}

/// How many UDP datagrams the sockets of a host have read or written, over IPv4 and IPv6.
fn datagrams_through_sockets(host: &Namespace) -> Result<u64> {
    let read = |name| host.open(|| fs::read_to_string(format!("/proc/thread-self/net/{name}")));
    let (v4, v6) = (read("snmp")?, read("snmp6")?);
    let mut rows = v4.lines().filter(|line| line.starts_with("Udp:")).map(str::split_whitespace);
    let v4 = rows
        .next()
        .zip(rows.next())
        .map(|(names, values)| names.zip(values))
        .context("no counters for UDP")?;
    let v6 = v6.lines().filter_map(|line| line.strip_prefix("Udp6")?.split_once(char::is_whitespace));
    let counts = v4.chain(v6).filter(|(name, _)| matches!(*name, "InDatagrams" | "OutDatagrams"));
    counts.map(|(_, count)| Ok(count.trim().parse::<u64>()?)).sum()
}
