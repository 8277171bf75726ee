//! What must not pass, and what a user is told.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::process::Command;

use anyhow::{Result, bail, ensure};
use pacer_build::tools::{NFT, SETPRIV};
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::pacer::Endpoint;
use pacer_rig::process::{CommandExt, TIMEOUT, wait_until};
use pacer_rig::rig::Rig;

use super::ends::{GATEWAYS, NETWORKS, addresses, connect, connect_command, serve, spawn, steady_class};
use super::programs::ping;

const SPACING_MICROS: u32 = 5000;
const PORT: u16 = 9;
/// Addresses of the server's host that a client reaches by its default route.
const BEYOND: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1))];
const SERVER: [IpAddr; 2] = [Link::SERVER_V4, Link::SERVER_V6];
const CLIENT: [IpAddr; 2] = [Link::CLIENT_V4, Link::CLIENT_V6];
const ANY: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];

/// Takes datagrams at every address of a host.
struct Sink(UdpSocket);

impl Sink {
    fn on(host: &Namespace) -> Result<Self> {
        let socket = host.open(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, PORT)))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self(socket))
    }

    /// Fails unless the next datagram is this one. So any that should not have come is caught by the next that should.
    fn expect(&self, text: &str, source: IpAddr) -> Result<()> {
        let mut buffer = [0; 100];
        let (length, from) = self.0.recv_from(&mut buffer)?;
        let found = (str::from_utf8(&buffer[..length])?, from.ip().to_canonical());
        ensure!(found == (text, source), "{found:?} arrived in place of {text:?} from {source}");
        Ok(())
    }
}

/// Returns whether the host had a route for it.
fn send(host: &Namespace, from: IpAddr, to: IpAddr, text: &str) -> Result<bool> {
    match host.open(|| UdpSocket::bind((from, 0)))?.send_to(text.as_bytes(), (to, PORT)) {
        Err(error) if error.kind() == ErrorKind::NetworkUnreachable => Ok(false),
        result => Ok(result.map(|_| true)?),
    }
}

pub(super) fn kill_switch(rig: &mut Rig) -> Result<()> {
    let (host, sink, class) = (&rig.link.client, Sink::on(&rig.link.server)?, steady_class(SPACING_MICROS));
    for (beyond, router) in BEYOND.into_iter().zip(SERVER) {
        rig.link.server.ip(&format!("address add {beyond} dev lo"))?;
        host.ip(&format!("route add default via {router}"))?;
    }
    let rules = || Ok::<_, anyhow::Error>(host.ip("-4 rule")? + &host.ip("-6 rule")?);
    // The server's own address is on the local network, and only Pacer's port there is exempt.
    let targets = || [BEYOND, SERVER].into_iter().flat_map(|pair| pair.into_iter().enumerate());
    let arrives = |when, sources: [IpAddr; 2]| {
        targets().try_for_each(|(family, to)| {
            send(host, ANY[family], to, when).and(sink.expect(when, sources[family]))
        })
    };
    let has_route = |when, expected| {
        for (family, to) in targets() {
            ensure!(send(host, ANY[family], to, when)? == expected, "{when}, the route to {to} is wrong");
        }
        Ok(())
    };
    let first_rules = rules()?;
    arrives("before", CLIENT)?;

    let mut client = spawn(rig, host, &connect_command(rig, &rig.key, "--route all")?)?;
    client.process.wait_for_line("listening on pacer-connect")?;
    has_route("before there is a server", false)?;
    let mut server = serve(rig, &class, NETWORKS)?;
    let own = addresses(&mut client)?;
    arrives("in the tunnel", own)?;

    server.process.kill()?;
    ensure!(rig.link.server.ip("route")?.contains("unreachable 10.77.0.0/24"), "replies could go round it");
    has_route("after the server was killed", true)?;
    let _server = serve(rig, &class, NETWORKS)?;
    wait_until("a new flow", || Ok(client.process.log()?.matches("pacer-connect is ").count() == 2))?;
    arrives("after the server's restart", own)?;

    client.process.kill()?;
    has_route("after the client was killed", false)?;
    ensure!(!send(host, ANY[0], GATEWAYS[0], "to the gateway")?, "the gateway has another route");
    let (mut client, _) = connect(rig, "--route all")?;
    arrives("after the client's restart", own)?;

    client.process.stop()?;
    ensure!(rules()? == first_rules, "rules are left: {}", rules()?);
    arrives("after it was stopped", CLIENT)
}

pub(super) fn tcp_carrier(rig: &mut Rig) -> Result<()> {
    let rules = "add table inet path; add chain inet path in { type filter hook input priority 0; }; \
                 add rule inet path in udp dport 7443 drop";
    rig.link.server.enter(&NFT.command()).arg(rules).read()?;
    let _server =
        serve(rig, &steady_class(SPACING_MICROS), &format!("{NETWORKS} --tcp {}:443", Link::SERVER_V4))?;
    let (client, _) = connect(rig, "--route all --tcp 443")?;
    ping(&rig.link.client, Link::SERVER_V4, 2, 56)?;
    ensure!(client.count("/tun/packets/received")? >= 2, "the pings went round the tunnel");
    Ok(())
}

