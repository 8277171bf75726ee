//! The web experiment of the paper's section 6.3, as `docs/guide/recipes/site.md` sets it up: nginx serves a site
//! in three clusters over HTTPS, unshaped, from padded files, and through Pacer.

mod pages;
mod peak;
mod wrk;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use pacer_build::tools::{CURL, ETHTOOL, IP, NGINX, NSENTER, OPENSSL, TCPDUMP, WRK};
use pacer_rig::audit::{self, Audit, Sampler};
use pacer_rig::curl::{self, CurlExt};
use pacer_rig::netns::{Link, Namespace};
use pacer_rig::nginx::Nginx;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::path::Path;
use pacer_rig::process::{CommandExt, wait_for};
use pacer_rig::recipe::Recipe;
use pacer_rig::scratch::Scratch;

use self::pages::{Cluster, Page};
pub(crate) use self::peak::run as peak;
use self::wrk::Load;
use super::row::{Accuracy, Leaks, Pair, Row, measure};
use super::{Mode, Service};

pub(super) const SERVICE: Service = Service {
    name: "web",
    claim: "a static site's pages arrive intact, each in its cluster's cells",
    tools: &[CURL, ETHTOOL, IP, NGINX, NSENTER, OPENSSL, TCPDUMP, WRK],
    run,
};

const ROUND_TRIP: Duration = Duration::from_millis(20);
/// Where nginx also listens, to be reached without Pacer.
const OPEN_PORT: u16 = 8443;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Variant {
    Unshaped,
    Padded,
    Shaped,
}

const VARIANTS: [(Variant, &str); 3] =
    [(Variant::Unshaped, "unshaped"), (Variant::Padded, "padded files"), (Variant::Shaped, "Pacer")];

fn run(pacer: &Pacer, mode: Mode) -> Result<Vec<Row>> {
    let sizes = if mode == Mode::Short { pages::seeded() } else { pages::wikipedia()? };
    Scratch::with(|scratch| {
        let site = Site::build(pacer, scratch, &sizes)?;
        if mode == Mode::Short {
            return short(&site).map(|()| Vec::new());
        }
        if mode == Mode::Mobile {
            let hosts = site.host(mode.link()?)?;
            let [plain, shaped] = [Variant::Unshaped, Variant::Shaped].map(|variant| {
                measure(&hosts.link, 21, |round| hosts.fetch(variant, &site.trace[round..=round]))
            });
            let leaks = Leaks::of([&hosts.server, &hosts.client])?;
            return Ok(vec![Row::new("A Wikipedia page on a new connection", plain?, shaped?, leaks)]);
        }
        for cluster in &site.clusters {
            println!(
                "   {} pages of up to {} bytes in {} cells",
                cluster.pages.len(),
                cluster.ceiling(),
                cluster.cells
            );
        }
        let (latency, leaks) = latency(&site.host(Link::over(Path::clean(ROUND_TRIP))?)?)?;
        let (audit, bytes) = observe(&site.host(Link::new()?)?)?;
        let audit = Some(Accuracy::judge("one cluster's pages", &audit.plain, &audit.shaped)?);
        ensure!(
            latency.shaped <= 2 * latency.plain,
            "over {ROUND_TRIP:?}, Pacer more than doubles the latency"
        );
        Ok(vec![Row { name: "A Wikipedia page over 20 ms".into(), latency, bytes, leaks, audit }])
    })
}

fn short(site: &Site) -> Result<()> {
    // The recipe's times are for a machine that has nothing else to do.
    site.retime("300ms", "500us")?;
    site.set_classes(&(site.classes()? + "\n[shaper]\nguest_delay = '150ms'\n"))?;
    let hosts = site.host(Link::over(Path::clean(ROUND_TRIP))?)?;
    site.first.check(site.recipe.run(&hosts.link.client, "curl")?.as_bytes())?;

    let start = Instant::now();
    hosts.fetch(Variant::Unshaped, &[site.first])?;
    ensure!(start.elapsed() >= 3 * ROUND_TRIP, "TCP, TLS and a request took less than three round trips");

    let handshake = site.clusters[0].cells;
    for cluster in &site.clusters {
        let [smallest, .., largest] = cluster.four_by_size();
        let before = hosts.slots()?;
        hosts.fetch(Variant::Shaped, &[smallest, largest])?;
        // Each exchange has one more slot, before which it could be extended.
        let (slots, expected) = (hosts.slots()? - before, handshake + 2 * cluster.cells + 3);
        ensure!(slots == expected, "a handshake and two pages took {slots} slots, not {expected}");
    }
    let load = hosts.load(Variant::Shaped, 4, 2)?;
    ensure!(
        load.answered > 0 && load.failed == 0,
        "wrk had {} answers and {} failures",
        load.answered,
        load.failed
    );
    Ok(())
}

