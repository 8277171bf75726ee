//! Chromium loads pages through `pacer connect --socks`, in a class that `pacer profile` sized from its loads.

mod site;

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use pacer_abi::{Schedule, Steady};
use pacer_build::tools::{CHROMIUM, ETHTOOL, NGINX, OPENSSL, TCPDUMP};
use pacer_config::ClassSet;
use pacer_rig::audit::{Audit, PLANTED, Sampler, shuffled, shuffled_with_plants};
use pacer_rig::chromium::Chromium;
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::recipe::Recipe;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;

use self::site::{PAGES, PORT, Site};
use super::row::{Accuracy, Leaks, Pair, Row, measure};
use super::{Mode, Service};
use crate::leaks;

pub(super) const SERVICE: Service = Service {
    name: "browsing",
    claim: "Chromium's page loads in a profiled class pass the audit, and a planted leak does not",
    tools: &[CHROMIUM, ETHTOOL, NGINX, OPENSSL, TCPDUMP],
    run: |pacer, mode| Scratch::with(|scratch| run(pacer, scratch, mode)),
};

/// Between recorded loads. It is longer than the recipe's `--idle`.
const PAUSE: Duration = Duration::from_millis(500);
/// The least silence that ends an audited load.
const GAP: Duration = Duration::from_millis(100);

fn run(pacer: &Pacer, scratch: &Scratch, mode: Mode) -> Result<Vec<Row>> {
    let link = mode.link()?;
    let site = off_the_shapers_core(mode, || Site::start(scratch, &link.server))?;
    let recipe = Recipe::open("browsing", pacer, scratch)?;
    let browse = |more: &[&str]| {
        let mut command = recipe.command(&link.client, "chromium")?;
        command.arg(format!("--ignore-certificate-errors-spki-list={}", site.nginx.key_digest()?)).args(more);
        off_the_shapers_core(mode, || Chromium::start(scratch, &command))
    };

    recipe.run(&link.client, "keygen")?;
    let mut browser = browse(&[])?;
    let recorder = recipe.start(&link.server, "--record")?;
    let client = off_the_shapers_core(mode, || recipe.start(&link.client, "connect"))?;
    for page in shuffled(&PAGES, if mode == Mode::Short { 3 } else { 10 }) {
        site.load(&mut browser, page)?;
        thread::sleep(PAUSE);
    }
    drop((client, recorder));
    let figures = recipe.run(&link.server, "profile")?;
    let (lease, gap) = lease_and_gap(&recipe.dir.join("classes.toml"))?;

    let server = recipe.start(&link.server, "--classes classes.toml")?;
    let client = off_the_shapers_core(mode, || recipe.start(&link.client, "connect"))?;
    site.load(&mut browser, &PAGES[0])?;

    println!("{figures}");
    let rules = format!("--host-resolver-rules=MAP *.example.test {}:{PORT}", Link::SERVER_V4);
    if mode == Mode::Mobile {
        // Each load waits for the last one's lease to lapse, as a reader's would.
        let time = |browser: &mut _| -> Result<_> {
            let mut times = Vec::new();
            thread::sleep(lease);
            let (_, bytes) = measure(&link, 20, |round| {
                times.push(site.load(browser, &PAGES[round % PAGES.len()])?);
                thread::sleep(lease);
                Ok(())
            })?;
            Ok((median(times), bytes))
        };
        let (shaped, leaks) = (time(&mut browser)?, Leaks::of([&server, &client])?);
        drop((browser, client, server));
        return Ok(vec![Row::new(
            "Chromium, a page",
            time(&mut browse(&["--no-proxy-server", &rules])?)?,
            shaped,
            leaks,
        )]);
    }
    let observe = |browser: &mut Chromium, port| -> Result<(Duration, u64, Audit)> {
        let mut sampler = Sampler::start(scratch, &link.client, Link::DEVICE, port, gap)?;
        site.load(browser, &PAGES[0])?;
        sampler.wait_for_quiet()?;
        let rounds = if mode == Mode::Full { 100 } else { 20 };
        let mut times = Vec::new();
        for (page, is_planted) in shuffled_with_plants(&PAGES, rounds) {
            let load = || {
                // The planted leak is a page that loads again when its lease has lapsed.
                if is_planted {
                    let start = Instant::now();
                    site.load(browser, page)?;
                    thread::sleep((lease + gap).saturating_sub(start.elapsed()));
                }
                site.load(browser, page)
            };
            times.push(sampler.sample(if is_planted { PLANTED } else { page.name }, load)?);
        }
        let (samples, labels) = (sampler.finish()?, PAGES.each_ref().map(|page| page.name));
        Ok((median(times), samples.bytes, samples.audit_beside_plant(pacer, &labels)?))
    };
    let shaped = observe(&mut browser, server.address.port())?;
    if mode == Mode::Short {
        println!("   {}", shaped.2);
        return shaped.2.expect("the page loads", "pass").and(Ok(Vec::new()));
    }
    let leaks = Leaks::of([&server, &client])?;
    drop((browser, client, server));
    let plain = observe(&mut browse(&["--no-proxy-server", &rules])?, PORT)?;

    Ok(vec![Row {
        name: "Chromium, a page".into(),
        latency: Pair { plain: plain.0, shaped: shaped.0 },
        bytes: Pair { plain: plain.1, shaped: shaped.1 },
        leaks,
        audit: Some(Accuracy::judge("pages", &plain.2, &shaped.2)?),
    }])
}

/// Starts a program that handles the pages. The check leaves the server's shaper a core of its own, as a deployment must:
/// on a shared one, the page moves its packets by half a microsecond. The benchmarks time loads, and use every core.
fn off_the_shapers_core<T>(mode: Mode, start: impl FnOnce() -> Result<T>) -> Result<T> {
    if mode == Mode::Short { leaks::off_the_shapers_core(start) } else { start() }
}

/// The lease of the first class in a file, and a silence that its tail does not have in it.
fn lease_and_gap(file: &Path) -> Result<(Duration, Duration)> {
    match ClassSet::load(file)?.classes[0].schedule {
        Schedule::Steady(Steady { lease: Some(lease), spacing, .. }) => {
            Ok((Duration::from_nanos(lease), GAP.max(Duration::from_nanos(3 * spacing))))
        }
        other => bail!("{} has no lease: {other:?}", file.display()),
    }
}
