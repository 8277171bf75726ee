//! Two hosts on a link, a key, and the means to start Pacer and an application on each.

use std::ffi::OsString;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::capture::Capture;
use super::netns::Link;
use super::pacer::{End, Pacer};
use super::scratch::Scratch;
use super::tcp::ANY_PORT;
use super::transfer::Transfer;

/// What one end of a tunnel is started with.
#[derive(Clone, Default)]
pub(crate) struct Setup {
    /// The lines of the `[shaper]` table.
    pub(crate) shaper: String,
    pub(crate) environment: Vec<(&'static str, OsString)>,
}

pub(crate) struct Rig<'a> {
    pub(crate) pacer: &'a Pacer,
    pub(crate) scratch: &'a Scratch,
    pub(crate) link: Link,
    pub(crate) key: PathBuf,
    /// Where `pacer serve` listens.
    pub(crate) address: SocketAddr,
    pub(crate) server: Setup,
    pub(crate) client: Setup,
}

impl Rig<'_> {
    /// Runs `scenario` on new hosts.
    pub(crate) fn with<T>(pacer: &Pacer, scenario: impl FnOnce(&mut Rig) -> Result<T>) -> Result<T> {
        Scratch::with(|scratch| {
            let (link, key, address) = (Link::new()?, pacer.keygen(scratch)?, (Link::SERVER_V4, 7443).into());
            let (server, client) = Default::default();
            scenario(&mut Rig { pacer, scratch, link, key, address, server, client })
        })
    }

    /// Gives both ends this `[shaper]` table.
    pub(crate) fn tune(&mut self, shaper: &str) {
        self.server.shaper = shaper.into();
        self.client.shaper = shaper.into();
    }

    /// `pacer serve` in front of `origin`, with these `[class.NAME]` tables, for [`Pacer::start`].
    pub(crate) fn server_command(&self, origin: SocketAddr, classes: &str) -> Result<Command> {
        let classes =
            self.scratch.write("classes.toml", format!("{classes}\n[shaper]\n{}\n", self.server.shaper))?;
        let mut command =
            self.link.server.enter(&self.pacer.serve(self.address, origin, &self.key, &classes));
        command.envs(self.server.environment.clone());
        Ok(command)
    }

    /// Starts that command as it is.
    pub(crate) fn serve(&self, origin: SocketAddr, classes: &str) -> Result<End> {
        self.pacer.start(self.scratch, "serve", &mut self.server_command(origin, classes)?)
    }

    /// Starts `pacer connect`, whether or not a server will answer.
    pub(crate) fn start_client(&self, class: &str) -> Result<End> {
        let config = self.scratch.write("client.toml", format!("[shaper]\n{}\n", self.client.shaper))?;
        let mut command = self.link.client.enter(&self.pacer.connect(self.address, &self.key));
        command.args(["--class", class, "--config"]).arg(config);
        self.pacer.start(self.scratch, "connect", command.envs(self.client.environment.clone()))
    }

    /// Starts `pacer connect`, and waits for its tunnel.
    pub(crate) fn connect(&self, class: &str) -> Result<End> {
        let client = self.start_client(class)?;
        client.wait_for_tunnel(1).and(Ok(client))
    }

    /// Records the link at the server's end, as single packets.
    pub(crate) fn capture(&self) -> Result<Capture> {
        self.link.disable_offloads()?;
        Capture::start(self.scratch, &self.link.server, Link::DEVICE, self.address.ip())
    }

    /// A socket for an application on the server.
    pub(crate) fn origin(&self) -> Result<TcpListener> {
        self.link.server.open(|| TcpListener::bind(ANY_PORT))
    }

    /// A connection from an application on the client into the tunnel.
    pub(crate) fn open(&self, client: &End) -> Result<TcpStream> {
        self.link.client.open(|| TcpStream::connect(client.address))
    }

    /// Starts to send `length` bytes each way between a new connection to `client` and `origin`.
    pub(crate) fn transfer(&self, client: &End, origin: &TcpListener, length: u64) -> Result<Transfer> {
        Transfer::start(self.open(client)?, origin, length)
    }
}
