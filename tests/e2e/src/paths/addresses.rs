//! Names, address families and listening addresses, on hosts with a hosts file of their own.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use pacer_build::tools::{NFT, UNSHARE};
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::pacer::Endpoint;
use pacer_rig::process::{CommandExt, signal, wait_until};
use pacer_rig::rig::Rig;

use super::outages::CLASSES;
use super::traffic::{ask, back_end, connect, fetch, origin};

/// Starts `pacer` where the only names are those of one file.
struct Hosts<'a> {
    rig: &'a Rig<'a>,
    file: PathBuf,
}

impl<'a> Hosts<'a> {
    fn new(rig: &'a Rig<'a>, lines: &str) -> Result<Self> {
        Ok(Self { rig, file: rig.scratch.write("hosts", lines)? })
    }

    fn set(&self, lines: &str) -> Result<()> {
        Ok(fs::write(&self.file, lines)?)
    }

    fn start(&self, host: &Namespace, arguments: &str, (flag, text): (&str, &str)) -> Result<Endpoint> {
        const SCRIPT: &str =
            r#"mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@""#;
        let Rig { pacer, scratch, key, server, .. } = self.rig;
        let mut command = host.enter(&UNSHARE.command());
        command.args(["--mount", "sh", "-c", SCRIPT, "sh"]).arg(&self.file);
        command
            .arg(scratch.write("nsswitch.conf", "hosts: files\n")?)
            .arg(pacer.path())
            .args(arguments.split(' '));
        command
            .arg("--key")
            .arg(key)
            .arg(flag)
            .arg(scratch.write("pacer.toml", format!("{text}[shaper]\n{}", server.shaper))?);
        pacer.start(scratch, arguments.split(' ').next().unwrap_or_default(), &mut command)
    }

    fn serve(&self, arguments: &str) -> Result<Endpoint> {
        self.start(&self.rig.link.server, &format!("serve {arguments}"), ("--classes", CLASSES))
    }

    fn connect(&self, arguments: &str) -> Result<Endpoint> {
        self.start(&self.rig.link.client, &format!("connect {arguments}"), ("--config", ""))
    }
}

/// Asks `site.test:80` for some bytes, through a SOCKS client.
fn fetch_by_name(rig: &Rig, client: &Endpoint) -> Result<Duration> {
    let mut stream = connect(rig, client.address)?;
    for (request, reply) in [(&b"\x05\x01\0"[..], 2), (b"\x05\x01\0\x03\x09site.test\0\x50", 10)] {
        stream.write_all(request)?;
        stream.read_exact(&mut vec![0; reply])?;
    }
    ask(&stream, 1000)
}

pub(super) fn server_moves(rig: &mut Rig) -> Result<()> {
    let (hosts, origin) = (Hosts::new(rig, "192.0.2.1 pacer.test\n")?, back_end(rig)?);
    let _servers = [
        hosts.serve(&format!("--listen 192.0.2.1:7443 --to {}", origin.address))?,
        hosts.serve(&format!("--listen [2001:db8::1]:7443 --to {}", origin.address))?,
    ];
    let client = hosts.connect("pacer.test:7443 --listen 127.0.0.1:0")?;
    let old = connect(rig, client.address)?;
    ask(&old, 1000)?;
    hosts.set("2001:db8::1 pacer.test\n")?;
    rig.link.server.ip(&format!("address delete 192.0.2.1/24 dev {}", Link::DEVICE))?;
    client.wait_for_tunnel(2)?;
    ensure!(client.status("/tunnel/server")? == "[2001:db8::1]:7443", "the client went elsewhere");
    let end = (&old).read(&mut [0]).map_err(|error| error.kind());
    ensure!(end == Err(ErrorKind::ConnectionReset), "a connection to the old address got {end:?}");
    fetch(rig, client.address, 1000).map(drop)
}

/// The tunnel's own packets must find their way round the default route that it has taken over.
pub(super) fn server_moves_under_tun(rig: &mut Rig) -> Result<()> {
    let hosts = Hosts::new(rig, "192.0.2.1 pacer.test\n")?;
    let _server = hosts.serve("--listen [::]:7443 --tun 10.77.0.0/24")?;
    let mut client =
        hosts.connect("pacer.test:7443 --class leased --tun --route all --socks --listen 127.0.0.1:0")?;
    client.process.wait_for_line(", and the server 10.77.0.1")?;
    let origin = origin(&rig.link.server, (Ipv4Addr::new(10, 77, 0, 1), 80).into(), "reno")?;
    let old = connect(rig, origin.address)?;
    ask(&old, 1000)?;
    hosts.set("2001:db8::1 pacer.test\n")?;
    rig.link.server.ip(&format!("address delete 192.0.2.1/24 dev {}", Link::DEVICE))?;
    client.wait_for_tunnel(2)?;
    ensure!(client.status("/tunnel/server")? == "[2001:db8::1]:7443", "the client went elsewhere");
    ask(&old, 1000).map(drop).context("a connection through the device should outlast its tunnel")
}

