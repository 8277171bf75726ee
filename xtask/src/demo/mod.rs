//! `cargo xtask demo`: the same pages plain and through Pacer, as an observer sees them.

mod svg;
mod terminal;

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use pacer_build::image;
use pacer_build::tools::{self, QEMU};
use pacer_build::workspace;
use pacer_rig::http::{self, Page};
use pacer_rig::pacer::{self, Pacer};
use pacer_rig::provider::{Config, Provider};
use pacer_rig::relay::{TcpRelay, UdpRelay};
use pacer_rig::scratch::Scratch;
use pacer_rig::shape::Shape;
use pacer_rig::system::{self, System, SystemSpec};
use pacer_rig::wire::{Observer, Packet};

/// A health site, where which page you read is the secret. The second and third differ only in time.
const PAGES: [Page; 5] = [
    Page::new("/flu", 6_000, 0),
    Page::new("/results/negative", 21_000, 10),
    Page::new("/results/positive", 21_000, 70),
    Page::new("/pregnancy", 48_000, 25),
    Page::new("/cancer", 86_000, 40),
];

const CLASS: &str = r#"[class.default]
delay = "150ms"
spacing = "1ms"
cells = 80
greeting_delay = "1s"
"#;

/// The same cells at a pace that an emulated processor can keep.
const VM_CLASS: &str = r#"[class.default]
delay = "400ms"
spacing = "4ms"
cells = 80
request_delay = "50ms"
greeting_delay = "5s"
"#;

/// Fetches of each page.
const ROUNDS: usize = 5;
/// The most fetches through an emulated shaper. Its stalls differ from one fetch to the next, and a leak would not.
const VM_ROUNDS: usize = 15;
/// The relay reads the clock in user space, so its times are only this good on a busy machine.
const TOLERANCE: Duration = Duration::from_millis(15);
/// Two of the VM's epochs, and less than the two results differ by when plain.
const VM_TOLERANCE: Duration = Duration::from_millis(45);
const BUSY_ADVICE: &str = ". Their counts and sizes agree. A shaper that has to share its processor misses deadlines, \
                           and those can show the server's work, so run this on an idle machine";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Shape in the unikernel, under QEMU's emulation, instead of in a process
    #[arg(long)]
    vm: bool,
    /// Run three machines under emulation: the unikernel, a Linux guest with nginx and the driver, and curl
    #[arg(long, conflicts_with = "vm")]
    system: bool,
    /// With --system, give the guest Debian's own kernel and no driver
    #[arg(long, requires = "system")]
    stock: bool,
    /// Where to write the picture [default: demo.svg in the target directory]
    #[arg(long, value_name = "FILE")]
    picture: Option<PathBuf>,
    #[command(flatten)]
    pacer: pacer::BinaryOption,
}

/// What the observer saw of all pages, served one way.
struct View {
    title: &'static str,
    /// The typical shape of each of [`PAGES`].
    shapes: Vec<Shape>,
    /// Times that differ by no more than this count as equal.
    tolerance: Duration,
}

impl View {
    /// Fetches and checks every page, and keeps the packets that `keep` chooses. `combine` makes one shape of a
    /// page's fetches. It goes on for up to `most_rounds` while the pages look different.
    fn record(
        title: &'static str,
        fetch: impl Fn(&Page) -> Result<()>,
        observer: &impl Observer,
        keep: fn(&[Packet]) -> Shape,
        combine: fn(&[Shape]) -> Shape,
        tolerance: Duration,
        most_rounds: usize,
    ) -> Result<Self> {
        println!("{title}: fetching {} pages, {ROUNDS} times each", PAGES.len());
        let mut runs = PAGES.map(|_| Vec::new());
        loop {
            for (page, runs) in PAGES.iter().zip(&mut runs) {
                let fetch = || fetch(page);
                runs.push(keep(&observer.during(Duration::from_millis(50), fetch)?));
            }
            let (rounds, shapes) = (runs[0].len(), runs.iter().map(|runs| combine(runs)).collect::<Vec<_>>());
            let are_alike = shapes.iter().all(|shape| shapes[0].compare(shape, tolerance).is_ok());
            if rounds >= most_rounds || rounds >= ROUNDS && are_alike {
                if rounds > ROUNDS {
                    println!("The first fetches disagreed, so each page was fetched {rounds} times");
                }
                let is_odd = |run: &&Shape| run.counts() != shapes[0].counts();
                let odd = runs.iter().flatten().filter(is_odd).count();
                if are_alike && odd > 0 {
                    println!(
                        "Left out: {odd} fetches with other counts of packets, as after a loss or a stall"
                    );
                }
                return Ok(Self { title, shapes, tolerance });
            }
        }
    }

    /// How many different shapes there are.
    fn distinct(&self) -> usize {
        let is_new = |i: usize| {
            self.shapes[..i].iter().all(|seen| seen.compare(&self.shapes[i], self.tolerance).is_err())
        };
        (0..self.shapes.len()).filter(|&i| is_new(i)).count()
    }

    fn verdict(&self) -> String {
        match (self.distinct(), PAGES.len()) {
            (1, pages) => format!("{pages} pages, 1 shape: all look alike"),
            (shapes, pages) => format!("{pages} pages, {shapes} shapes: easy to tell apart"),
        }
    }
}

/// The length of a time axis on which every packet of `views` fits, in whole steps of 50 ms.
fn axis(views: &[View]) -> Duration {
    let packets =
        views.iter().flat_map(|view| &view.shapes).flat_map(|shape| shape.up.iter().chain(&shape.down));
    let last = packets.map(|packet| packet.at).max().unwrap_or_default();
    Duration::from_millis(50) * (u32::try_from(last.as_millis() / 50).unwrap_or(0) + 1)
}

