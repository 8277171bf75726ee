//! `pacer connect`: keeps a tunnel up, and relays local TCP connections, or its own input and output, through it.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use pacer_core::{Error, Reason};
use pacer_user::{Client, DialError, Key, Name, ShaperConfig, Stream, TunnelState, key};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use crate::net::{ACCEPT_PAUSE, Address};
use crate::relay::{relay, socket_for};
use crate::status::{Report, Role, StatusSocket};
use crate::uplink::{Source, Uplink};
use crate::{browse, describe, stdio};

const BACKLOG: u32 = 1024;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The UDP address of `pacer serve`
    #[arg(value_name = "SERVER:PORT")]
    pub server: Address,
    /// The TCP address on which to accept connections; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", required_unless_present = "stdio")]
    pub listen: Option<Address>,
    /// Be a SOCKS5 proxy there, to the destinations that the server allows
    #[arg(long)]
    socks: bool,
    /// In place of --listen, relay standard input and output as one flow, as for SSH's ProxyCommand
    #[arg(long, conflicts_with_all = ["listen", "socks", "status"])]
    pub stdio: bool,
    /// This client's key, which the server also holds
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    /// The server's class to use
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = class_name)]
    pub class: Name,
    /// A TOML file whose `[shaper]` table tunes this end's shaper
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Send through a provider's shaper, at the socket of a tenant that has `outward = true`
    #[arg(long, value_name = "SOCKET", conflicts_with = "config")]
    pub shaper: Option<PathBuf>,
    /// Send through the kernel driver's device, such as /dev/pacer0
    #[arg(long, value_name = "DEVICE", conflicts_with_all = ["config", "shaper"])]
    pub device: Option<PathBuf>,
    /// The socket for `pacer status` [default: one in a private directory]
    #[arg(long, value_name = "SOCKET")]
    status: Option<PathBuf>,
}

impl Args {
    /// The key to dial with.
    pub(crate) fn load_key(&self) -> Result<Key> {
        let key = key::load(&self.key)?;
        Ok(if self.socks { browse::key(&key) } else { key })
    }

    pub(crate) fn load_config(&self) -> Result<ShaperConfig> {
        Ok(self.config.as_ref().map_or_else(|| Ok(ShaperConfig::client()), ShaperConfig::load_client)?)
    }
}

fn class_name(text: &str) -> Result<Name, &'static str> {
    Name::new(text).ok_or("a class's name is 1 to 32 letters, digits, `.`, `_` or `-`")
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let local = args.listen.as_ref().context("give --listen or --stdio")?;
    let listener = listen(local).await.with_context(|| format!("cannot listen on TCP {local}"))?;
    let address = listener.local_addr()?;
    let mut status = StatusSocket::bind(args.status.clone(), None)?;
    let mut keeper = Keeper::dial(&args).await?;
    let client = Arc::clone(&keeper.client);
    if !address.ip().to_canonical().is_loopback() {
        warn!(
            "{address} is not a loopback address: whoever reaches it can use the tunnel, unshaped up to here"
        );
    }
    crate::print(&format!("listening on {address}\n"))?;

    loop {
        tokio::select! {
            state = keeper.next() => state.map(drop)?,
            accepted = listener.accept() => match accepted {
                Ok((tcp, from)) => _ = tokio::spawn(forward(tcp, from, Arc::clone(&client), args.socks)),
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            },
            Some(request) = status.request() => {
                let mut report = Report::new(Role::Connect, &address, &client.status()?);
                report.tunnel = Some(client.tunnel().into());
                request.answer(async { report });
            }
        }
    }
}

/// Tries each of the server's addresses once, and relays one flow.
pub(crate) async fn run_stdio(args: Args) -> Result<ExitCode> {
    let mut keeper = Keeper::dial(&args).await?;
    let mut untried = keeper.servers.len();
    loop {
        match keeper.next().await? {
            TunnelState::Up(_) => break,
            TunnelState::Dialing => {}
            TunnelState::Failed(DialError::Silence) if untried > 1 => untried -= 1,
            TunnelState::Failed(reason) => bail!("no tunnel to {}: {reason}", args.server),
        }
    }
    let flow = keeper.client.connect()?;
    flow.set_abort_on_drop(true);
    stdio::relay(flow).await
}

async fn listen(address: &Address) -> Result<TcpListener> {
    let address = address.resolve().await?[0];
    let socket = socket_for(address)?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket.listen(BACKLOG)?)
}

