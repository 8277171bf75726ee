//! Clients that only shake hands, as one guest in this process. A `connect` for each would take far longer.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pacer_abi::{ClientKey, Geometry, Name, ServerKey};
use pacer_config::key::{self, KeyFile};
use pacer_core::{Guest, Limits};
use pacer_engine::{DEFAULT_CELL_SIZE, payload_size};
use pacer_hosted::{Region, Settings, Shaper, TenantConfig};
use pacer_rig::process::TIMEOUT;
use pacer_rig::rig::Rig;

use crate::soak::Heap;

/// A class in which an idle tunnel sends only heartbeats.
pub(crate) const CLASS: &str = "[class.default]\ndelay = '200ms'\nspacing = '1ms'\ncells = 4\n";
/// A dial's number rests for half a second after its use.
const DIALS: u32 = 4096;

/// Makes a server key, and has the rig's next server use it.
pub(crate) fn use_server_key(rig: &mut Rig) -> Result<ServerKey> {
    let server_key = key::generate_server()?;
    rig.key = rig.scratch.path("server.key");
    key::save_any(&rig.key, &KeyFile::Server(server_key))?;
    Ok(server_key)
}

pub(crate) struct Visitors {
    /// Their UDP port, on the rig's client.
    pub(crate) port: u16,
    server: SocketAddr,
    guest: Guest<Region, Heap>,
    start: Instant,
    _shaper: Shaper,
}

impl Visitors {
    pub(crate) fn new(rig: &Rig) -> Result<Self> {
        let mut settings = Settings { realtime: false, ..Settings::client() };
        (settings.engine.cell_size, settings.engine.epoch) = (DEFAULT_CELL_SIZE, 1_000_000);
        let hosted = Geometry::hosted(payload_size(DEFAULT_CELL_SIZE).try_into()?);
        let geometry = Geometry { tunnels: 256, lanes: 16, depth: 16, cells: 1024, ..hosted };
        let socket = rig.link.client.open(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))?;
        let (port, shaper) = (socket.local_addr()?.port(), Shaper::start(settings)?);
        let (.., region) = shaper
            .add_local_tenant(vec![socket], TenantConfig { outward: true, ..TenantConfig::new(geometry) })?;
        let guest = Guest::new(region, Heap, Limits { dials: DIALS, ..Limits::default() })
            .context("out of memory")?;
        Ok(Self { port, server: rig.address, guest, start: Instant::now(), _shaper: shaper })
    }

    /// Brings a tunnel up with each key and closes it, so many at a time. Returns the longest that one took.
    pub(crate) fn visit(
        &mut self,
        keys: impl IntoIterator<Item = ClientKey>,
        at_once: usize,
    ) -> Result<Duration> {
        let (mut keys, mut dialling, mut longest) = (keys.into_iter().peekable(), Vec::new(), Duration::ZERO);
        while keys.peek().is_some() || !dialling.is_empty() {
            while dialling.len() < at_once
                && let Some(Ok(dial)) =
                    keys.peek().map(|&key| self.guest.dial(self.server, key, Name::DEFAULT))
            {
                keys.next();
                dialling.push((dial, Instant::now()));
            }
            self.guest.poll(self.start.elapsed().as_nanos().try_into()?);
            thread::sleep(Duration::from_millis(1));
            let up: Vec<_> =
                dialling.extract_if(.., |&mut (dial, _)| self.guest.tunnel(dial).is_some()).collect();
            for (dial, since) in up {
                longest = longest.max(since.elapsed());
                self.guest.hang_up(dial);
            }
            if let Some(&(dial, since)) = dialling.first() {
                ensure!(since.elapsed() < TIMEOUT, "no tunnel: {:?}", self.guest.dial_error(dial));
            }
        }
        Ok(longest)
    }
}
