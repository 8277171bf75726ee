//! nginx in front of memcached, with both hops shaped: figure 4 of the paper.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use pacer_build::tools::{MEMCACHED, NGINX, TCPDUMP};
use pacer_rig::audit::{Audit, Sampler, shuffled};
use pacer_rig::capture::Capture;
use pacer_rig::http::Page;
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::Process;
use pacer_rig::recipe::Recipe;
use pacer_rig::scratch::Scratch;
use pacer_rig::shape::Shape;
use pacer_rig::stats::median;
use pacer_rig::tcp::Server;
use pacer_rig::wire::{Observer, Packet};

use super::row::{Accuracy, Leaks, Pair};
use super::{Length, Row, Service};

pub(super) const SERVICE: Service = Service {
    name: "tiers",
    claim: "a cache hit and a miss have one shape on both hops",
    tools: &[MEMCACHED, NGINX, TCPDUMP],
    run,
};

const INNER: &str = "wire1";
const BACK: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 2));
const CACHE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 11211);
const GAP: Duration = Duration::from_millis(150);

/// Only memcached has the first. A miss gets the second, which takes work.
const CACHED: Page = Page::new("/pages/cached", 30_000, 0);
const RENDERED: Page = Page::new("/rendered", 9_000, 10);
const REQUESTS: [(&str, Page); 2] = [("/pages/cached", CACHED), ("/pages/other", RENDERED)];

struct Site<'a> {
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    link: Link,
    back: Namespace,
}

fn run(pacer: &Pacer, length: Length) -> Result<Vec<Row>> {
    Scratch::with(|scratch| {
        let site = Site::new(pacer, scratch)?;
        let (recipe, front) = (Recipe::open("tiers", pacer, scratch)?, &site.link.server);
        let mut memcached =
            Process::spawn(scratch, "memcached", &mut recipe.command(&site.back, "memcached")?)?;
        store(memcached.wait_for("memcached", |_| Ok(site.back.open(|| TcpStream::connect(CACHE)).ok()))?)?;
        let _nginx = Nginx::start_with(
            scratch,
            front,
            &[RENDERED],
            &fs::read_to_string(recipe.dir.join("cache.conf"))?,
        )?;
        let plain = (length == Length::Full).then(|| site.unshaped()).transpose()?;

        recipe.run(front, "--out client.key")?;
        recipe.run(front, "--out front.key")?;
        let back = recipe.start(&site.back, "back.toml")?;
        let mut shaper = Process::spawn(scratch, "shaper", &mut recipe.command(front, "shaper.toml")?)?;
        shaper.wait_for_line("ready")?;
        let serve = recipe.start(front, "front.toml")?;
        let client = recipe.start(&site.link.client, "connect 192.0.2.1")?;
        let calls = recipe.start(front, "shop-calls")?;
        [&client, &calls].into_iter().try_for_each(|end| end.wait_for_tunnel(1))?;
        site.compare_shapes(client.address)?;

        let mut rows = Vec::new();
        if let Some(plain) = plain {
            let shaped = site.measure(client.address, [7443, 7443])?;
            let leaks = Leaks::of([&client, &serve, &calls, &back])?;
            for (hop, name) in ["outer", "inner"].into_iter().enumerate() {
                let [(plain_bytes, plain_audit), (bytes, audit)] = [&plain.hops[hop], &shaped.hops[hop]];
                rows.push(Row {
                    name: format!("nginx and memcached, {name} hop"),
                    latency: Pair { plain: plain.latency, shaped: shaped.latency },
                    bytes: Pair { plain: *plain_bytes, shaped: *bytes },
                    leaks,
                    audit: Some(Accuracy::judge(&format!("the {name} hop"), plain_audit, audit)?),
                });
            }
        }

        drop(calls);
        let _steady = pacer.dial(scratch, recipe.command(front, "shop-calls")?.args(["--class", "link"]))?;
        REQUESTS.iter().try_for_each(|request| site.fetch(client.address, request).map(drop))?;
        Ok(rows)
    })
}

/// The median latency, and for each hop its bytes and its audit.
struct Measurement {
    latency: Duration,
    hops: [(u64, Audit); 2],
}

