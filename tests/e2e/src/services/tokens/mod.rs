//! Server-sent events from behind nginx to curl, in the class of the `llm` preset.

mod model;

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::channel;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use pacer_build::tools::{CURL, NGINX, OPENSSL, TCPDUMP};
use pacer_rig::audit::{Audit, Sampler, shuffled};
use pacer_rig::curl::CurlExt;
use pacer_rig::netns::Link;
use pacer_rig::nginx::Nginx;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::recipe::Recipe;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;

use super::row::{Accuracy, Leaks, Pair, Row, measure};
use super::{Mode, Service};

pub(super) const SERVICE: Service = Service {
    name: "tokens",
    claim: "each event reaches curl before the next is sent",
    tools: &[CURL, NGINX, OPENSSL, TCPDUMP],
    run,
};

/// The preset's longest time between the server's slots.
const SLOT: Duration = Duration::from_millis(20);
/// An audit in the preset's own leases would take minutes, so the benchmark shortens them.
const SHORTER: [(&str, &str); 2] =
    [(r#"lease = "15s""#, r#"lease = "4s""#), (r#"linger = "2s""#, r#"linger = "1s""#)];
/// The server's slots in one of those: two seconds at 8 ms, and two at 14 ms.
const LEASE_CELLS: u64 = 250 + 143;
/// Where nginx also listens, for the runs without Pacer.
const PLAIN: SocketAddr = SocketAddr::new(Link::SERVER_V4, 8081);
/// Numbers of those leases, and lengths of answers that last as many.
const GROUPS: [(u64, &[usize]); 2] = [(1, &[16, 32, 54, 85]), (2, &[170, 200, 230, 260])];
const MEDIAN_ANSWER: usize = 129;
const SAMPLES: usize = 80;
/// Samples are taken side by side, each in a tunnel of its own. Many more would overload two cores.
const TUNNELS: usize = 16;
const STAGGER: Duration = Duration::from_millis(23);
const FIRST_CURL_PORT: u16 = 20_000;
const QUIET: Duration = Duration::from_millis(700);
const TIMED_ROUNDS: usize = 3;

fn run(pacer: &Pacer, mode: Mode) -> Result<Vec<Row>> {
    Scratch::with(|scratch| {
        let (link, recipe) = (mode.link()?, Recipe::open("tokens", pacer, scratch)?);
        let (ack, acks) = channel();
        let listener = link.server.open(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 8000)))?;
        let _model = model::serve(listener, (mode == Mode::Short).then_some(acks))?;
        let site = format!("include {}; listen {PLAIN};", recipe.dir.join("stream.conf").display());
        let _nginx = Nginx::start_with(scratch, &link.server, &[], &site)?;

        recipe.run(&link.server, "pacer init")?;
        recipe.run(&link.server, "pacer doctor")?;
        let serve = || recipe.start(&link.server, "pacer serve");
        if mode == Mode::Full {
            shorten_leases(&recipe.dir.join("classes.toml"))?;
            return Bench::start(pacer, scratch, &link, &recipe, serve()?)?.run();
        }
        let (serve, connect) = (serve()?, recipe.start(&link.client, "pacer connect")?);
        if mode == Mode::Mobile {
            let [plain, shaped] = [PLAIN, connect.address].map(|address| {
                measure(&link, 5, |_| {
                    let mut curl = recipe.command(&link.client, "curl")?;
                    curl.connect_to(address);
                    model::ask(curl, MEDIAN_ANSWER, || ())
                })
            });
            return Ok(vec![Row::new(
                "Tokens, a median answer",
                plain?,
                shaped?,
                Leaks::of([&serve, &connect])?,
            )]);
        }
        // If the model has gone, the answer falls short.
        model::ask(recipe.command(&link.client, "curl")?, 50, || ack.send(()).unwrap_or_default())?;
        ensure!(Leaks::of([&serve, &connect])?.resets == 0, "a flow was reset");
        Ok(Vec::new())
    })
}

fn shorten_leases(classes: &Path) -> Result<()> {
    let mut text = fs::read_to_string(classes)?;
    for (old, new) in SHORTER {
        ensure!(text.contains(old), "the preset no longer has {old}");
        text = text.replace(old, new);
    }
    Ok(fs::write(classes, text)?)
}

struct Bench<'a> {
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    link: &'a Link,
    recipe: &'a Recipe<'a>,
    serve: Endpoint,
    /// Each `connect`, and its UDP port.
    tunnels: Vec<(Endpoint, u16)>,
    curl_port: Cell<u16>,
}

/// What an observer made of a group of answers.
struct Observed {
    audit: Audit,
    bytes: u64,
    /// The median time to the last token.
    latency: Duration,
}

impl<'a> Bench<'a> {
    fn start(
        pacer: &'a Pacer,
        scratch: &'a Scratch,
        link: &'a Link,
        recipe: &'a Recipe<'a>,
        mut serve: Endpoint,
    ) -> Result<Self> {
        let (key, mut tunnels) = (recipe.dir.join("keys/client.key"), Vec::new());
        let marker = format!("the tunnel with {}:", Link::CLIENT_V4);
        for index in 0..TUNNELS {
            let end = pacer.start(
                scratch,
                "connect",
                &mut link.client.enter(&pacer.connect(serve.address, &key)),
            )?;
            let port = serve.process.wait_for("a tunnel", |serve| {
                let log = serve.log()?;
                Ok(log
                    .split(&marker)
                    .nth(index + 1)
                    .and_then(|rest| rest.split_once(" is up")?.0.parse().ok()))
            })?;
            tunnels.push((end, port));
        }
        Ok(Self { pacer, scratch, link, recipe, serve, tunnels, curl_port: Cell::new(FIRST_CURL_PORT) })
    }

