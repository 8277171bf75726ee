//! `pacer connect`: keeps a tunnel up, and relays local TCP connections, or its own input and output, through it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pacer_abi::MILLIS;
use pacer_config::units;
use pacer_core::MAX_LEASE_GRID;
use pacer_proxy::{Address, ClientProxy, relay_stdio, socks_key};
use pacer_user::{Client, DialError, Key, Name, Schedule, ShaperConfig, TunnelState, key};
use tracing::{info, warn};

use crate::describe;
use crate::status::{Report, Role, StatusSocket};
use crate::uplink::{Source, Uplink};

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
    /// Start leases only at multiples of this, so that a program's timing does not show when its answers came
    #[arg(long, value_name = "TIME", value_parser = lease_grid)]
    lease_grid: Option<Duration>,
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
        Ok(if self.socks { socks_key(&key) } else { key })
    }

    pub(crate) fn load_config(&self) -> Result<ShaperConfig> {
        Ok(self.config.as_ref().map_or_else(|| Ok(ShaperConfig::client()), ShaperConfig::load_client)?)
    }
}

fn class_name(text: &str) -> Result<Name, &'static str> {
    Name::new(text).ok_or("a class's name is 1 to 32 letters, digits, `.`, `_` or `-`")
}

fn lease_grid(text: &str) -> Result<Duration, &'static str> {
    (units::duration(text)
        .filter(|period| (MILLIS..=MAX_LEASE_GRID).contains(period))
        .map(Duration::from_nanos))
    .ok_or("give a time with its unit, from 1ms to 1h")
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let local = args.listen.as_ref().context("give --listen or --stdio")?;
    let proxy = ClientProxy::bind(local, args.socks)
        .await
        .with_context(|| format!("cannot listen on TCP {local}"))?;
    let address = proxy.local_addr()?;
    let mut status = StatusSocket::bind(args.status.clone(), None)?;
    let mut dialer = Dialer::dial(&args).await?;
    let client = Arc::clone(&dialer.client);
    if !address.ip().to_canonical().is_loopback() {
        warn!(
            "{address} is not a loopback address: whoever reaches it can use the tunnel, unshaped up to here"
        );
    }
    crate::output::print(&format!("listening on {address}\n"))?;

    let mut relaying = pin!(proxy.run(Arc::clone(&client)));
    loop {
        tokio::select! {
            state = dialer.next_state() => state.map(drop)?,
            never = &mut relaying => match never {},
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
    let mut dialer = Dialer::dial(&args).await?;
    let mut untried = dialer.servers.len();
    loop {
        match dialer.next_state().await? {
            TunnelState::Up(_) => break,
            TunnelState::Dialing => {}
            TunnelState::Failed(DialError::Silence) if untried > 1 => untried -= 1,
            TunnelState::Failed(reason) => bail!("no tunnel to {}: {reason}", args.server),
        }
    }
    relay_stdio(dialer.client.connect()?).await
}

/// A client, and what it takes to keep its tunnel up.
struct Dialer<'a> {
    args: &'a Args,
    client: Arc<Client>,
    uplink: Option<Uplink>,
    /// The server's addresses. The first is being dialled.
    servers: Vec<SocketAddr>,
    /// The description of the class that was last logged. `None` until a tunnel has been up.
    logged_class: Option<String>,
}

impl<'a> Dialer<'a> {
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
            let client = Client::dial(server, key, class, &config).context("cannot start the shaper")?;
            if config.settings.realtime {
                crate::runtime::raise_priority();
            }
            (client, None)
        };
        let client = Arc::new(client.with_lease_grid(args.lease_grid.unwrap_or_default())?);
        Ok(Self { args, client, uplink, servers, logged_class: None })
    }

    /// Waits for the tunnel's state to change, and acts on it. This is safe to cancel.
    async fn next_state(&mut self) -> Result<TunnelState> {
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
                let description = describe::class(&tunnel.class, tunnel.payload, None);
                if self.logged_class.as_ref() != Some(&description) {
                    info!("{description}");
                    let is_leased =
                        matches!(tunnel.class.schedule, Schedule::Steady(steady) if steady.lease.is_some());
                    if self.args.lease_grid.is_some() && !is_leased {
                        warn!("class {class} has no lease, so --lease-grid has no effect");
                    }
                }
                self.logged_class = Some(description);
            }
            // Before the first tunnel, this is a wrong flag. Later, the server's file may be in the middle of an edit.
            TunnelState::Failed(DialError::UnknownClass) if self.logged_class.is_none() => {
                bail!("{server} has no class `{class}`; name one from its classes file with --class");
            }
            TunnelState::Failed(DialError::Forbidden) if self.logged_class.is_none() => {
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
