//! Records nginx, fits a class by each recipe, and runs both on new requests.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use pacer_rig::http::Page;
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::CommandExt;
use pacer_rig::rig::Rig;
use pacer_rig::stats::median;
use pacer_rig::tcp::ANY_PORT;
use serde_json::Value;

const GENEROUS: &str = "[class.default]\ndelay = \"100ms\"\nspacing = \"200us\"\ncells = 60\n\
                        overrun = \"extend\"\nleak_budget = 100000\n";
const PAGES: usize = 600;
const RECORDED: usize = 1500;
const FRESH: usize = 600;
const CLIENTS: usize = 8;

/// Measures, and prints the figures.
pub fn run(pacer: &Pacer) -> Result<()> {
    println!("Schedules fitted to {RECORDED} requests to nginx, for an overrun rate of 1%");
    let pages = site();
    Rig::with(pacer, |rig| {
        let _nginx = Nginx::start(rig.scratch, &rig.link.server, &pages)?;
        let log = rig.scratch.path("site.log");
        let (failures, _) = visit(rig, GENEROUS, Some(&log), &draw(&pages, 3, RECORDED))?;
        println!("  {failures} failed while they were recorded");

        let profile = |recipe: &str| -> Result<(Value, String)> {
            let out = rig.scratch.path("fitted.toml");
            let mut command = pacer.command();
            command.arg("profile").arg(&log).args(["--json", "--recipe", recipe, "--out"]).arg(&out);
            let json = serde_json::from_str(&command.read()?)?;
            let classes = fs::read_to_string(out)?;
            let kept =
                classes.lines().filter(|line| !line.starts_with("overrun") && !line.starts_with("leak"));
            Ok((json, kept.flat_map(|line| [line, "\n"]).collect()))
        };
        let ((json, by_replay), (_, by_paper)) = (profile("replay")?, profile("paper")?);

        println!(
            "  {:22}{:>10}{:>8}{:>13}  held-out overruns",
            "replayed", "delay, ms", "cells", "duration, ms"
        );
        let trial = |name: &str| -> Result<(f64, f64)> {
            let number = |key: &str| {
                json["classes"][0][name][key].as_f64().with_context(|| format!("no {name}.{key} in {json}"))
            };
            let (delay, duration) = (number("delay_ns")? / 1e6, number("duration_ns")? / 1e6);
            let (cells, overruns, held_out) = (number("cells")?, number("overruns")?, number("held_out")?);
            println!("  {name:22}{delay:>10.1}{cells:>8}{duration:>13.1}  {overruns} of {held_out}");
            Ok((duration, overruns))
        };
        let (_, papers, ours) = (trial("replay")?, trial("paper")?, trial("replay_at_papers_rate")?);
        println!("  at the same rate, the default takes {:.2} of the paper's time", ours.0 / papers.0);

        println!("  {:22}{:>18}  failures", "run on new requests", "median fetch, ms");
        for (name, classes) in [("replay", by_replay), ("paper", by_paper)] {
            let (failures, median) = visit(rig, &classes, None, &draw(&pages, 4, FRESH))?;
            println!("  {name:22}{:>18.1}  {failures} of {FRESH}", median.as_secs_f64() * 1e3);
        }
        ensure!(ours.1 <= papers.1, "the default schedule overran more often than the paper's");
        ensure!(ours.0 < papers.0, "the default schedule is no shorter than the paper's");
        Ok(())
    })
}

/// Half are files of 1 to 400 kB. Half are pages of 1 to 60 kB that take an application 2 to 80 ms.
/// Each range is uniform in its logarithm, and a page's size and time are independent.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small and positive")]
fn site() -> Vec<Page> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut between = |low: f64, high: f64| low * (high / low).powf(random.f64());
    let page = |number: usize| {
        let (size, work) = if number.is_multiple_of(2) {
            (between(1e3, 4e5), 0.0)
        } else {
            (between(1e3, 6e4), between(0.002, 0.08))
        };
        Page { path: format!("/{number}").leak(), size: size as usize, work: Duration::from_secs_f64(work) }
    };
    (0..PAGES).map(page).collect()
}

fn draw(pages: &[Page], seed: u64, count: usize) -> Vec<Page> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| pages[random.usize(..pages.len())]).collect()
}

/// Fetches pages through a tunnel on loopback. Returns how many failed, and the median time of the others.
fn visit(rig: &Rig, classes: &str, log: Option<&Path>, pages: &[Page]) -> Result<(usize, Duration)> {
    let (pacer, host) = (rig.pacer, &rig.link.server);
    let classes = rig.scratch.write("classes.toml", classes)?;
    let mut serve = pacer.serve(ANY_PORT, Scheme::Http.address(), &rig.key, &classes);
    if let Some(log) = log {
        serve.arg("--record").arg(log);
    }
    let mut server = pacer.start(rig.scratch, "serve", &mut host.enter(&serve))?;
    let client = pacer.dial(rig.scratch, &mut host.enter(&pacer.connect(server.address, &rig.key)))?;

    let address = client.address;
    let fetch = |page: &Page| {
        let start = Instant::now();
        page.fetch(host.open(|| std::net::TcpStream::connect(address)).ok()?).ok().map(|()| start.elapsed())
    };
    let times: Vec<_> = thread::scope(|scope| {
        let clients: Vec<_> = (pages.chunks(pages.len().div_ceil(CLIENTS)))
            .map(|share| scope.spawn(|| share.iter().filter_map(fetch).collect::<Vec<_>>()))
            .collect();
        clients.into_iter().flat_map(|client| client.join().expect("a client does not panic")).collect()
    });
    server.process.stop()?;
    ensure!(!times.is_empty(), "every fetch failed");
    Ok((pages.len() - times.len(), median(times)))
}
