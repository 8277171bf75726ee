//! Chromium loads pages through `pacer connect --socks`, in a class that `pacer profile` sized from its loads.

mod site;

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use pacer_build::tools::{CHROMIUM, ETHTOOL, NGINX, OPENSSL, TCPDUMP};
use pacer_rig::audit::{Audit, Sampler, shuffled};
use pacer_rig::chromium::Chromium;
use pacer_rig::netns::Link;
use pacer_rig::pacer::Pacer;
use pacer_rig::recipe::Recipe;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;

use self::site::{PAGES, PORT, Site};
use super::row::{Accuracy, Leaks, Pair, Row};
use super::{Length, Service};

pub(super) const SERVICE: Service = Service {
    name: "browsing",
    claim: "Chromium loads pages from two hosts over HTTP/2 with no failed request, in a profiled class",
    tools: &[CHROMIUM, ETHTOOL, NGINX, OPENSSL, TCPDUMP],
    run: |pacer, length| Scratch::with(|scratch| run(pacer, scratch, length)),
};

/// Between recorded loads. It is longer than the recipe's `--idle`.
const PAUSE: Duration = Duration::from_millis(500);
/// The silence that ends an audited load.
const GAP: Duration = Duration::from_millis(100);

fn run(pacer: &Pacer, scratch: &Scratch, length: Length) -> Result<Vec<Row>> {
    let link = Link::new()?;
    link.disable_offloads()?;
    let site = Site::start(scratch, &link.server)?;
    let recipe = Recipe::open("browsing", pacer, scratch)?;
    let browse = |more: &[&str]| {
        let mut command = recipe.command(&link.client, "chromium")?;
        command.arg(format!("--ignore-certificate-errors-spki-list={}", site.nginx.key_digest()?)).args(more);
        Chromium::start(scratch, &command)
    };

    recipe.run(&link.client, "keygen")?;
    let mut browser = browse(&[])?;
    let recorder = recipe.start(&link.server, "--record")?;
    let client = recipe.start(&link.client, "connect")?;
    for page in shuffled(&PAGES, if length == Length::Full { 10 } else { 1 }) {
        site.load(&mut browser, page)?;
        thread::sleep(PAUSE);
    }
    drop((client, recorder));
    let figures = recipe.run(&link.server, "profile")?;
    let classes = fs::read_to_string(recipe.dir.join("classes.toml"))?;
    ensure!(classes.contains("\nlease = "), "pacer profile wrote no lease:\n{classes}");

    let server = recipe.start(&link.server, "--classes classes.toml")?;
    let client = recipe.start(&link.client, "connect")?;
    for page in &PAGES {
        site.load(&mut browser, page)?;
    }
    if length == Length::Short {
        return Ok(Vec::new());
    }

    println!("{figures}");
    let measure = |browser: &mut Chromium, port| -> Result<(Duration, u64, Audit)> {
        let mut sampler = Sampler::start(scratch, &link.client, Link::DEVICE, port, GAP)?;
        site.load(browser, &PAGES[0])?;
        sampler.wait_for_quiet()?;
        let loads = shuffled(&PAGES, 20)
            .into_iter()
            .map(|page| sampler.sample(page.name, || site.load(browser, page)));
        let times = loads.collect::<Result<Vec<_>>>()?;
        let samples = sampler.finish()?;
        Ok((median(times), samples.bytes, samples.audit(pacer)?))
    };
    let shaped = measure(&mut browser, server.address.port())?;
    let leaks = Leaks::of([&server, &client])?;
    drop((browser, client, server));
    let rules = format!("--host-resolver-rules=MAP *.example.test {}:{PORT}", Link::SERVER_V4);
    let plain = measure(&mut browse(&["--no-proxy-server", &rules])?, PORT)?;

    Ok(vec![Row {
        name: "Chromium, a page".into(),
        latency: Pair { plain: plain.0, shaped: shaped.0 },
        bytes: Pair { plain: plain.1, shaped: shaped.1 },
        leaks,
        audit: Some(Accuracy::judge("pages", &plain.2, &shaped.2)?),
    }])
}