pub(super) fn back_end_moves(rig: &mut Rig) -> Result<()> {
    let hosts = Hosts::new(rig, "127.0.0.1 site.test\n")?;
    let mut server = hosts.serve("--listen 192.0.2.1:7443 --to site.test:80 --allow site.test:80")?;
    let start = Instant::now();
    let plain = hosts.connect("192.0.2.1:7443 --listen 127.0.0.1:0")?;
    let socks = hosts.connect("192.0.2.1:7443 --listen 127.0.0.1:0 --socks")?;
    for (last, reloads) in [(2, true), (3, false)] {
        let address = Ipv4Addr::new(127, 0, 0, last);
        let _origin = origin(&rig.link.server, (address, 80).into(), "reno")?;
        hosts.set(&format!("{address} site.test\n"))?;
        if reloads {
            // No flow causes a lookup. Only a machine that stood still for the whole period could have made one.
            let is_stale = fetch(rig, plain.address, 1000).is_err() && fetch_by_name(rig, &socks).is_err();
            ensure!(is_stale || start.elapsed() > Duration::from_secs(9), "a flow caused a lookup");
            signal(server.process.id(), Signal::SIGHUP)?;
            server.process.wait_for_line("reloaded")?;
        } else {
            wait_until("the next lookups", || {
                Ok(server.process.log()?.matches(&format!("now at {address}")).count() == 2)
            })?;
        }
        fetch(rig, plain.address, 1000)
            .and(fetch_by_name(rig, &socks))
            .with_context(|| format!("at {address}"))?;
    }
    Ok(())
}

pub(super) fn no_dns_at_first(rig: &mut Rig) -> Result<()> {
    let (hosts, origin) = (Hosts::new(rig, "")?, back_end(rig)?);
    let mut server =
        hosts.serve(&format!("--listen 192.0.2.1:7443 --to site.test:{}", origin.address.port()))?;
    let mut client = hosts.connect("pacer.test:7443 --listen 127.0.0.1:0")?;
    server.process.wait_for_line("cannot resolve site.test")?;
    client.process.wait_for_line("cannot resolve pacer.test")?;
    ensure!(client.status("/tunnel/state")? == "dialing" && fetch(rig, client.address, 1).is_err());

    hosts.set("192.0.2.1 pacer.test\n127.0.0.1 site.test\n")?;
    server.process.wait_for_line("is now at")?;
    client.wait_for_tunnel(1)?;
    fetch(rig, client.address, 1000).map(drop)
}

/// Both names prefer IPv6, which the server's host drops in silence.
pub(super) fn dead_ipv6(rig: &mut Rig) -> Result<()> {
    let hosts = Hosts::new(
        rig,
        "2001:db8::1 pacer.test\n192.0.2.1 pacer.test\n::1 site.test\n127.0.0.1 site.test\n",
    )?;
    let rules = "add table ip6 dead; add chain ip6 dead in { type filter hook input priority 0; }; add rule ip6 dead in counter drop";
    rig.link.server.enter(&NFT.command()).arg(rules).read()?;
    let dropped = || rig.link.server.enter(&NFT.command()).arg("list ruleset").read();
    let _origin = origin(&rig.link.server, (Ipv4Addr::LOCALHOST, 80).into(), "reno")?;
    let _server = hosts.serve("--listen [::]:7443 --allow site.test:80")?;
    let client = hosts.connect("pacer.test:7443 --listen 127.0.0.1:0 --socks")?;
    // It is opened before any tunnel is up, and its class leaves no time for a timeout.
    println!("   the first fetch took {:.2?}", fetch_by_name(rig, &client)?);
    ensure!(!dropped()?.contains("packets 0 "), "IPv6 was not tried");

    let before = dropped()?;
    fetch_by_name(rig, &client)?;
    ensure!(dropped()? == before, "IPv6 was tried again");
    Ok(())
}

pub(super) fn listening(rig: &mut Rig) -> Result<()> {
    let (hosts, origin) = (Hosts::new(rig, "127.0.0.1 localhost\n")?, back_end(rig)?);
    for (host, link_local) in [(&rig.link.server, "fe80::1"), (&rig.link.client, "fe80::2")] {
        host.open(|| fs::write("/proc/sys/net/ipv6/bindv6only", "1"))?;
        host.ip(&format!("address add {link_local}/64 dev {} nodad", Link::DEVICE))?;
    }
    let listen = "--listen [::]:7443 --listen 192.0.2.1:7444 --listen [fe80::1%wire0]:7445";
    let server = hosts.serve(&format!("{listen} --to {}", origin.address))?;
    ensure!(server.process.log()?.matches("listening on").count() == 3);
    for address in ["192.0.2.1:7443", "[2001:db8::1]:7443", "192.0.2.1:7444", "[fe80::1%wire0]:7445"] {
        let client = hosts.connect(&format!("{address} --listen localhost:9000 --listen [::]:9001"))?;
        client.wait_for_tunnel(1).with_context(|| format!("to {address}"))?;
        let loopbacks = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        let locals = [9000, 9001].map(|port| loopbacks.map(|ip| SocketAddr::new(ip, port))).concat();
        super::side_by_side(&locals, 4, |&local| fetch(rig, local, 1000))
            .try_for_each(|took| took.map(drop))?;
    }
    Ok(())
}