/// The response in a few words: its packets, its bytes, and when it began.
fn summary(shape: &Shape) -> String {
    let bytes: usize = shape.down.iter().map(|packet| packet.size).sum();
    let start = shape.down.first().map_or(0.0, |packet| packet.at.as_secs_f64() * 1e3);
    format!("{} packets, {:.1} kB, after {start:.0} ms", shape.down.len(), bytes as f64 / 1e3)
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let pacer = options.pacer.resolve()?;
    let site = http::serve_locally(&PAGES)?;
    let shaped = |scratch: &Scratch| match options {
        Options { system: true, stock, .. } => three_machines(&pacer, scratch, *stock),
        Options { vm: true, .. } => unikernel(&pacer, scratch, site.address),
        _ => hosted(&pacer, scratch, site.address),
    };
    let views = [plain(site.address)?, Scratch::with(shaped)?];
    print!("{}", terminal::draw(&views));

    let picture = match &options.picture {
        Some(path) => path.clone(),
        None => workspace::target_dir()?.join("demo.svg"),
    };
    fs::write(&picture, svg::draw(&views)).with_context(|| format!("cannot write {}", picture.display()))?;

    let [plain, shaped] = &views;
    ensure!(plain.distinct() > 1, "the comparison is blind: it cannot tell the plain pages apart");
    let mut largest = Duration::ZERO;
    for (page, shape) in PAGES.iter().zip(&shaped.shapes) {
        let gap = shaped.shapes[0].compare(shape, shaped.tolerance);
        let is_only_late = shaped.shapes[0].compare(shape, Duration::MAX).is_ok();
        let advice = if is_only_late { BUSY_ADVICE } else { "" };
        let gap = gap.map_err(|error| anyhow!("{} and {} differ: {error}{advice}", PAGES[0].path, page.path));
        largest = largest.max(gap?);
    }
    println!(
        "Every page arrived intact. Through Pacer, counts and sizes are equal and times agree within {largest:.1?}."
    );
    println!("The picture is in {}", picture.display());
    Ok(())
}

fn from(address: SocketAddr) -> impl Fn(&Page) -> Result<()> {
    move |page| page.fetch(TcpStream::connect(address)?)
}

fn plain(site: SocketAddr) -> Result<View> {
    let relay = TcpRelay::start(site)?;
    View::record(
        "Plain",
        from(relay.address),
        &relay,
        |packets| Shape::of(packets),
        Shape::typical,
        TOLERANCE,
        ROUNDS,
    )
}

fn hosted(pacer: &Pacer, scratch: &Scratch, site: SocketAddr) -> Result<View> {
    let key = pacer.keygen(scratch)?;
    let server = pacer.serve_locally(scratch, site, &key, CLASS)?;
    let relay = UdpRelay::start(server.address, 0.0)?;
    let client = pacer.dial(scratch, &mut pacer.connect(relay.address, &key))?;
    View::record(
        "Through Pacer",
        from(client.address),
        &relay,
        Shape::of_cells,
        Shape::typical,
        TOLERANCE,
        ROUNDS,
    )
}

fn unikernel(pacer: &Pacer, scratch: &Scratch, site: SocketAddr) -> Result<View> {
    tools::require(&[QEMU])?;
    let mut config = Config::new(&image::build()?);
    let (address, key) = (config.forwarded_tenant("site")?, pacer.keygen(scratch)?);
    let provider = Provider::start(pacer, scratch, &config)?;
    let _server = provider.serve("site", site, &key, VM_CLASS)?;
    let relay = UdpRelay::start(address, 0.0)?;
    let client = provider.connect(relay.address, &key)?;
    // The first exchanges open the congestion window, which until then pauses the schedule.
    for _ in 0..2 {
        PAGES[0].fetch(TcpStream::connect(client.address)?)?;
    }
    View::record(
        "Through the shaping VM",
        from(client.address),
        &relay,
        Shape::of_cells,
        Shape::least_delayed,
        VM_TOLERANCE,
        VM_ROUNDS,
    )
}

/// The site is nginx's here, inside the guest.
fn three_machines(pacer: &Pacer, scratch: &Scratch, stock: bool) -> Result<View> {
    system::require()?;
    let kernel = if stock { "Debian's kernel" } else { "the driver" };
    println!("Booting the shaping VM, and a Linux guest with nginx, {kernel} and no NIC");
    let classes = VM_CLASS.replace("400ms", "900ms") + "[class.warm]\nsteady = true\nspacing = \"4ms\"\n";
    let plan = SystemSpec {
        pages: &PAGES,
        classes: &classes,
        kernel_args: "lockdep.prove_locking=0",
        programs: &[],
    };
    let start = if stock { System::start_stock } else { System::start };
    let mut system = start(pacer, scratch, &plan)?;
    system.serve()?;
    // Emulated code is slowest the first time that it runs, and a steady class has no deadline.
    let warm = system.connect(system.address, "warm")?;
    PAGES[..2].iter().try_for_each(|page| system::curl(warm.address, page))?;
    drop(warm);

    let relay = UdpRelay::start(system.address, 0.0)?;
    let client = system.connect(relay.address, "default")?;
    let curl = |page: &Page| system::curl(client.address, page);
    // The first exchanges open the congestion window, which until then pauses the schedule.
    PAGES[..2].iter().try_for_each(curl)?;
    View::record(
        "Through the whole system",
        curl,
        &relay,
        Shape::of_cells,
        Shape::least_delayed,
        VM_TOLERANCE,
        VM_ROUNDS,
    )
}
