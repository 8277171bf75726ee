//! Thousands of idle tunnels of a leased class to one `serve`, while some others are busy.
//!
//! The tunnels' far ends are guests in this process, since so many `connect` processes would not fit on a small machine.

use std::net::UdpSocket;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pacer_abi::{Geometry, Name};
use pacer_core::{DialId, Error, FlowId, Guest, Limits, Notice};
use pacer_engine::{DEFAULT_CELL_SIZE, payload_size};
use pacer_hosted::{Region, Settings, Shaper, TenantConfig};
use pacer_rig::pacer::Pacer;
use pacer_rig::process::{TIMEOUT, cpu_time};
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::ANY_PORT;

use super::traffic::{request, response};
use super::{Server, resident_mb};
use crate::parts::Length;
use crate::soak::Heap;

const CLASS: &str = "[class.default]\nsteady = true\nspacing = '10ms'\nup_spacing = '50ms'\nlease = '2s'\n";
const KEYS: usize = 100;
const TUNNELS_PER_GUEST: u32 = 4000;
/// Real clients would not all arrive in one instant.
const DIALS_AT_ONCE: usize = 32;
const RESPONSE: usize = 10_000;

struct Crowd {
    guests: Vec<Guest<Region, Heap>>,
    start: Instant,
    _shaper: Shaper,
}

/// A connection that asks again as soon as it has an answer.
struct Active {
    guest: usize,
    flow: FlowId,
    seed: u64,
    expected: &'static [u8],
}

pub(super) fn run(pacer: &Pacer, length: Length) -> Result<()> {
    let (idle, active, seconds) = if length == Length::Full { (10_000, 100, 15) } else { (700, 10, 3) };
    Scratch::with(|scratch| {
        let server = Server::start(pacer, scratch, CLASS, KEYS)?;
        let pids = [server.serve.process.id(), server.serve.shaper_pid()?];
        let memory = || pids.iter().map(|&pid| resident_mb(pid)).sum::<Result<f64>>();
        let cpu = || pids.iter().map(|&pid| cpu_time(pid)).sum::<Result<Duration>>();
        let (empty, mut crowd) = (memory()?, Crowd::new(idle + active)?);
        let dials = crowd.dial(&server, idle + active)?;
        let each = (memory()? - empty) * 1e6 / dials.len() as f64;
        println!(
            "   {} tunnels are up after {:.1?}, and added {each:.0} bytes each",
            dials.len(),
            crowd.start.elapsed()
        );

        let (before, time) = (cpu()?, Duration::from_secs(seconds));
        let answered = crowd.work(dials.iter().step_by(dials.len() / active).take(active), time)?;
        let share = 100.0 * (cpu()? - before).as_secs_f64() / time.as_secs_f64();
        println!(
            "   {active} busy ones had {answered} answers in {time:?}; the server took {share:.0}% of a core"
        );
        Ok(())
    })
}

impl Crowd {
    fn new(tunnels: usize) -> Result<Self> {
        let mut settings = Settings { realtime: false, ..Settings::client() };
        (settings.engine.cell_size, settings.engine.epoch) = (DEFAULT_CELL_SIZE, 1_000_000);
        let (shaper, room) = (Shaper::start(settings)?, TUNNELS_PER_GUEST);
        let hosted = Geometry::hosted(payload_size(DEFAULT_CELL_SIZE).try_into()?);
        let geometry = Geometry { tunnels: room, lanes: room, depth: 16, cells: 1024, ..hosted };
        let guest = |_| {
            let config = TenantConfig { outward: true, ..TenantConfig::new(geometry) };
            let (.., region) = shaper.add_local_tenant(vec![UdpSocket::bind(ANY_PORT)?], config)?;
            Guest::new(region, Heap, Limits { dials: room, ..Limits::default() }).context("out of memory")
        };
        let guests = (0..tunnels.div_ceil(room as usize)).map(guest).collect::<Result<_>>()?;
        Ok(Self { guests, start: Instant::now(), _shaper: shaper })
    }

    /// Lets a moment pass, and fails if a tunnel has ended or has been refused.
    fn poll(&mut self) -> Result<u64> {
        thread::sleep(Duration::from_millis(2));
        let now = self.start.elapsed().as_nanos().try_into()?;
        for guest in &mut self.guests {
            guest.poll(now);
            while let Some(notice) = guest.poll_notice() {
                ensure!(matches!(notice, Notice::Attached | Notice::TunnelUp(_)), "{notice:?}");
            }
        }
        Ok(now)
    }

    fn dial(&mut self, server: &Server<'_>, tunnels: usize) -> Result<Vec<(usize, DialId)>> {
        let keys = server.keys.iter().map(pacer_config::key::load).collect::<Result<Vec<_>, _>>()?;
        let (mut up, mut dialling) = (Vec::new(), Vec::new());
        while up.len() < tunnels {
            ensure!(self.start.elapsed() < 2 * TIMEOUT, "only {} tunnels have come up", up.len());
            for number in (up.len() + dialling.len()..tunnels).take(DIALS_AT_ONCE - dialling.len()) {
                let guest = number % self.guests.len();
                dialling.push((
                    guest,
                    self.guests[guest].dial(server.serve.address, keys[number % KEYS], Name::DEFAULT)?,
                ));
            }
            self.poll()?;
            up.extend(
                dialling.extract_if(.., |&mut (guest, dial)| self.guests[guest].tunnel(dial).is_some()),
            );
        }
        Ok(up)
    }

    /// Keeps these tunnels busy for at least `time`, and until each has had an answer. Returns how many there were.
    fn work<'a>(&mut self, dials: impl Iterator<Item = &'a (usize, DialId)>, time: Duration) -> Result<u64> {
        let (start, now) = (Instant::now(), self.poll()?);
        let open = |&(guest, dial): &(usize, _)| {
            Ok(Active { guest, flow: self.guests[guest].connect(dial, now)?, seed: 0, expected: &[] })
        };
        let (mut active, mut buffer) = (dials.map(open).collect::<Result<Vec<_>>>()?, vec![0; RESPONSE]);
        while start.elapsed() < time || active.iter().any(|active| active.seed < 2) {
            ensure!(start.elapsed() < TIMEOUT, "a tunnel has had no answer");
            let now = self.poll()?;
            for Active { guest, flow, seed, expected } in &mut active {
                let guest = &mut self.guests[*guest];
                if expected.is_empty() {
                    *seed += 1;
                    *expected = response(*seed, RESPONSE);
                    guest.write(*flow, &request(*seed, RESPONSE), now)?;
                }
                match guest.read(*flow, &mut buffer) {
                    Err(Error::WouldBlock) => {}
                    Ok(len @ 1..) => {
                        *expected = expected.strip_prefix(&buffer[..len]).context("a wrong byte")?
                    }
                    other => bail!("a flow ended: {other:?}"),
                }
            }
        }
        Ok(active.iter().map(|active| active.seed - 1).sum())
    }
}