/// A client, and what it takes to keep its tunnel up.
struct Keeper<'a> {
    args: &'a Args,
    client: Arc<Client>,
    uplink: Option<Uplink>,
    /// The server's addresses. The first is being dialled.
    servers: Vec<SocketAddr>,
    /// The class that the server last gave, in words.
    described: Option<String>,
}

impl<'a> Keeper<'a> {
    /// Starts to dial at once, so that the tunnel's start says nothing of its first use.
    async fn dial(args: &'a Args) -> Result<Self> {
        let key = args.load_key()?;
        let servers = args.server.resolve().await?;
        let (server, class) = (servers[0], args.class);
        ensure!(server.port() != 0, "{} has no port; give the one that `pacer serve` printed", args.server);
        let (client, uplink) = if let Some(device) = &args.device {
            (Client::device(device, server, key, class)?, None)
        } else if let Some(socket) = &args.shaper {
            let (uplink, attachment) = Uplink::open(Source::Provider(socket.clone())).await?;
            (Client::attach(attachment, server, key, class)?, Some(uplink))
        } else {
            let config = args.load_config()?;
            (Client::dial(server, key, class, &config).context("cannot start the shaper")?, None)
        };
        Ok(Self { args, client: Arc::new(client), uplink, servers, described: None })
    }

    /// Waits for news of the tunnel, and acts on it. This is safe to cancel.
    async fn next(&mut self) -> Result<TunnelState> {
        let state = loop {
            tokio::select! {
                state = self.client.next_change() => break state?,
                Some(attachment) = async { Some(self.uplink.as_mut()?.changed().await) } => {
                    self.client.reattach(attachment?)?;
                }
            }
        };
        let Args { server, class, .. } = self.args;
        match state {
            TunnelState::Up(tunnel) => {
                let description = describe::class(&tunnel.class, tunnel.payload);
                if self.described.as_ref() != Some(&description) {
                    info!("{description}");
                }
                self.described = Some(description);
            }
            // At the start this is a typing mistake. Later it may be a server between two edits.
            TunnelState::Failed(DialError::UnknownClass) if self.described.is_none() => {
                bail!("{server} has no class `{class}`; name one from its classes file with --class");
            }
            TunnelState::Failed(DialError::Forbidden) if self.described.is_none() => {
                bail!("this tenant may not open tunnels; its provider must set `outward = true` for it");
            }
            TunnelState::Failed(DialError::Silence) if self.servers.len() > 1 => {
                self.servers.rotate_left(1);
                info!("trying {}, another address of {server}", self.servers[0]);
                self.client.redirect(self.servers[0])?;
            }
            TunnelState::Failed(_) | TunnelState::Dialing => {}
        }
        Ok(state)
    }
}

/// Opens a flow for the connection from `from`. It resets when dropped.
pub(crate) fn open(client: &Client, from: SocketAddr) -> io::Result<Stream> {
    let flow = client.connect().inspect_err(|error| warn!("reset a connection from {from}: {error}"))?;
    flow.set_abort_on_drop(true);
    Ok(flow)
}

/// Whether a flow failed because its other end chose to reset it.
pub(crate) fn is_abort(error: &io::Error) -> bool {
    is_reset(error, Reason::Aborted)
}

fn is_reset(error: &io::Error, reason: Reason) -> bool {
    error.get_ref().and_then(|error| error.downcast_ref()) == Some(&Error::Reset(reason))
}

async fn forward(tcp: TcpStream, from: SocketAddr, client: Arc<Client>, socks: bool) {
    let ending = if socks {
        browse::socks::relay(tcp, from, &client).await
    } else {
        async { relay(tcp, open(&client, from)?).await }.await
    };
    let never_answered = || client.status().is_ok_and(|status| status.counters.bytes_read == 0);
    match ending {
        Ok(()) => debug!("the connection from {from} ended cleanly"),
        Err(error) if !socks && is_abort(&error) && never_answered() => warn!(
            "the connection from {from} was reset by the server, which has yet to answer any. Likely causes: \
             its back end is down; it has --allow and no --to, and so takes only `connect --socks`"
        ),
        Err(error) if is_reset(&error, Reason::Uncalled) || is_reset(&error, Reason::Unsent) => {
            warn!("the connection from {from} failed: {error}")
        }
        Err(error) => debug!("the connection from {from} was reset: {error}"),
    }
}
