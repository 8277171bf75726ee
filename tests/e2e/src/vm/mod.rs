//! The shaping VM under `pacer shaper run`, in the installed QEMU. It is emulated even where KVM would work.

mod boot;
mod flood;
mod network;
mod stall;
mod tenants;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use anyhow::Result;
use pacer_build::image;
use pacer_build::tools::{self, BUSYBOX, CURL, IP, NFT, NGINX, NSENTER, OPENSSL, QEMU};
use pacer_rig::emulated::{self, STEADY_CLASS, Timing};
use pacer_rig::http;
use pacer_rig::pacer::{Endpoint, Pacer};
use pacer_rig::provider::{Config, Provider};
use pacer_rig::relay::UdpRelay;
use pacer_rig::runner::{BUILD_TIME_LIMIT, Group, Suite, Test};
use pacer_rig::scratch::Scratch;
use pacer_rig::tcp::{ANY_PORT, Server};
use pacer_rig::transfer::Transfer;

/// `cargo xtask test vm`.
pub const SUITE: Suite = Suite { name: "vm", about: "The shaping VM in QEMU (needs root)", require, groups };

type Check = fn(&Host) -> Result<()>;

const CHECKS: &[(&str, Check)] = &[
    ("VM: it refuses to start without real entropy", boot::no_entropy),
    ("VM: it refuses to start without a supported NIC", boot::no_nic),
    ("VM: it refuses to start without a queue for each transmitter", boot::too_few_queues),
    ("VM: one vCPU serves, with a warning", boot::one_cpu),
    ("VM: service resumes after it is killed under load", boot::killed),
    ("VM: a tenant that corrupts its region is cut off alone", tenants::corruption),
    ("VM: a tenant joins a running VM", tenants::added_live),
    ("VM: tenants are added and removed live, and outlast a drain", tenants::administered),
    ("VM: a guest cannot free its region's pages", tenants::pages_stay),
    ("VM: no key is in a log, a status or a command line", tenants::keys_stay_private),
    ("VM: nginx serves IPv4 and IPv6 on a tap, through two transmitters and their queues", network::tap),
    ("VM: two on one LAN have their own MACs, and keep them", network::two_on_a_lan),
    ("VM: a flood at one tenant costs another no cell", flood::spares_others),
    ("VM: a hung virtio device is reset, and serves again", stall::hung_virtio),
];

/// Fails unless this machine has what the suite and [`slow_groups`] need.
pub fn require() -> Result<()> {
    tools::require(&[BUSYBOX, CURL, IP, NFT, NGINX, NSENTER, OPENSSL, QEMU])?;
    pacer_rig::require_root()
}

fn groups() -> Vec<Group> {
    vec![
        Group::serial([Test::new("VM: rustfmt and clippy", image::lint).time_limit(BUILD_TIME_LIMIT)]),
        with_image(CHECKS),
    ]
}

/// The tests that are too slow for `--all`.
pub fn slow_groups() -> Vec<Group> {
    vec![with_image(&[("VM: the rate of flood at which another tenant loses cells", flood::sweep)])]
}

fn with_image(checks: &'static [(&str, Check)]) -> Group {
    Group::with_fixture(checks.iter().map(|(name, _)| *name), move |pacer, session| {
        let image = &image::build()?;
        session
            .serve(|index| Scratch::with(|scratch| checks[index].1(&Host { pacer, scratch, image })))
            .map(drop)
    })
}

/// What each check starts from.
struct Host<'a> {
    pacer: &'a Pacer,
    scratch: &'a Scratch,
    image: &'a Path,
}

impl<'a> Host<'a> {
    fn config(&self) -> Config {
        Config::new(self.image)
    }

    fn start(&self, config: &Config) -> Result<Provider<'a>> {
        Provider::start(self.pacer, self.scratch, config)
    }
}

/// A tenant that serves pages in an exchange class, its client, and an observer between the two.
struct WebTenant {
    name: String,
    key: PathBuf,
    client: Endpoint,
    wire: UdpRelay,
    server: Endpoint,
    _origin: Server,
}

impl WebTenant {
    fn start(host: &Host, provider: &Provider, name: &str, address: SocketAddr) -> Result<Self> {
        let origin = http::serve_locally(&Timing::EMULATED.pages())?;
        let (key, wire) = (host.pacer.keygen(host.scratch)?, UdpRelay::start(address, 0.0)?);
        let server = provider.serve(name, origin.address, &key, &Timing::EMULATED.class())?;
        let client = provider.connect(wire.address, &key)?;
        Ok(Self { name: name.into(), client, key, wire, server, _origin: origin })
    }

    fn open(&self) -> Result<TcpStream> {
        Ok(TcpStream::connect(self.client.address)?)
    }

    fn one_shape(&self, provider: &Provider) -> Result<()> {
        let lost = || emulated::cells_lost(&self.client, &provider.admin, &self.name);
        emulated::one_shape(Timing::EMULATED, &self.wire, lost, || self.open())
    }
}

/// A tenant that carries transfers in a steady class, and its client.
struct BulkTenant {
    client: Endpoint,
    server: Endpoint,
    origin: TcpListener,
}

impl BulkTenant {
    /// More than any check waits for.
    const ENDLESS: u64 = 1 << 30;
    /// Many times the first congestion window.
    const MANY_WINDOWS: u64 = 128 << 10;

    fn start(host: &Host, provider: &Provider, name: &str, address: SocketAddr) -> Result<Self> {
        let (origin, key) = (TcpListener::bind(ANY_PORT)?, host.pacer.keygen(host.scratch)?);
        let server = provider.serve(name, origin.local_addr()?, &key, STEADY_CLASS)?;
        Ok(Self { client: provider.connect(address, &key)?, server, origin })
    }

    fn transfer(&self, length: u64) -> Result<Transfer> {
        Transfer::start(TcpStream::connect(self.client.address)?, &self.origin, length)
    }
}