impl<'a> Site<'a> {
    fn new(pacer: &'a Pacer, scratch: &'a Scratch) -> Result<Self> {
        let (link, back) = (Link::new()?, Namespace::new()?);
        link.disable_offloads()?;
        link.server
            .ip(&format!("link add name {INNER} type veth peer name {INNER} netns {}", back.path()))?;
        for (host, address) in [(&link.server, "198.51.100.1/24"), (&back, "198.51.100.2/24")] {
            host.ip(&format!("address add {address} dev {INNER}"))?;
            host.ip(&format!("link set dev {INNER} gso_max_segs 1 up"))?;
        }
        Ok(Self { pacer, scratch, link, back })
    }

    fn fetch(&self, front: SocketAddr, (path, page): &(&'static str, Page)) -> Result<Duration> {
        let (stream, start) = (self.link.client.open(|| TcpStream::connect(front))?, Instant::now());
        page.fetch_at(path, stream).map(|()| start.elapsed())
    }

    fn compare_shapes(&self, front: SocketAddr) -> Result<()> {
        let start = |device, server| Capture::start(self.scratch, &self.link.server, device, server);
        let captures = [start(Link::DEVICE, Link::SERVER_V4)?, start(INNER, BACK)?];
        let mut shapes = [[(); 2]; 2].map(|hop| hop.map(|()| Vec::new()));
        for round in 0..10 {
            let before = captures.each_ref().map(|capture| capture.packets().map(|packets| packets.len()));
            self.fetch(front, &REQUESTS[round % 2])?;
            thread::sleep(GAP);
            for ((capture, before), shapes) in captures.iter().zip(before).zip(&mut shapes) {
                let packets: Vec<Packet> = capture.packets()?.split_off(before?);
                shapes[round % 2].push(Shape::of_cells(&packets));
            }
        }
        for (name, [hits, misses]) in ["outer", "inner"].into_iter().zip(shapes) {
            let (hit, miss) = (Shape::least_delayed(&hits), Shape::least_delayed(&misses));
            // Less than the work that a miss takes.
            let largest = hit.compare(&miss, RENDERED.work * 3 / 4)?;
            println!("   {name} hop: {:?} cells up and down for both, within {largest:.1?}", hit.counts());
        }
        Ok(())
    }

    /// The same requests, with a plain TCP relay at each end of each hop.
    fn unshaped(&self) -> Result<Measurement> {
        let (outer, inner) = (SocketAddr::new(Link::SERVER_V4, 80), SocketAddr::new(BACK, 11212));
        let _relays = [
            relay(&self.link.server, outer, Scheme::Http.address())?,
            relay(&self.link.server, CACHE, inner)?,
            relay(&self.back, inner, CACHE)?,
        ];
        self.measure(outer, [outer.port(), inner.port()])
    }

    fn measure(&self, front: SocketAddr, ports: [u16; 2]) -> Result<Measurement> {
        let start = |device, port| Sampler::start(self.scratch, &self.link.server, device, port, GAP);
        let (mut outer, mut inner) = (start(Link::DEVICE, ports[0])?, start(INNER, ports[1])?);
        let mut times = Vec::new();
        for request in shuffled(&REQUESTS, 50) {
            let label = request.0.trim_start_matches("/pages/");
            times.push(inner.sample(label, || outer.sample(label, || self.fetch(front, request)))?);
        }
        let audit = |sampler: Sampler| -> Result<_> {
            let samples = sampler.finish()?;
            Ok((samples.bytes, samples.audit(self.pacer)?))
        };
        Ok(Measurement { latency: median(times), hops: [audit(outer)?, audit(inner)?] })
    }
}

fn store(mut memcached: TcpStream) -> Result<()> {
    write!(memcached, "set {} 0 0 {}\r\n", CACHED.path, CACHED.size)?;
    memcached.write_all(&[&CACHED.body()[..], b"\r\n"].concat())?;
    let mut answer = String::new();
    BufReader::new(memcached).read_line(&mut answer)?;
    ensure!(answer == "STORED\r\n", "memcached said {answer:?}");
    Ok(())
}

fn relay(host: &Namespace, from: SocketAddr, to: SocketAddr) -> Result<Server> {
    // Threads stay in the namespace of the thread that starts them.
    host.open(|| Ok(Server::relay(TcpListener::bind(from)?, to, |_, _, _| ())))?
}
