//! nginx and curl through the tunnel, watched by tcpdump.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pacer_rig::capture::Capture;
use pacer_rig::http::Page;
use pacer_rig::netns::Link;
use pacer_rig::nginx::{Nginx, Scheme};
use pacer_rig::pacer::Endpoint;
use pacer_rig::rig::Rig;
use pacer_rig::shape::Shape;
use pacer_rig::stats::median;
use pacer_rig::wire::{CELL_SIZE, Direction, Observer, Packet};

const EMPTY: Page = Page::new("/empty", 0, 0);
const SLOW: Page = Page::new("/slow", 2_000, 150);
/// The class carries 50 × 1,160 = 58,000 bytes, headers and TLS records included.
const FULL: Page = Page::new("/full", 56_000, 0);
const PAGES: [Page; 3] = [EMPTY, SLOW, FULL];

const CLASS: Class = Class { delay: ms(400), spacing: ms(2), cells: 50 };
const REQUEST_CELLS: usize = 4;

/// Fetches of each page.
const ROUNDS: usize = 5;
/// For each exchange of a fetch. A leak would be 150 ms of work, or the 100 ms that a full page fills.
const TOLERANCE: Duration = ms(10);
/// Heartbeats have no fixed phase to a fetch, and cells that arrive together after a stall share an acknowledgement.
const NOTE_TOLERANCE: usize = 4;
/// After curl has ended, an exchange that it caused would begin within this. Later cells count for the next fetch.
const QUIET: Duration = ms(250);

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Copy)]
struct Class {
    delay: Duration,
    spacing: Duration,
    cells: u32,
}

impl Class {
    /// The request's delay lets everything that curl writes in one go share an exchange.
    fn table(self, name: &str) -> String {
        let (delay, spacing, cells) = (self.delay.as_micros(), self.spacing.as_micros(), self.cells);
        format!(
            "[class.{name}]\ndelay = \"{delay}us\"\nspacing = \"{spacing}us\"\ncells = {cells}\n\
             request_cells = {REQUEST_CELLS}\nrequest_delay = \"80ms\"\ngreeting_delay = \"2s\"\n"
        )
    }

    /// Fails unless `shape` is one exchange of this class, as configured.
    fn check(self, shape: &Shape) -> Result<()> {
        let counts = shape.counts();
        ensure!(
            counts == (REQUEST_CELLS, self.cells as usize),
            "{counts:?} cells are not the class's counts"
        );
        let first_slot = shape.up[REQUEST_CELLS - 1].at + self.delay;
        for (slot, packet) in (0..).zip(&shape.down) {
            let due = first_slot + self.spacing * slot;
            // A stall or a closed congestion window moves every later slot, so lateness adds up.
            ensure!(packet.at + ms(1) >= due, "slot {slot} left early, at {:?} for {due:?}", packet.at);
            ensure!(
                packet.at <= due + 3 * TOLERANCE,
                "slot {slot} left late, at {:?} for {due:?}",
                packet.at
            );
        }
        Ok(())
    }
}

pub(super) fn http(rig: &mut Rig) -> Result<()> {
    CLASS.check(&one_shape(rig, Scheme::Http)?)
}

pub(super) fn https(rig: &mut Rig) -> Result<()> {
    let (up, down) = one_shape(rig, Scheme::Https)?.counts();
    let exchanges = up / REQUEST_CELLS;
    ensure!(exchanges >= 2, "TLS and a request cannot fit in {up} cells");
    ensure!(
        (up, down) == (exchanges * REQUEST_CELLS, exchanges * CLASS.cells as usize),
        "{up} cells up and {down} down are not whole exchanges"
    );
    Ok(())
}

pub(super) fn ipv6(rig: &mut Rig) -> Result<()> {
    rig.address.set_ip(Link::SERVER_V6);
    http(rig)
}

/// The server's own tcpdump would see nothing.
pub(super) fn xdp(rig: &mut Rig) -> Result<()> {
    rig.server.shaper += &format!("xdp = '{}'\n", Link::DEVICE);
    let capture = Capture::start(rig.scratch, &rig.link.client, Link::DEVICE, rig.address.ip())?;
    rig.link.disable_offloads()?;
    CLASS.check(&shape_in(rig, WatchedSite::watched_by(rig, Scheme::Http, capture)?)?)
}

