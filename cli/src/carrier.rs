//! The TCP carrier's flags, and its part of `pacer status`.

use std::fmt;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use pacer_hosted::carrier::{Fallback, Status};
use pacer_proxy::Address;
use serde::{Deserialize, Serialize};

/// Why a guest cannot add TCP to a shaper that is not its own.
const NEEDS_OWN_SHAPER: &str = "--tcp cannot go with --shaper or --device: a provider's shaper sends only UDP, and a TCP \
                                connection from this machine would not be shaped";

/// What a client that may not fall back is told when its server is silent.
pub(crate) const HINT: &str =
    "if this network blocks UDP, and the server runs with --tcp, give that port as --tcp PORT";

#[derive(clap::Args)]
pub(crate) struct ListenArgs {
    /// Also accept tunnels at this TCP address, from clients whose UDP is blocked; repeat it for more
    #[arg(long = "tcp", id = "tcp", value_name = "HOST:PORT")]
    addresses: Vec<Address>,
}

impl ListenArgs {
    /// The addresses to listen on, if any.
    pub(crate) async fn resolve(&self, has_provider: bool) -> Result<Vec<SocketAddr>> {
        ensure!(self.addresses.is_empty() || !has_provider, NEEDS_OWN_SHAPER);
        Address::resolve_local(&self.addresses).await
    }
}

#[derive(clap::Args)]
pub(crate) struct FallbackArgs {
    /// Where UDP gets no answer, fall back to this TCP port of the server, from its own --tcp
    #[arg(long = "tcp", id = "tcp", value_name = "PORT", value_parser = port)]
    pub(crate) port: Option<u16>,
}

impl FallbackArgs {
    pub(crate) fn fallback(&self, has_provider: bool) -> Result<Option<Fallback>> {
        ensure!(self.port.is_none() || !has_provider, NEEDS_OWN_SHAPER);
        Ok(self.port.map(Fallback::to))
    }
}

fn port(text: &str) -> Result<u16, &'static str> {
    text.parse().ok().filter(|&port| port > 0).ok_or("give only the server's TCP port, such as 443")
}

/// The carrier of a process that has `--tcp`.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum CarrierReport {
    Serve { listen: Vec<SocketAddr>, connections: u64, refused: u64, dropped: u64 },
    Connect { port: u16, in_use: bool, connections: u64, dropped: u64 },
}

impl CarrierReport {
    pub(crate) fn of_server(
        listen: Vec<SocketAddr>,
        Status { connections, refused, dropped, .. }: Status,
    ) -> Self {
        Self::Serve { listen, connections, refused, dropped }
    }

    pub(crate) fn of_client(fallback: &Fallback) -> Self {
        let Status { has_fallen_back, connections, dropped, .. } = fallback.monitor.status();
        Self::Connect { port: fallback.port, in_use: has_fallen_back, connections, dropped }
    }
}

impl fmt::Display for CarrierReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Serve { listen, connections, refused, dropped } => {
                let listen = listen.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
                write!(f, "UDP, and TCP on {listen}; connections {connections}, refused {refused}, ")?;
                write!(f, "datagrams dropped {dropped}")
            }
            Self::Connect { port, in_use: true, dropped, .. } => {
                write!(f, "TCP, to port {port}; datagrams dropped {dropped}")
            }
            Self::Connect { port, in_use: false, .. } => write!(f, "UDP, with a fallback to TCP port {port}"),
        }
    }
}
