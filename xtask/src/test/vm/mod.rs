//! The shaping VM under `pacer shaper run`, in the installed QEMU. It is emulated even where KVM would work.

mod boot;
mod network;
mod tenants;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Tally;
use super::emulated::{self, Pace, STEADY_CLASS};
use crate::image;
use crate::support::http;
use crate::support::pacer::{End, Pacer};
use crate::support::provider::{Config, Provider};
use crate::support::relay::UdpRelay;
use crate::support::scratch::Scratch;
use crate::support::tcp::{ANY_PORT, Server};
use crate::support::tools::{self, BUSYBOX, IP, NSENTER, QEMU};
use crate::support::transfer::Transfer;

type Check = fn(&Host) -> Result<()>;

const CHECKS: &[(&str, Check)] = &[
    ("VM: it refuses to start without real entropy", boot::no_entropy),
    ("VM: it refuses to start without a supported NIC", boot::no_nic),
    ("VM: one vCPU serves, with a warning", boot::one_cpu),
    ("VM: service resumes after it is killed under load", boot::killed),
    ("VM: a tenant that corrupts its region is cut off alone", tenants::corruption),
    ("VM: a tenant joins a running VM", tenants::added_live),
    ("VM: tenants are added and removed live, and outlast a drain", tenants::administered),
    ("VM: no key is in a log, a status or a command line", tenants::keys_stay_private),
    ("VM: a tap device carries IPv4, IPv6 and ping", network::tap),
];

pub(super) fn require() -> Result<()> {
    tools::require(&[BUSYBOX, IP, NSENTER, QEMU])?;
    tools::require_root("test vm")
}

pub(super) fn run(pacer: &Pacer, tally: &mut Tally) -> Result<()> {
    tally.check("VM: rustfmt and clippy", image::lint);
    if !CHECKS.iter().any(|(name, _)| tally.wants(name)) {
        return Ok(());
    }
    let image = image::build()?;
    for (name, check) in CHECKS {
        tally.check(name, || Scratch::with(|scratch| check(&Host { pacer, scratch, image: &image })));
    }
    Ok(())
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
struct Site {
    key: PathBuf,
    client: End,
    wire: UdpRelay,
    server: End,
    _origin: Server,
}

impl Site {
    fn start(host: &Host, provider: &Provider, name: &str, address: SocketAddr) -> Result<Self> {
        let origin = http::serve_locally(&Pace::EMULATED.pages())?;
        let (key, wire) = (host.pacer.keygen(host.scratch)?, UdpRelay::start(address, 0.0)?);
        let server = provider.serve(name, origin.address, &key, &Pace::EMULATED.class())?;
        Ok(Self { client: provider.connect(wire.address, &key)?, key, wire, server, _origin: origin })
    }

    fn open(&self) -> Result<TcpStream> {
        Ok(TcpStream::connect(self.client.address)?)
    }

    fn one_shape(&self) -> Result<()> {
        emulated::one_shape(Pace::EMULATED, &self.wire, || self.open())
    }
}

/// A tenant that carries transfers in a steady class, and its client.
struct Pipe {
    client: End,
    server: End,
    origin: TcpListener,
}

impl Pipe {
    /// More than any check waits for.
    const ENDLESS: u64 = 1 << 30;
    /// Many times the first congestion window.
    const SOME: u64 = 128 << 10;

    fn start(host: &Host, provider: &Provider, name: &str, address: SocketAddr) -> Result<Self> {
        let (origin, key) = (TcpListener::bind(ANY_PORT)?, host.pacer.keygen(host.scratch)?);
        let server = provider.serve(name, origin.local_addr()?, &key, STEADY_CLASS)?;
        Ok(Self { client: provider.connect(address, &key)?, server, origin })
    }

    fn transfer(&self, length: u64) -> Result<Transfer> {
        Transfer::start(TcpStream::connect(self.client.address)?, &self.origin, length)
    }
}
