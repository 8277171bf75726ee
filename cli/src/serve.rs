//! `pacer serve`: accepts flows and relays each to a TCP server.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use pacer_engine::payload_size;
use pacer_user::{Config, Key, Listener, Name, ShaperConfig, Stream, key};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tracing::{debug, error, info, warn};

use crate::describe;
use crate::net::Address;
use crate::relay::{relay, socket_for};
use crate::shaper::ShaperProcess;
use crate::status::{Report, Role, StatusSocket};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RESTART_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_RESTART_PAUSE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The UDP address on which to accept tunnels; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT")]
    listen: Address,
    /// The TCP server to relay each flow to
    #[arg(long, value_name = "HOST:PORT")]
    to: Address,
    /// A client's key, from `pacer keygen`; repeat it for each client
    #[arg(long = "key", value_name = "FILE", required = true)]
    keys: Vec<PathBuf>,
    /// The classes on offer and the shaper's settings, in TOML
    #[arg(long, value_name = "FILE")]
    classes: PathBuf,
    /// The socket for `pacer status` [default: one in a private directory]
    #[arg(long, value_name = "SOCKET")]
    status: Option<PathBuf>,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.classes)?;
    let keys = load_keys(&args.keys)?;
    let backend: Arc<[SocketAddr]> = args.to.resolve().await?.into();
    let status = StatusSocket::bind(args.status)?;

    let (mut shaper, attachment) =
        ShaperProcess::spawn(args.listen.resolve().await?[0], &config.shaper).await?;
    let listener = Listener::attach(attachment, &config.classes, &keys)
        .await
        .with_context(|| format!("cannot serve {}", args.classes.display()))?;
    for class in &config.classes {
        info!("{}", describe::class(class, payload_size(config.shaper.settings.engine.cell_size)));
    }
    if config.classes.iter().all(|class| class.name != Name::DEFAULT) {
        warn!("no class is named `default`, so each client must name one with --class");
    }
    crate::print(&format!("listening on {}\n", listener.local_addr()))?;

    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let (flow, tunnel) = accepted?;
                flow.set_abort_on_drop(true);
                tokio::spawn(forward(flow, tunnel.peer, Arc::clone(&backend)));
            }
            request = status.request() => {
                let mut report = Report::new(Role::Serve, listener.local_addr(), &listener.status()?);
                report.shaper_pid = shaper.pid();
                let shaper = shaper.status();
                request.answer(async { report.with_shaper(shaper.await) });
            }
            exit = shaper.exited() => {
                error!("the shaper ended ({}); open flows are reset, and a new shaper is starting", exit?);
                shaper = restart(&listener, &config.shaper).await?;
            }
        }
    }
}

fn load_keys(paths: &[PathBuf]) -> Result<Vec<Key>> {
    let mut keys: Vec<Key> = Vec::new();
    for path in paths {
        let key = key::load(path)?;
        if let Some(first) = keys.iter().position(|other| other.0 == key.0) {
            bail!("{} and {} hold the same key; give it once", paths[first].display(), path.display());
        }
        keys.push(key);
    }
    Ok(keys)
}

/// Starts a shaper on the address that the last one had, however long that takes.
async fn restart(listener: &Listener, config: &ShaperConfig) -> Result<ShaperProcess> {
    let mut pause = FIRST_RESTART_PAUSE;
    loop {
        sleep(pause).await;
        match ShaperProcess::spawn(listener.local_addr(), config).await {
            Ok((shaper, attachment)) => {
                listener.reattach(attachment)?;
                return Ok(shaper);
            }
            Err(error) => error!("{error:#}; trying again"),
        }
        pause = LONGEST_RESTART_PAUSE.min(2 * pause);
    }
}

async fn forward(flow: Stream, peer: SocketAddr, backend: Arc<[SocketAddr]>) {
    match connect(&backend).await {
        Ok(tcp) => match relay(tcp, flow).await {
            Ok(()) => debug!("a flow from {peer} ended cleanly"),
            Err(error) => debug!("a flow from {peer} was reset: {error}"),
        },
        Err(error) => {
            warn!("reset a flow from {peer}: cannot connect to {}: {error}; check --to", backend[0])
        }
    }
}

/// Connects to the first address that accepts.
async fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut first_error = None;
    for &address in addresses {
        let attempt = async { timeout(CONNECT_TIMEOUT, socket_for(address)?.connect(address)).await? };
        match attempt.await {
            Ok(tcp) => return Ok(tcp),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
}