    fn run(&self) -> Result<Vec<Row>> {
        let delays = self.delays()?;
        // The timed answers' leases run out meanwhile.
        let plain: Vec<_> =
            GROUPS.iter().map(|(_, counts)| self.observe(counts, false)).collect::<Result<_>>()?;
        let mut rows = Vec::new();
        for ((leases, counts), plain) in GROUPS.into_iter().zip(plain) {
            let (leaks_before, cells_before) = (self.leaks()?, self.cells()?);
            let shaped = self.observe(counts, true)?;
            let name = format!("tokens: answers of {} to {}", counts[0], counts[counts.len() - 1]);
            let accuracy = Accuracy::judge(&name, &plain.audit, &shaped.audit)?;
            for (after, before) in self.cells()?.into_iter().zip(cells_before) {
                // A busy machine adds a few probes.
                let (cells, slots) = (after - before, (SAMPLES / TUNNELS) as u64 * leases * LEASE_CELLS);
                ensure!((slots..slots + slots / 10).contains(&cells), "{slots} slots had {cells} cells");
            }
            rows.push(Row {
                name,
                latency: Pair { plain: plain.latency, shaped: shaped.latency },
                bytes: Pair { plain: plain.bytes, shaped: shaped.bytes },
                leaks: self.leaks()?.since(leaks_before),
                audit: Some(accuracy),
            });
        }
        // The rest is left to the scheduler, which delays plain tokens too.
        let p99 = delays[delays.len() * 99 / 100];
        ensure!(p99 <= 2 * SLOT, "one token in 100 was {p99:.1?} later than plain, over two slots");
        Ok(rows)
    }

    /// How much later each token arrives than it does plain, in rising order. Each answer starts a lease.
    fn delays(&self) -> Result<Vec<Duration>> {
        let rounds = |shaped| -> Result<Vec<_>> {
            (0..TIMED_ROUNDS)
                .map(|index| model::ask(self.curl(index, shaped)?.0, MEDIAN_ANSWER, || ()))
                .collect()
        };
        let (plain, shaped) = (rounds(false)?, rounds(true)?);
        let delays_of = |token: usize| {
            let plain = median(plain.iter().map(|times| times[token]));
            shaped.iter().map(move |times| times[token].saturating_sub(plain))
        };
        let first = delays_of(0).max().context("no answer was timed")?;
        let mut all: Vec<_> = (0..MEDIAN_ANSWER).flat_map(delays_of).collect();
        all.sort();
        let [p50, p99, worst] = [all.len() / 2, all.len() * 99 / 100, all.len() - 1].map(|rank| all[rank]);
        println!(
            "   {} tokens, later than plain by: median {p50:.1?}, 99% {p99:.1?}, all {worst:.1?}, first \
             tokens {first:.1?}; two slots are {:?}",
            all.len(),
            2 * SLOT
        );
        Ok(all)
    }

    /// Captures answers of each length in `counts`, and audits them.
    fn observe(&self, counts: &[usize], shaped: bool) -> Result<Observed> {
        let port = if shaped { self.serve.address.port() } else { PLAIN.port() };
        let mut sampler = Sampler::start(self.scratch, &self.link.client, Link::DEVICE, port, QUIET)?;
        let mut ends = Vec::new();
        let order = shuffled(counts, SAMPLES / counts.len());
        for wave in order.chunks(if shaped { TUNNELS } else { SAMPLES }) {
            let (start, mut samples, mut readers) = (SystemTime::now(), Vec::new(), Vec::new());
            for (index, &&count) in wave.iter().enumerate() {
                let (curl, port) = self.curl(index, shaped)?;
                samples.push((count, port));
                readers.push(thread::spawn(move || model::ask(curl, count, || ())));
                thread::sleep(STAGGER);
            }
            for reader in readers {
                ends.extend(reader.join().map_err(|_| anyhow!("a reader panicked"))??.pop());
            }
            sampler.wait_for_quiet()?;
            for (count, port) in samples {
                sampler.add(&count.to_string(), start..SystemTime::now(), Some(port));
            }
        }
        let samples = sampler.finish()?;
        Ok(Observed { audit: samples.audit(self.pacer)?, bytes: samples.bytes, latency: median(ends) })
    }

    /// The recipe's curl, sent through tunnel `index` or else straight to nginx, and its port on the link.
    fn curl(&self, index: usize, shaped: bool) -> Result<(Command, u16)> {
        let mut curl = self.recipe.command(&self.link.client, "curl")?;
        let (address, port) = if shaped {
            (self.tunnels[index].0.address, self.tunnels[index].1)
        } else {
            // A port that has been used may be in TIME-WAIT.
            let port = self.curl_port.replace(self.curl_port.get() + 1);
            curl.args(["--local-port", &port.to_string()]);
            (PLAIN, port)
        };
        curl.connect_to(address);
        Ok((curl, port))
    }

    fn cells(&self) -> Result<Vec<u64>> {
        self.tunnels.iter().map(|(end, _)| end.count("/traffic/cells_received")).collect()
    }

    fn leaks(&self) -> Result<Leaks> {
        Leaks::of(self.tunnels.iter().map(|(end, _)| end).chain([&self.serve]))
    }
}
