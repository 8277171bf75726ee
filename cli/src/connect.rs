//! `pacer connect`: keeps a tunnel up, and relays local TCP connections through it.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use pacer_user::{Client, DialError, Name, ShaperConfig, Stream, TunnelState, key};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use crate::describe;
use crate::net::{ACCEPT_PAUSE, Address};
use crate::relay::{relay, socket_for};
use crate::status::{Report, Role, StatusSocket};

const BACKLOG: u32 = 1024;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The UDP address of `pacer serve`
    #[arg(value_name = "SERVER:PORT")]
    server: Address,
    /// The TCP address on which to accept connections; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT")]
    listen: Address,
    /// This client's key, which the server also holds
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The server's class to use
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = class_name)]
    class: Name,
    /// A TOML file whose `[shaper]` table tunes this end's shaper
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The socket for `pacer status` [default: one in a private directory]
    #[arg(long, value_name = "SOCKET")]
    status: Option<PathBuf>,
}

fn class_name(text: &str) -> Result<Name, &'static str> {
    Name::new(text).ok_or("a class's name is 1 to 32 letters, digits, `.`, `_` or `-`")
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let key = key::load(&args.key)?;
    let config =
        args.config.as_ref().map_or_else(|| Ok(ShaperConfig::client()), ShaperConfig::load_client)?;
    let servers = args.server.resolve().await?;
    ensure!(servers[0].port() != 0, "{} has no port; give the one that `pacer serve` printed", args.server);
    let listener =
        listen(&args.listen).await.with_context(|| format!("cannot listen on TCP {}", args.listen))?;
    let address = listener.local_addr()?;
    let status = StatusSocket::bind(args.status.clone())?;
    let client = Client::dial(servers[0], key, args.class, &config).context("cannot start the shaper")?;
    if !address.ip().to_canonical().is_loopback() {
        warn!(
            "{address} is not a loopback address: whoever reaches it can use the tunnel, unshaped up to here"
        );
    }
    crate::print(&format!("listening on {address}\n"))?;

    let mut tending = std::pin::pin!(tend(&client, &args, servers));
    loop {
        tokio::select! {
            result = &mut tending => return result,
            accepted = listener.accept() => match accepted {
                Ok((tcp, from)) => match client.connect() {
                    Ok(flow) => {
                        flow.set_abort_on_drop(true);
                        tokio::spawn(forward(tcp, flow, from));
                    }
                    Err(error) => warn!("reset a connection from {from}: {error}"),
                },
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            },
            request = status.request() => {
                let mut report = Report::new(Role::Connect, &address, &client.status()?);
                report.tunnel = Some(client.tunnel().into());
                request.answer(async { report });
            }
        }
    }
}

async fn listen(address: &Address) -> Result<TcpListener> {
    let address = address.resolve().await?[0];
    let socket = socket_for(address)?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket.listen(BACKLOG)?)
}

/// Prints the class that the server gives, and tries the server's other addresses on silence.
async fn tend(client: &Client, args: &Args, servers: Vec<SocketAddr>) -> Result<()> {
    let mut current = servers[0];
    let mut described = None;
    loop {
        match client.next_change().await? {
            TunnelState::Up(tunnel) => {
                let description = describe::class(&tunnel.class, tunnel.payload);
                if described.as_ref() != Some(&description) {
                    info!("{description}");
                }
                described = Some(description);
            }
            // At the start this is a typing mistake. Later it may be a server between two edits.
            TunnelState::Failed(DialError::UnknownClass) if described.is_none() => {
                bail!(
                    "{} has no class `{}`; name one from its classes file with --class",
                    args.server,
                    args.class
                );
            }
            TunnelState::Failed(DialError::Silence) => {
                let after = servers.iter().position(|&server| server == current).map_or(0, |index| index + 1);
                let next = servers.get(after).copied().unwrap_or(servers[0]);
                if next != current {
                    info!("trying {next}, another address of {}", args.server);
                    client.redirect(next)?;
                    current = next;
                }
            }
            TunnelState::Failed(_) | TunnelState::Dialing => {}
        }
    }
}

async fn forward(tcp: TcpStream, flow: Stream, from: SocketAddr) {
    match relay(tcp, flow).await {
        Ok(()) => debug!("the connection from {from} ended cleanly"),
        Err(error) => debug!("the connection from {from} was reset: {error}"),
    }
}