/// The median time of one client's fetches, once its congestion window is open.
fn latency(hosts: &Hosts) -> Result<(Pair<Duration>, Leaks)> {
    println!("   one connection over {ROUND_TRIP:?}: median, mean and 99th percentile");
    let mut medians = Vec::new();
    for (variant, name) in VARIANTS {
        hosts.load(variant, 1, 2)?;
        let Load { median, mean, p99, answered, failed, .. } = hosts.load(variant, 1, 6)?;
        println!(
            "     {name:<12} {median:>7.1?} {mean:>7.1?} {p99:>7.1?}; {answered} pages, {failed} failed"
        );
        ensure!(answered > 0, "nothing was answered");
        medians.push(median);
    }
    Ok((Pair { plain: medians[0], shaped: medians[2] }, Leaks::of([&hosts.server, &hosts.client])?))
}

/// Audits four pages of the middle cluster, and counts the bytes that the workload puts on the link.
fn observe(hosts: &Hosts) -> Result<(Pair<Audit>, Pair<u64>)> {
    let site = hosts.site;
    let watch = |variant, port| -> Result<(Audit, u64)> {
        let mut sampler =
            Sampler::start(site.scratch, &hosts.link.server, Link::DEVICE, port, Duration::from_millis(30))?;
        let (pages, mut failed) = (site.clusters[1].four_by_size(), 0);
        for page in audit::shuffled(&pages, 20) {
            // An overrun fails the fetch, and the audit should see that it changes nothing.
            let fetch = || Ok(hosts.fetch(variant, &[*page]).is_err());
            failed += u32::from(sampler.sample(&page.number.to_string(), fetch)?);
        }
        ensure!(failed <= 20, "{failed} of 80 audited fetches failed, so a pass would mean little");
        let audit = sampler.finish()?.audit(site.pacer)?;
        let before = hosts.link.bytes()?;
        let load = hosts.load(variant, 1, 3)?;
        Ok((audit, (hosts.link.bytes()? - before) / load.answered.max(1)))
    };
    let (plain, shaped) =
        (watch(Variant::Unshaped, OPEN_PORT)?, watch(Variant::Shaped, hosts.server.address.port())?);
    Ok((Pair { plain: plain.0, shaped: shaped.0 }, Pair { plain: plain.1, shaped: shaped.1 }))
}

/// The files, and their classes.
struct Site<'a> {
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    recipe: Recipe<'a>,
    /// The page that the recipe fetches.
    first: Page,
    clusters: [Cluster; 3],
    trace: Vec<Page>,
}

impl<'a> Site<'a> {
    fn build(pacer: &'a Pacer, scratch: &'a Scratch, sizes: &[u64]) -> Result<Self> {
        let recipe = Recipe::open("site", pacer, scratch)?;
        let (www, padded) = (recipe.dir.join("www"), recipe.dir.join("padded"));
        [&www, &padded].iter().try_for_each(fs::create_dir)?;
        let pages: Vec<_> = sizes.iter().enumerate().map(|(number, &size)| Page { number, size }).collect();
        pages.iter().try_for_each(|page| page.write(&www))?;
        let host = Namespace::new()?;
        recipe.run(&host, "keygen")?;
        recipe.run(&host, "pacer cluster")?;
        let clusters = Cluster::read_three(&fs::read_to_string(recipe.dir.join("site.map"))?, &pages)?;
        let mut trace = Vec::new();
        for (page, size) in pages::trace(&clusters) {
            Page { size, ..page }.write(&padded)?;
            trace.push(page);
        }
        Ok(Self { pacer, scratch, recipe, first: pages[0], clusters, trace })
    }

