//! `pacer tune` on Python's documentation, and Chromium on pages that were kept from it.
//!
//! The peer is the lease that the last release's `pacer profile` fits to Chromium's own loads, as it was fitted and doubled.

use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use pacer_abi::{Class, Name, Schedule};
use pacer_build::tools::{self, CHROMIUM, CURL, ETHTOOL, IP, NGINX, NSENTER, OPENSSL, TCPDUMP};
use pacer_config::ClassSet;
use pacer_rig::audit::{Audit, Sampler, shuffled};
use pacer_rig::chromium::Chromium;
use pacer_rig::curl::{self, CurlExt};
use pacer_rig::netns::Link;
use pacer_rig::nginx::Nginx;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::process::CommandExt;
use pacer_rig::scratch::Scratch;
use pacer_rig::stats::median;
use walkdir::WalkDir;

use crate::leaks::off_the_shapers_core;

const ROOT: &str = "/usr/share/doc/python3/html";
const WEB: SocketAddr = SocketAddr::new(Link::SERVER_V4, 8080);
const TUNNEL: SocketAddr = SocketAddr::new(Link::SERVER_V4, 7443);
/// The pages that nothing is fitted to, those that the release's profiler sees, and those of the first kind that are audited.
const HELD_OUT: usize = 50;
const RECORDED: usize = 30;
const AUDITED: usize = 5;
const TIME_LIMIT: Duration = Duration::from_secs(300);
/// The silence that ends a load.
const GAP: Duration = Duration::from_millis(250);

/// The class and the options of the release's browsing recipe.
const RECORDING_CLASS: &str = "[class.default]\nsteady = true\nspacing = '500us'\nup_spacing = '4ms'\n[shaper]\nepoch = '4ms'\nspin = false\n";
const PROFILE_OPTIONS: [&str; 6] = ["--overrun-rate", "5%", "--slowdown", "1.5", "--idle", "400"];

/// Fails unless the site and the tools are installed.
pub fn require() -> Result<()> {
    ensure!(Path::new(ROOT).is_dir(), "{ROOT} is missing; install Debian's python3-doc");
    tools::require(&[CHROMIUM, CURL, ETHTOOL, IP, NGINX, NSENTER, OPENSSL, TCPDUMP])
}

/// Tunes, and then runs the parts that `only` lists with commas, or all: `files`, `cold`, `warm` and `audit`.
pub fn run(pacer: &Pacer, only: &str) -> Result<()> {
    const PARTS: [&str; 4] = ["files", "cold", "warm", "audit"];
    let parts: Vec<_> = if only.is_empty() { PARTS.into() } else { only.split(',').collect() };
    ensure!(parts.iter().all(|part| PARTS.contains(part)), "the parts are {}", PARTS.join(", "));
    Scratch::with(|scratch| {
        let link = Link::new()?;
        link.disable_offloads()?;
        let directives = format!("listen {WEB}; root {ROOT}; include /etc/nginx/mime.types;");
        let _nginx = off_the_shapers_core(|| Nginx::start_with(scratch, &link.server, &[], &directives))?;
        let bench = Bench::new(pacer, scratch, &link)?;
        let (tuned, cheaper) = (bench.tune(0.01)?, bench.tune(0.05)?);
        parts.into_iter().try_for_each(|part| match part {
            "files" => bench.fetch_files(&tuned),
            "audit" => bench.audit(&tuned),
            cache => bench.compare(&tuned, &cheaper, cache == "cold"),
        })
    })
}

struct Bench<'a> {
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    link: &'a Link,
    key: PathBuf,
    /// Relative to the root.
    files: Vec<String>,
    /// Those that are pages, shuffled.
    pages: Vec<String>,
}

impl<'a> Bench<'a> {
    fn new(pacer: &'a Pacer, scratch: &'a Scratch, link: &'a Link) -> Result<Self> {
        let mut files = Vec::new();
        for entry in WalkDir::new(ROOT).follow_links(true).sort_by_file_name() {
            let entry = entry?;
            if entry.file_type().is_file() {
                files.push(entry.path().strip_prefix(ROOT)?.display().to_string());
            }
        }
        let mut pages: Vec<_> = files.iter().filter(|file| file.ends_with(".html")).cloned().collect();
        fastrand::Rng::with_seed(1).shuffle(&mut pages);
        Ok(Self { pacer, scratch, link, key: pacer.keygen(scratch)?, files, pages })
    }

