//! What clients get, and what the wire shows, when things go right and wrong in the guest.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use pacer_rig::emulated::{self, Exchanges, Timing};
use pacer_rig::http::Page;
use pacer_rig::process::{signal, wait_until};
use pacer_rig::relay::UdpRelay;
use pacer_rig::shape::Shape;
use pacer_rig::system::{System, TENANT, curl};
use pacer_rig::tcp;
use pacer_rig::wire::Observer;

const SMALL: Page = Page::new("/small", 1_500, 0);
/// It fits in the driver's window, so the application can hand all of it over.
const MEDIUM: Page = Page::new("/medium", 120_000, 0);
const LARGE: Page = Page::new("/large", 700_000, 0);
pub(super) const PAGES: [Page; 3] = [SMALL, MEDIUM, LARGE];
pub(super) const BULK_CLASS: &str = "[class.bulk]\nsteady = true\nspacing = \"4ms\"\nup_spacing = \"20ms\"\n";
const QUIET: Duration = Duration::from_millis(300);

/// A page on its way.
struct Download {
    page: Page,
    stream: TcpStream,
    bytes: Vec<u8>,
}

impl Download {
    /// The connection stays open after the answer, until the download is dropped.
    fn start(address: SocketAddr, page: Page) -> Result<Self> {
        let mut stream = tcp::prepare(TcpStream::connect(address)?)?;
        stream.write_all(format!("GET {} HTTP/1.1\r\nHost: site\r\n\r\n", page.path).as_bytes())?;
        Ok(Self { page, stream, bytes: Vec::new() })
    }

    /// Starts, and waits for the first bytes.
    fn under_way(address: SocketAddr, page: Page) -> Result<Self> {
        let mut download = Self::start(address, page)?;
        ensure!(download.reach(1)?, "{} was reset at once", page.path);
        Ok(download)
    }

    fn body(&self) -> &[u8] {
        let head = self.bytes.windows(4).position(|window| window == b"\r\n\r\n");
        head.map_or(&[], |head| &self.bytes[head + 4..])
    }

    /// Reads up to that much of the body, and returns whether it came. Anything but the right bytes or a reset
    /// is an error: a clean end above all.
    fn reach(&mut self, len: usize) -> Result<bool> {
        let mut buffer = [0; 1 << 14];
        while self.body().len() < len {
            match self.stream.read(&mut buffer) {
                Ok(0) => bail!("{} ended cleanly after {} bytes", self.page.path, self.body().len()),
                Ok(read) => self.bytes.extend(&buffer[..read]),
                Err(error) if error.kind() == ErrorKind::ConnectionReset => break,
                Err(error) => return Err(error).context("the download hangs"),
            }
        }
        ensure!(self.page.body().starts_with(self.body()), "{} has wrong bytes", self.page.path);
        Ok(self.body().len() >= len)
    }

    /// Whether it arrived whole, or else was reset.
    fn finish(&mut self) -> Result<bool> {
        self.reach(self.page.size)
    }
}

/// Waits until a page can be fetched again.
fn resumes(address: SocketAddr) -> Result<()> {
    wait_until("service to resume", || Download::start(address, SMALL)?.finish())
}

/// Runs `action` while the guest's whole machine stands still.
fn paused<T>(system: &System<'_>, action: impl FnOnce() -> Result<T>) -> Result<T> {
    signal(system.guest.process.id(), Signal::SIGSTOP)?;
    let result = action();
    signal(system.guest.process.id(), Signal::SIGCONT).and(result)
}

/// Its lease has 100 + 96 cells down and 50 up.
pub(super) const PHASED_CLASS: &str = "[class.phased]\nsteady = true\nspacing = '100ms'\nup_spacing = '200ms'\n\
    lease = '10s'\ncell_size = 1000\nphases = [{ cells = 100, spacing = '4ms' }]\n";

/// The client can only know the cost if the options have crossed the driver, the region and the handshake.
pub(super) fn options(system: &mut System<'_>) -> Result<()> {
    system.serve()?;
    let mut client = system.connect(system.address, "phased")?;
    client.process.wait_for_line("data use 246 kB per lease")?;
    ensure!(Download::start(client.address, SMALL)?.finish()?, "the flow was reset");
    Ok(())
}

pub(super) fn many_flows(system: &mut System<'_>) -> Result<()> {
    system.serve()?;
    let client = system.connect(system.address, "bulk")?;
    let mut downloads =
        (0..100).map(|_| Download::start(client.address, SMALL)).collect::<Result<Vec<_>>>()?;
    for download in &mut downloads {
        ensure!(download.finish()?, "a flow was reset");
    }
    let open = system.counter("open_flows")?;
    ensure!(open >= 100, "the driver has only {open} flows open");
    Ok(())
}

pub(super) fn one_shape(system: &mut System<'_>) -> Result<()> {
    system.serve()?;
    // Emulated code is slowest the first time that it runs.
    let warm = system.connect(system.address, "bulk")?;
    Timing::GUEST.pages().iter().try_for_each(|page| curl(warm.address, page))?;
    drop(warm);

    let wire = UdpRelay::start(system.address, 0.0)?;
    let client = system.connect(wire.address, "default")?;
    let lost = || emulated::cells_lost(&client, &system.provider.admin, TENANT);
    emulated::one_shape(Timing::GUEST, &wire, lost, || Ok(TcpStream::connect(client.address)?))?;
    let (mut exchanges, before) = (Exchanges::new(&wire, lost)?, client.count("/traffic/cells_received")?);
    let exchange = || {
        let _download = Download::start(client.address, Timing::GUEST.pages()[2])?;
        client.wait_for_count("/traffic/cells_received", before + emulated::CELLS as u64).map(drop)
    };
    paused(system, || exchanges.observe(exchange)).context("with the guest paused").map(drop)
}