    /// Replaces the recipe's delay and spacing, for the hosts that start from now on.
    fn retime(&self, delay: &str, spacing: &str) -> Result<()> {
        let classes = self.classes()?;
        ensure!(
            classes.contains("\"10ms\"") && classes.contains("\"4us\""),
            "the recipe's times have changed"
        );
        self.set_classes(&classes.replace("10ms", delay).replace("4us", spacing))
    }

    fn classes(&self) -> Result<String> {
        Ok(fs::read_to_string(self.recipe.dir.join("classes.toml"))?)
    }

    /// Replaces the classes file, for the servers that start from now on.
    fn set_classes(&self, text: &str) -> Result<()> {
        Ok(fs::write(self.recipe.dir.join("classes.toml"), text)?)
    }

    /// The cells of a page that is fetched, on average.
    fn mean_cells(&self) -> u32 {
        let cells =
            |page: &Page| self.clusters.iter().filter(|c| c.ceiling() >= page.size).map(|c| c.cells).min();
        u32::try_from(self.trace.iter().filter_map(cells).sum::<u64>() / self.trace.len() as u64)
            .unwrap_or(u32::MAX)
    }

    /// Starts nginx and both ends of a tunnel.
    fn host(&self, link: Link) -> Result<Hosts<'_>> {
        self.host_with(link, "")
    }

    /// Like [`Self::host`], with more directives for nginx.
    fn host_with(&self, link: Link, directives: &str) -> Result<Hosts<'_>> {
        let dir = self.recipe.dir.display();
        let more = format!(
            "listen {OPEN_PORT} ssl; root {dir}/www; location /padded/ {{ root {dir}; }} {directives}"
        );
        let nginx = Nginx::start_with(self.scratch, &link.server, &[], &more)?;
        let (certificate, key) = nginx.identity();
        fs::copy(&certificate, self.recipe.dir.join("site.crt"))?;
        fs::copy(key, self.recipe.dir.join("site.key"))?;
        let server = self.recipe.start(&link.server, "pacer serve")?;
        let client = self.recipe.start(&link.client, "pacer connect")?;
        client.wait_for_tunnel(1)?;
        Ok(Hosts { site: self, certificate, client, server, _nginx: nginx, link })
    }
}

struct Hosts<'a> {
    site: &'a Site<'a>,
    certificate: PathBuf,
    client: Endpoint,
    server: Endpoint,
    _nginx: Nginx<'a>,
    link: Link,
}

impl Hosts<'_> {
    fn address(&self, variant: Variant) -> SocketAddr {
        if variant == Variant::Shaped { self.client.address } else { (Link::SERVER_V4, OPEN_PORT).into() }
    }

    fn load(&self, variant: Variant, connections: u32, seconds: u32) -> Result<Load> {
        let prefix = if variant == Variant::Padded { "/padded" } else { "" };
        let paths: Vec<_> = self.site.trace.iter().map(|page| format!("{prefix}{}", page.path())).collect();
        let site = format!("https://{}", self.address(variant));
        Load::run(self.site.scratch, &self.link.client, &site, &paths, connections, seconds)
    }

    /// Fetches and checks pages over one connection.
    fn fetch(&self, variant: Variant, pages: &[Page]) -> Result<()> {
        let mut curl = self.link.client.enter(&curl::command());
        curl.connect_to(self.address(variant)).trust(&self.certificate);
        curl.args(pages.iter().map(|page| format!("https://127.0.0.1{}", page.path())));
        let bodies = curl.read()?;
        let mut rest = bodies.as_bytes();
        for page in pages {
            let body = rest.split_off(..page.size.try_into()?).context("a page was cut short")?;
            page.check(body)?;
        }
        Ok(())
    }

    /// The server's slots so far, without replacements, once the wire is quiet.
    fn slots(&self) -> Result<u64> {
        let count = || -> Result<u64> {
            let traffic = self.server.status("/traffic")?;
            let count =
                |name: &str| traffic[name].as_u64().with_context(|| format!("no {name} in the status"));
            Ok(count("cells_sent")? - count("cells_lost")?)
        };
        // The status is up to 50 ms old.
        let mut last = None;
        wait_for("the count of slots to settle", || {
            thread::sleep(Duration::from_millis(200));
            let now = count()?;
            Ok(last.replace(now).filter(|&before| before == now))
        })
    }
}