    /// Runs `pacer tune` on a root that lacks the held-out pages, and returns its classes.
    fn tune(&self, overrun_rate: f64) -> Result<ClassSet> {
        let (root, out) = (self.scratch.path("root"), self.scratch.path("tuned"));
        for file in self.files.iter().filter(|file| !self.pages[..HELD_OUT].contains(file)) {
            fs::create_dir_all(root.join(file).parent().context("a file has no folder")?)?;
            symlink(Path::new(ROOT).join(file), root.join(file))?;
        }
        let (mut tune, start) = (self.pacer.command(), Instant::now());
        tune.args(["tune", "--to", &WEB.to_string(), "--root"]).arg(root).arg("--out").arg(&out);
        // As many pages may renew as at this rate on the whole site.
        let rate = overrun_rate * self.pages.len() as f64 / (self.pages.len() - HELD_OUT) as f64;
        self.link.server.enter(tune.args(["--overrun-rate", &rate.to_string()])).run()?;
        let classes = ClassSet::load(out.join("classes.toml"))?;
        println!("\n{}\npacer tune took {:.0?}", classes.classes_toml(), start.elapsed());
        ensure!(start.elapsed() < TIME_LIMIT, "that is over {TIME_LIMIT:?}");
        Ok(classes)
    }

    fn serve(&self, pacer: &Pacer, classes: &str, log: Option<&Path>) -> Result<Endpoint> {
        let mut serve = pacer.serve(TUNNEL, WEB, &self.key, &self.scratch.write("classes.toml", classes)?);
        serve.args(log.iter().flat_map(|log| [Path::new("--record"), log]));
        pacer.start(self.scratch, "serve", &mut self.link.server.enter(&serve))
    }

    fn connect(&self, pacer: &Pacer, class: Name) -> Result<Endpoint> {
        let mut connect = self.link.client.enter(&pacer.connect(TUNNEL, &self.key));
        pacer.dial(self.scratch, connect.args(["--class", class.as_str()]))
    }

    fn browser(&self) -> Result<Chromium> {
        let mut command = CHROMIUM.command();
        command.args(["about:blank", "--no-proxy-server", "--disable-background-networking"]);
        Chromium::start(self.scratch, &self.link.client.enter(&command))
    }