pub(super) fn loss(system: &mut System<'_>) -> Result<()> {
    let server = system.serve()?;
    let wire = UdpRelay::start(system.address, 0.05)?;
    let client = system.connect(wire.address, "bulk")?;
    let (written, resent) = (system.counter("bytes_written")?, system.counter("retransmissions")?);
    let mut download = Download::under_way(client.address, MEDIUM)?;
    wait_until("the page to be written", || {
        Ok(system.counter("bytes_written")? > written + MEDIUM.size as u64)
    })?;
    system.guest.run(&format!("kill -STOP {server}"))?;
    let before = client.count("/counters/bytes_read")?;
    let whole = download.finish();
    system.guest.run(&format!("kill -CONT {server}"))?;
    ensure!(whole?, "the flow was reset");
    let resent = system.counter("retransmissions")? - resent;
    println!("   {resent} retransmissions; {before} bytes had arrived when the application was stopped");
    ensure!(resent > 0, "the module retransmitted nothing");
    ensure!(before < MEDIUM.size as u64, "the transfer was over before the application was stopped");
    Ok(())
}

pub(super) fn guest_paused(system: &mut System<'_>) -> Result<()> {
    system.serve()?;
    let client = system.connect(system.address, "bulk")?;
    let mut download = Download::under_way(client.address, LARGE)?;
    // These are far more than the guest had queued, so most are dummies.
    paused(system, || {
        let goal = system.provider.admin.traffic(TENANT, "cells_sent")? + 300;
        wait_until("the schedule to go on", || {
            Ok(system.provider.admin.traffic(TENANT, "cells_sent")? >= goal)
        })
    })?;
    ensure!(download.finish()?, "the flow was reset");
    Ok(())
}

pub(super) fn application_killed(system: &mut System<'_>) -> Result<()> {
    system.serve()?;
    let client = system.connect(system.address, "bulk")?;
    let mut download = Download::under_way(client.address, LARGE)?;
    system.kill_server()?;
    println!("   the download {}", if download.finish()? { "was intact" } else { "was reset" });
    system.serve()?;
    resumes(client.address)
}

/// With no driver to reset the dead program's flows, the next program's session does.
pub(super) fn application_replaced(system: &mut System<'_>) -> Result<()> {
    system.serve()?;
    let client = system.connect(system.address, "bulk")?;
    let mut download = Download::under_way(client.address, LARGE)?;
    system.kill_server()?;
    system.serve()?;
    println!("   the download {}", if download.finish()? { "was intact" } else { "was reset" });
    resumes(client.address)
}

pub(super) fn shaper_restarted(system: &mut System<'_>) -> Result<()> {
    system.serve()?;
    let (client, qemu) = (system.connect(system.address, "bulk")?, system.provider.admin.shaper_pid()?);
    let mut download = Download::under_way(client.address, LARGE)?;
    signal(qemu, Signal::SIGKILL)?;
    ensure!(!download.finish()?, "the download outlived its shaper");
    resumes(client.address)
}

pub(super) fn garbage(system: &mut System<'_>) -> Result<()> {
    system.serve()?;
    let client = system.connect(system.address, "bulk")?;
    let _download = Download::under_way(client.address, LARGE)?;
    let region = OpenOptions::new().write(true).open(system.provider.region(TENANT))?;
    let (mut random, mut noise) = (fastrand::Rng::with_seed(1), vec![0; 16 << 20]);
    // Sparing the first page keeps the driver attached, so that it reads the garbage in the rings and lanes.
    for start in [4096, 4096, 4096, 0, 256, 0] {
        random.fill(&mut noise);
        region.write_all_at(&noise[start..], start as u64)?;
        sleep(Duration::from_millis(200));
    }
    drop(client);
    resumes(system.connect(system.address, "bulk")?.address)
}

pub(super) fn indicator(system: &mut System<'_>) -> Result<()> {
    system.kill_server()?;
    let example = system.guest.spawn("indicate /dev/pacer0 </srv/key.bin")?;
    let result = indicated_counts(system);
    system.kill(example).and(result)
}

fn indicated_counts(system: &System<'_>) -> Result<()> {
    let wire = UdpRelay::start(system.address, 0.0)?;
    // Until the example has installed its classes, those of `pacer serve` are in force.
    wait_until("the example's classes", || Ok(system.connect(system.address, "large").is_ok()))?;
    let client = system.connect(wire.address, "default")?;
    for (size, cells) in [(100, 10), (50_000, 100)] {
        let ask = || {
            let (mut stream, mut answer) = (tcp::prepare(TcpStream::connect(client.address)?)?, Vec::new());
            stream.write_all(format!("{size}\n").as_bytes())?;
            stream.read_to_end(&mut answer)?;
            ensure!(answer == vec![b'.'; size], "the answer has {} bytes, not {size}", answer.len());
            Ok(())
        };
        let (_, down) = Shape::of_cells(&wire.during(QUIET, ask)?).counts();
        // Probes may add a few.
        ensure!((cells..cells + 9).contains(&down), "{size} bytes took {down} cells, not {cells}");
    }
    Ok(())
}