pub(super) fn two_clients(rig: &mut Rig) -> Result<()> {
    let (host, other_host) = (&rig.link.client, Namespace::new()?);
    rig.link
        .server
        .ip(&format!("link add name wire1 up type veth peer name wire1 netns {}", other_host.path()))?;
    rig.link.server.ip("address add 203.0.113.1/24 dev wire1")?;
    for command in
        ["address add 203.0.113.2/24 dev wire1", "link set dev wire1 up", "route add default via 203.0.113.1"]
    {
        other_host.ip(command)?;
    }
    for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        rig.link.server.open(|| std::fs::write(format!("/proc/sys/net/{setting}"), "1"))?;
    }
    let other_key = rig.pacer.keygen(rig.scratch)?;
    let server =
        serve(rig, &steady_class(SPACING_MICROS), &format!("{NETWORKS} --key {}", other_key.display()))?;
    let mut other = spawn(rig, &other_host, &connect_command(rig, &other_key, "")?)?;
    let (theirs, (_client, own)) = (addresses(&mut other)?, connect(rig, "--route all")?);
    let (sink, other_sink) = (Sink::on(&rig.link.server)?, Sink::on(&other_host)?);

    for (((own, theirs), gateway), count) in own.into_iter().zip(theirs).zip(GATEWAYS).zip(1..) {
        send(host, own, theirs, "to another client")?;
        server.wait_for_count("/tun/packets/dropped_destination", count)?;
        send(&rig.link.server, gateway, theirs, "from the server")?;
        other_sink.expect("from the server", gateway)?;

        host.ip(&format!("address add {theirs} dev pacer-connect"))?;
        send(host, theirs, gateway, "forged")?;
        server.wait_for_count("/tun/packets/dropped_source", count)?;
        send(&other_host, theirs, gateway, "genuine")?;
        sink.expect("genuine", theirs)?;
    }
    Ok(())
}

pub(super) fn refusals(rig: &mut Rig) -> Result<()> {
    let (host, steady) = (&rig.link.client, steady_class(SPACING_MICROS));
    let exchange = "[class.default]\ndelay = '300ms'\nspacing = '1ms'\ncells = 4\nrequest_delay = '50ms'";
    let first_rules = host.ip("rule")?;
    for (class, flags, fix) in [
        (exchange, NETWORKS, "needs a class with `steady = true`"),
        (&steady, "--to 127.0.0.1:9", "`pacer serve` has no --tun"),
    ] {
        let _server = serve(rig, class, flags)?;
        let mut client = spawn(rig, host, &connect_command(rig, &rig.key, "--route 198.51.100.0/24")?)?;
        fails_with(&mut client, fix)?;
        ensure!(host.ip("rule")?.contains("198.51.100.0/24 unreachable"), "a failure lifted the block");
        let command = client.process.wait_for_line("unshaped with: ")?;
        host.enter(Command::new("sh").args(["-c", &command])).read()?;
        ensure!(host.ip("rule")? == first_rules, "`{command}` leaves rules");
    }
    Ok(())
}

pub(super) fn unprivileged(rig: &mut Rig) -> Result<()> {
    let (host, _server) = (&rig.link.client, serve(rig, &steady_class(SPACING_MICROS), NETWORKS)?);
    let pacer = connect_command(rig, &rig.key, "")?;
    let mut command = SETPRIV.command();
    command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(pacer.get_program()).args(pacer.get_args());
    // Each message ends with commands, which are run as they stand.
    let follow = |fix: String| host.enter(Command::new("sh").args(["-c", &fix])).read();

    let mut refused = spawn(rig, host, &command)?;
    fails_with(&mut refused, "CAP_NET_ADMIN")?;
    follow(refused.process.wait_for_line("have root make it: ")?)?;
    let mut client = spawn(rig, host, &command)?;
    for (own, gateway) in addresses(&mut client)?.into_iter().zip(GATEWAYS) {
        follow(client.process.wait_for_line(&format!("lacks {own}. As root: "))?)?;
        ping(host, gateway, 1, 56)?;
    }
    host.ip("link delete pacer-connect")?;
    fails_with(&mut client, "lost the TUN device")
}

fn fails_with(client: &mut Endpoint, text: &str) -> Result<()> {
    match (client.process.wait()?, client.process.log()?) {
        (status, log) if !status.success() && log.contains(text) => Ok(()),
        (status, log) => bail!("it should fail with {text:?}, but ended ({status}) with: {log}"),
    }
}