    /// Compares each file with what curl gets through a tunnel.
    fn fetch_files(&self, tuned: &ClassSet) -> Result<()> {
        const CLIENTS: usize = 8;
        let _server = self.serve(self.pacer, &tuned.classes_toml(), None)?;
        let copies = self.scratch.path("copies");
        let clients =
            (0..CLIENTS).map(|_| self.connect(self.pacer, Name::DEFAULT)).collect::<Result<Vec<_>>>()?;
        let fetch = |first: usize| {
            let mut curl = curl::command();
            curl.args(["--parallel", "--parallel-max", "3", "--create-dirs"]);
            for file in self.files.iter().skip(first).step_by(CLIENTS) {
                curl.download(&format!("http://{}/{file}", clients[first].address), &copies.join(file));
            }
            self.link.client.enter(&curl).read().map(drop)
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..CLIENTS).map(|first| scope.spawn(move || fetch(first))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("curl's thread does not panic"))
        })?;
        for file in &self.files {
            ensure!(
                fs::read(copies.join(file))? == fs::read(Path::new(ROOT).join(file))?,
                "{file} came out changed"
            );
        }
        println!("\nAll {} files came through whole.", self.files.len());
        Ok(())
    }

    /// The class that the release fits to Chromium's loads of other pages than the held-out ones.
    fn fit_as_released(&self, is_cold: bool) -> Result<ClassSet> {
        let (released, log) = (pacer_compat::released_pacer()?, self.scratch.path("loads.log"));
        let server = self.serve(&released, RECORDING_CLASS, Some(&log))?;
        let (client, mut browser) = (self.connect(&released, Name::DEFAULT)?, self.browser()?);
        for page in &self.pages[HELD_OUT..][..RECORDED] {
            load(&mut browser, client.address, page, is_cold)?;
            thread::sleep(Duration::from_millis(600));
        }
        drop((browser, client, server));
        Ok(ClassSet::parse(
            &released.command().arg("profile").arg(log).args(PROFILE_OPTIONS).read()?,
            "its classes",
        )?)
    }

    /// Loads each held-out page in each class by turns, so that all meet the same machine.
    fn compare(&self, tuned: &ClassSet, cheaper: &ClassSet, is_cold: bool) -> Result<()> {
        let (mut classes, fitted) = (tuned.clone(), self.fit_as_released(is_cold)?.classes[0]);
        let name = Name::new("cheaper").context("a bad name")?;
        classes.push(Class { name, ..cheaper.classes[0] }, cheaper.options_of(Name::DEFAULT));
        for (name, factor) in [("fitted", 1), ("doubled", 2)] {
            let (mut class, Schedule::Steady(mut steady)) = (fitted, fitted.schedule) else {
                bail!("{fitted:?} is not steady")
            };
            steady.lease = steady.lease.map(|lease| factor * lease);
            (class.name, class.schedule) = (Name::new(name).context("a bad name")?, Schedule::Steady(steady));
            classes.classes.push(class);
        }
        let _server = self.serve(self.pacer, &classes.classes_toml(), None)?;
        let clients = classes
            .classes
            .iter()
            .map(|class| self.connect(self.pacer, class.name))
            .collect::<Result<Vec<_>>>()?;
        let addresses: Vec<_> = clients.iter().map(|client| client.address).chain([WEB]).collect();
        let mut sampler = Sampler::start(self.scratch, &self.link.client, Link::DEVICE, TUNNEL.port(), GAP)?;
        let (mut browser, mut loads) = (self.browser()?, vec![Vec::new(); addresses.len()]);
        // The plain loads come last, since each change of host would cost Chromium a new process.
        let (mut turns, plain) = (Vec::new(), clients.len());
        for (place, page) in self.pages[..HELD_OUT].iter().enumerate() {
            turns.extend((place..place + plain).map(|turn| (page, turn % plain)));
        }
        turns.extend(self.pages[..HELD_OUT].iter().map(|page| (page, plain)));
        for (page, class) in turns {
            let before = self.link.bytes()?;
            let time = load(&mut browser, addresses[class], page, is_cold)?;
            thread::sleep(GAP);
            sampler.wait_for_quiet()?;
            loads[class].push((time.as_secs_f64() * 1e3, self.link.bytes()? - before));
        }

        let cache = if is_cold { "An empty cache for each load" } else { "One cache for all loads" };
        println!("\n{cache}. No request failed. The release fitted {:?}", fitted.schedule);
        println!(
            "| class | kB, mean | ms, median | ms, mean | loads of more than one lease |\n| --- | --- | --- | --- | --- |"
        );
        for (name, loads) in ["tuned", "tuned for 5%", "released, as fitted", "released, doubled", "plain"]
            .into_iter()
            .zip(&loads)
        {
            let (times, bytes): (Vec<f64>, Vec<u64>) = loads.iter().copied().unzip();
            let one_lease = bytes.iter().min().copied().unwrap_or(0);
            let longer = bytes.iter().filter(|&&bytes| 2 * bytes > 3 * one_lease).count();
            println!(
                "| {name} | {} | {:.0} | {:.0} | {} |",
                bytes.iter().sum::<u64>() / 1000 / HELD_OUT as u64,
                median(times.iter().copied()),
                times.iter().sum::<f64>() / HELD_OUT as f64,
                if name == "plain" { String::new() } else { format!("{longer} of {HELD_OUT}") }
            );
        }
        Ok(())
    }

    /// Audits whole loads of held-out pages, from the smallest to the largest, with an empty cache.
    fn audit(&self, tuned: &ClassSet) -> Result<()> {
        let sized = self.pages[..HELD_OUT]
            .iter()
            .map(|page| Ok((Path::new(ROOT).join(page).metadata()?.len(), page)));
        let mut sized = sized.collect::<Result<Vec<_>>>()?;
        sized.sort_unstable();
        let pages: Vec<_> = (0..AUDITED).map(|step| sized[step * (HELD_OUT - 1) / (AUDITED - 1)]).collect();
        println!("\nThe audit of {pages:?}");

        let server = self.serve(self.pacer, &tuned.classes_toml(), None)?;
        let client = off_the_shapers_core(|| self.connect(self.pacer, Name::DEFAULT))?;
        let mut browser = off_the_shapers_core(|| self.browser())?;
        let mut observe = |address, port| -> Result<Audit> {
            let mut sampler = Sampler::start(self.scratch, &self.link.client, Link::DEVICE, port, GAP)?;
            load(&mut browser, address, pages[0].1, true)?;
            sampler.wait_for_quiet()?;
            for (_, page) in shuffled(&pages, 20) {
                sampler.sample(&page.replace('/', "-"), || load(&mut browser, address, page, true))?;
            }
            sampler.finish()?.audit(self.pacer)
        };
        let shaped = observe(client.address, server.address.port())?;
        println!("   tuned: {shaped}\n   loads of unusual sizes or counts: {}", shaped.json["odd_shapes"]);
        let plain = observe(WEB, WEB.port())?;
        println!("   plain: {plain}");
        plain.expect("the plain loads", "leak").and(shaped.expect("the tuned loads", "pass"))
    }
}

/// Returns the time until the load event, and fails if any request did.
fn load(browser: &mut Chromium, address: SocketAddr, page: &str, is_cold: bool) -> Result<Duration> {
    if is_cold {
        browser.clear_cache()?;
    }
    browser.load(&format!("http://{address}/{page}"))?;
    let entries = browser.evaluate(
        "performance.getEntries().filter(entry => 'responseStatus' in entry).map(entry => entry.toJSON())",
    )?;
    let entries = entries.as_array().context("the page has no timings")?;
    // The site has a few pictures on other hosts, which no namespace here can reach.
    let own = entries
        .iter()
        .filter(|entry| entry["name"].as_str().is_some_and(|url| url.contains(&address.to_string())));
    for entry in own {
        ensure!(entry["responseStatus"] == 200, "a request of {page} failed: {entry}");
    }
    let millis = entries.iter().find_map(|entry| entry["loadEventStart"].as_f64());
    Ok(Duration::from_secs_f64(millis.context("the page has no load time")? / 1e3))
}
