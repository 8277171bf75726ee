//! Two hosts on a link, a key, and the means to start Pacer and an application on each.

use std::ffi::OsString;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::capture::Capture;
use crate::netns::Link;
use crate::pacer::{Endpoint, Pacer};
use crate::scratch::Scratch;
use crate::tcp::ANY_PORT;
use crate::transfer::Transfer;

/// What one end of a tunnel is started with.
#[derive(Clone, Default)]
pub struct EndpointSettings {
    /// The lines of the `[shaper]` table.
    pub shaper: String,
    /// Further environment variables.
    pub environment: Vec<(&'static str, OsString)>,
}

/// The hosts and the settings of one scenario.
pub struct Rig<'a> {
    /// The binary under test.
    pub pacer: &'a Pacer,
    /// For the scenario's files and logs.
    pub scratch: &'a Scratch,
    /// The two hosts, and the link between them.
    pub link: Link,
    /// The key file of both ends.
    pub key: PathBuf,
    /// Where `pacer serve` listens.
    pub address: SocketAddr,
    /// For each `pacer serve` that is started from here on.
    pub server: EndpointSettings,
    /// For each `pacer connect` that is started from here on.
    pub client: EndpointSettings,
}

impl Rig<'_> {
    /// Runs `scenario` on new hosts.
    pub fn with<T>(pacer: &Pacer, scenario: impl FnOnce(&mut Rig) -> Result<T>) -> Result<T> {
        Self::on(Link::new()?, pacer, scenario)
    }

    /// Runs `scenario` on the hosts of this link.
    pub fn on<T>(link: Link, pacer: &Pacer, scenario: impl FnOnce(&mut Rig) -> Result<T>) -> Result<T> {
        Scratch::with(|scratch| {
            let (key, address) = (pacer.keygen(scratch)?, (Link::SERVER_V4, 7443).into());
            let (server, client) = Default::default();
            scenario(&mut Rig { pacer, scratch, link, key, address, server, client })
        })
    }

    /// Gives both ends this `[shaper]` table.
    pub fn set_shaper_settings(&mut self, shaper: &str) {
        self.server.shaper = shaper.into();
        self.client.shaper = shaper.into();
    }

    /// `pacer serve` in front of `origin`, with these `[class.NAME]` tables, for [`Pacer::start`].
    pub fn server_command(&self, origin: SocketAddr, classes: &str) -> Result<Command> {
        let classes =
            self.scratch.write("classes.toml", format!("{classes}\n[shaper]\n{}\n", self.server.shaper))?;
        let mut command =
            self.link.server.enter(&self.pacer.serve(self.address, origin, &self.key, &classes));
        command.envs(self.server.environment.clone());
        Ok(command)
    }

    /// Starts that command as it is.
    pub fn serve(&self, origin: SocketAddr, classes: &str) -> Result<Endpoint> {
        self.pacer.start(self.scratch, "serve", &mut self.server_command(origin, classes)?)
    }

    /// `pacer connect` in this class, for [`Pacer::start`].
    pub fn client_command(&self, class: &str) -> Result<Command> {
        let config = self.scratch.write("client.toml", format!("[shaper]\n{}\n", self.client.shaper))?;
        let mut command = self.link.client.enter(&self.pacer.connect(self.address, &self.key));
        command.args(["--class", class, "--config"]).arg(config).envs(self.client.environment.clone());
        Ok(command)
    }

    /// Starts that command as it is, whether or not a server will answer.
    pub fn start_client(&self, class: &str) -> Result<Endpoint> {
        self.pacer.start(self.scratch, "connect", &mut self.client_command(class)?)
    }

    /// Starts `pacer connect`, and waits for its tunnel.
    pub fn connect(&self, class: &str) -> Result<Endpoint> {
        let client = self.start_client(class)?;
        client.wait_for_tunnel(1).and(Ok(client))
    }

    /// Records the link at the server's end, as single packets.
    pub fn capture(&self) -> Result<Capture> {
        self.link.disable_offloads()?;
        Capture::start(self.scratch, &self.link.server, Link::DEVICE, self.address.ip())
    }

    /// A socket for an application on the server.
    pub fn origin(&self) -> Result<TcpListener> {
        self.link.server.open(|| TcpListener::bind(ANY_PORT))
    }

    /// A connection from an application on the client into the tunnel.
    pub fn open(&self, client: &Endpoint) -> Result<TcpStream> {
        self.link.client.open(|| TcpStream::connect(client.address))
    }

    /// Starts to send `length` bytes each way between a new connection to `client` and `origin`.
    pub fn transfer(&self, client: &Endpoint, origin: &TcpListener, length: u64) -> Result<Transfer> {
        Transfer::start(self.open(client)?, origin, length)
    }
}