/// Each variant differs from the class as a leak would, and must be caught for the right reason.
pub(super) fn control(rig: &mut Rig) -> Result<()> {
    let variants = [
        ("one-more-cell", Class { cells: CLASS.cells + 1, ..CLASS }, "counts differ"),
        ("later", Class { delay: CLASS.delay + SLOW.work / 3, ..CLASS }, "times differ"),
        ("wider", Class { spacing: ms(3), ..CLASS }, "times differ"),
    ];
    let classes: String = variants.iter().map(|(name, class, _)| class.table(name)).collect();
    let site = WatchedSite::start(rig, Scheme::Http)?;
    let _server = rig.serve(Scheme::Http.address(), &(classes + &CLASS.table("default")))?;
    let [reference] = site.shapes(rig, &rig.connect("default")?, [EMPTY])?;
    for (name, _, reason) in variants {
        let [shape] = site.shapes(rig, &rig.connect(name)?, [EMPTY])?;
        match reference.compare(&shape, TOLERANCE) {
            Err(difference) if difference.to_string().starts_with(reason) => {
                println!("   {name}: {difference}")
            }
            other => bail!("the class {name} should be caught because {reason}, but the result is {other:?}"),
        }
    }
    site.finish()
}

pub(super) fn no_offload(rig: &mut Rig) -> Result<()> {
    let site = WatchedSite::start(rig, Scheme::Http)?;
    let mut shapes = Vec::new();
    for offload in [true, false] {
        rig.set_shaper_settings(&format!("offload = {offload}"));
        let server = rig.serve(Scheme::Http.address(), &CLASS.table("default"))?;
        let client = rig.connect("default")?;
        for end in [&server, &client] {
            ensure!(end.status("/shaper/gso")? == offload, "the shaper ignored offload = {offload}");
        }
        shapes.extend(site.shapes(rig, &client, [FULL])?);
    }
    shapes[0].compare(&shapes[1], TOLERANCE)?;
    CLASS.check(&shapes[1])?;
    site.finish()
}

/// Returns the shape that all pages share.
fn one_shape(rig: &Rig, scheme: Scheme) -> Result<Shape> {
    shape_in(rig, WatchedSite::start(rig, scheme)?)
}

fn shape_in(rig: &Rig, site: WatchedSite) -> Result<Shape> {
    let _server = rig.serve(site.scheme.address(), &CLASS.table("default"))?;
    let [empty, slow, full] = site.shapes(rig, &rig.connect("default")?, PAGES)?;
    site.finish()?;

    let (up, down) = empty.counts();
    let tolerance = TOLERANCE * u32::try_from(up.div_ceil(REQUEST_CELLS))?;
    let to_slow = empty.compare(&slow, tolerance).context("the empty and the slow response")?;
    let to_full = empty.compare(&full, tolerance).context("the empty and the full response")?;
    println!("   {up} cells up and {down} down, at the same times within {:.1?}", to_slow.max(to_full));
    Ok(empty)
}

struct WatchedSite<'a> {
    nginx: Nginx<'a>,
    scheme: Scheme,
    capture: Capture,
}

impl<'a> WatchedSite<'a> {
    fn start(rig: &Rig<'a>, scheme: Scheme) -> Result<Self> {
        Self::watched_by(rig, scheme, rig.capture()?)
    }

    fn watched_by(rig: &Rig<'a>, scheme: Scheme, capture: Capture) -> Result<Self> {
        Ok(Self { nginx: Nginx::start(rig.scratch, &rig.link.server, &PAGES)?, scheme, capture })
    }

    /// The typical shape of each page's cells. Fails unless all drew about as many notes. The pages take
    /// turns, so that a busy spell falls on all alike.
    fn shapes<const N: usize>(&self, rig: &Rig, client: &Endpoint, pages: [Page; N]) -> Result<[Shape; N]> {
        let fetch = |page: &Page| {
            self.capture
                .during(QUIET, || self.nginx.curl(&rig.link.client, self.scheme, client.address, page))
        };
        // The first exchange also opens the congestion window.
        fetch(&EMPTY)?;
        let mut runs = pages.map(|_| Vec::new());
        for _ in 0..ROUNDS {
            for (page, runs) in pages.iter().zip(&mut runs) {
                runs.push(fetch(page)?);
            }
        }
        for direction in [Direction::Up, Direction::Down] {
            let count =
                |run: &Vec<Packet>| run.iter().filter(|p| p.is_note() && p.direction == direction).count();
            let notes = runs.each_ref().map(|runs| median(runs.iter().map(count)));
            let alike = notes.iter().all(|other| other.abs_diff(notes[0]) <= NOTE_TOLERANCE);
            ensure!(alike, "the pages drew {notes:?} notes {direction:?}");
        }
        Ok(runs.map(|runs| Shape::typical(&runs.iter().map(|run| Shape::of_cells(run)).collect::<Vec<_>>())))
    }

    /// Fails if any packet of any run, typical or not, had a size other than a cell's or a note's.
    fn finish(self) -> Result<()> {
        for packet in self.capture.finish()? {
            let size = packet.payload.len();
            ensure!(
                size == CELL_SIZE || packet.is_note(),
                "a packet of {size} bytes went {:?}",
                packet.direction
            );
        }
        Ok(())
    }
}
