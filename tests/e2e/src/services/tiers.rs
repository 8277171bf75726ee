//! nginx in front of memcached, with both hops shaped: figure 4 of the paper.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pacer_build::tools::{MEMCACHED, NGINX, TCPDUMP};
use pacer_rig::audit::{Audit, PLANTED, Sampler, shuffled_with_plants};
use pacer_rig::http::Page;
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::Process;
use pacer_rig::recipe::Recipe;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;
use pacer_rig::tcp::Server;

use super::row::{Accuracy, Leaks, Pair, measure};
use super::{Mode, Row, Service};

pub(super) const SERVICE: Service = Service {
    name: "tiers",
    claim: "a cache hit and a miss pass the audit on both hops, and a planted leak does not",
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

fn run(pacer: &Pacer, mode: Mode) -> Result<Vec<Row>> {
    Scratch::with(|scratch| {
        let site = Site::new(pacer, scratch, mode.link()?)?;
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
        let plain = (mode == Mode::Full)
            .then(|| site.unshaped(|front, ports| site.measure(front, ports, mode)))
            .transpose()?;
        let time = |front| measure(&site.link, 21, |round| site.fetch(front, &REQUESTS[round % 2]));
        let plain_time = (mode == Mode::Mobile).then(|| site.unshaped(|front, _| time(front))).transpose()?;

        recipe.run(front, "--out client.key")?;
        recipe.run(front, "--out front.key")?;
        let back = recipe.start(&site.back, "back.toml")?;
        let mut shaper = Process::spawn(scratch, "shaper", &mut recipe.command(front, "shaper.toml")?)?;
        shaper.wait_for_line("ready")?;
        let serve = recipe.start(front, "front.toml")?;
        let client = recipe.start(&site.link.client, "connect 192.0.2.1")?;
        let calls = recipe.start(front, "shop-calls")?;
        [&client, &calls].into_iter().try_for_each(|end| end.wait_for_tunnel(1))?;

        if let Some(plain) = plain_time {
            let (shaped, leaks) = (time(client.address)?, Leaks::of([&client, &serve, &calls, &back])?);
            return Ok(vec![Row::new("nginx and memcached, outer hop", plain, shaped, leaks)]);
        }
        let (mut rows, shaped) = (Vec::new(), site.measure(client.address, [7443, 7443], mode)?);
        for (name, (_, audit)) in ["the outer hop", "the inner hop"].into_iter().zip(&shaped.hops) {
            println!("   {name}: {audit}");
            audit.expect(name, "pass")?;
        }
        if let Some(plain) = plain {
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
    fn new(pacer: &'a Pacer, scratch: &'a Scratch, link: Link) -> Result<Self> {
        let back = Namespace::new()?;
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

    /// Does `work` with a plain TCP relay at each end of each hop. It gets the front end's address, and both hops' ports.
    fn unshaped<T>(&self, work: impl FnOnce(SocketAddr, [u16; 2]) -> Result<T>) -> Result<T> {
        let (outer, inner) = (SocketAddr::new(Link::SERVER_V4, 80), SocketAddr::new(BACK, 11212));
        let _relays = [
            relay(&self.link.server, outer, Scheme::Http.address())?,
            relay(&self.link.server, CACHE, inner)?,
            relay(&self.back, inner, CACHE)?,
        ];
        work(outer, [outer.port(), inner.port()])
    }

    fn measure(&self, front: SocketAddr, ports: [u16; 2], mode: Mode) -> Result<Measurement> {
        let start = |device, port| Sampler::start(self.scratch, &self.link.server, device, port, GAP);
        let (mut outer, mut inner) = (start(Link::DEVICE, ports[0])?, start(INNER, ports[1])?);
        let (mut times, mut failures) = (Vec::new(), Vec::new());
        let label = |request: &(&'static str, Page)| request.0.trim_start_matches("/pages/");
        for (request, is_planted) in
            shuffled_with_plants(&REQUESTS, if mode == Mode::Full { 500 } else { 50 })
        {
            // The planted leak is a client that asks again.
            let fetch =
                || (0..=u8::from(is_planted)).try_fold(Duration::ZERO, |_, _| self.fetch(front, request));
            let label = if is_planted { PLANTED } else { label(request) };
            // A stall can make a call late. That must not show on the wire, so the fetch is judged with the rest.
            match inner.sample(label, || outer.sample(label, || Ok(fetch())))? {
                Ok(time) => times.push(time),
                Err(error) => failures.push(error),
            }
        }
        ensure!(20 * failures.len() <= times.len(), "{} fetches failed: {:#}", failures.len(), failures[0]);
        let audit = |sampler: Sampler| -> Result<_> {
            let samples = sampler.finish()?;
            Ok((samples.bytes, samples.audit_beside_plant(self.pacer, &REQUESTS.each_ref().map(label))?))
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
