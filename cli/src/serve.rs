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
use tokio::time::timeout;
use tracing::{debug, info, warn};

use crate::describe;
use crate::http::{self, Front};
use crate::net::Address;
use crate::record::Recorder;
use crate::relay::{relay, socket_for};
use crate::status::{Report, Role, StatusSocket};
use crate::uplink::{Source, Uplink};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The UDP address on which to accept tunnels; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", required_unless_present_any = ["shaper", "device"])]
    listen: Option<Address>,
    /// In place of --listen, this tenant's socket at a provider's shaper
    #[arg(long, value_name = "SOCKET", conflicts_with = "listen")]
    shaper: Option<PathBuf>,
    /// In place of --listen, the kernel driver's device, such as /dev/pacer0
    #[arg(long, value_name = "DEVICE", conflicts_with_all = ["listen", "shaper"])]
    device: Option<PathBuf>,
    /// The TCP server to relay each flow to
    #[arg(long, value_name = "HOST:PORT")]
    to: Address,
    /// A client's key, from `pacer keygen`; repeat it for each client
    #[arg(long = "key", value_name = "FILE", required = true)]
    keys: Vec<PathBuf>,
    /// The classes on offer and the shaper's settings, in TOML
    #[arg(long, value_name = "FILE")]
    classes: PathBuf,
    /// Log each request and response to this new file, for `pacer profile`; the log holds what Pacer hides
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// The socket for `pacer status` [default: one in a private directory]
    #[arg(long, value_name = "SOCKET")]
    status: Option<PathBuf>,
    #[command(flatten)]
    http: http::Args,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.classes)?;
    let keys = load_keys(&args.keys)?;
    let front = Front::new(&args.http, &config.classes, &args.classes)?.map(Arc::new);
    let backend: Arc<[SocketAddr]> = args.to.resolve().await?.into();
    let status = StatusSocket::bind(args.status)?;

    if args.listen.is_none() && config.shaper != ShaperConfig::server() {
        warn!("[shaper] in {} has no effect: the provider sets it", args.classes.display());
    }
    let (mut uplink, listener) = match (&args.device, args.listen, args.shaper) {
        (Some(device), ..) => (None, Listener::device(device, &config.classes, &keys).await),
        (None, listen, socket) => {
            let source = match listen {
                Some(listen) => {
                    Source::Child { listen: listen.resolve().await?[0], config: config.shaper.clone() }
                }
                None => Source::Provider(socket.context("give --listen, --shaper or --device")?),
            };
            let (uplink, attachment) = Uplink::open(source).await?;
            (Some(uplink), Listener::attach(attachment, &config.classes, &keys).await)
        }
    };
    let listener = Arc::new(listener.with_context(|| format!("cannot serve {}", args.classes.display()))?);
    let payload = listener.payload_size().unwrap_or(payload_size(config.shaper.settings.engine.cell_size));
    let record = |path| Recorder::start(path, &listener, &config.classes, payload);
    let _recorder = args.record.as_deref().map(record).transpose()?;
    for class in &config.classes {
        info!("{}", describe::class(class, payload));
    }
    if config.classes.iter().all(|class| class.name != Name::DEFAULT) {
        warn!("no class is named `default`, so each client must name one with --class");
    }
    let place = args.device.map_or(listener.local_addr().to_string(), |device| device.display().to_string());
    crate::print(&format!("listening on {place}\n"))?;

    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let (flow, tunnel) = accepted?;
                flow.set_abort_on_drop(true);
                tokio::spawn(forward(flow, tunnel.peer, Arc::clone(&backend), front.clone()));
            }
            request = status.request() => {
                let mut report = Report::new(Role::Serve, &place, &listener.status()?);
                let (pid, shaper) = uplink.as_ref().map(Uplink::child).unzip();
                report.shaper_pid = pid.flatten();
                request.answer(async {
                    match shaper {
                        Some(shaper) => report.with_shaper(shaper.await),
                        None => report,
                    }
                });
            }
            Some(attachment) = async { Some(uplink.as_mut()?.changed().await) } => listener.reattach(attachment?)?,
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

async fn forward(flow: Stream, peer: SocketAddr, backend: Arc<[SocketAddr]>, front: Option<Arc<Front>>) {
    let tcp = async {
        connect(&backend).await.inspect_err(|error| {
            warn!("reset a flow from {peer}: cannot connect to {}: {error}; check --to", backend[0]);
        })
    };
    let ending = match front {
        Some(front) => front.relay(tcp, flow).await,
        None => async { relay(tcp.await?, flow).await }.await,
    };
    match ending {
        Ok(()) => debug!("a flow from {peer} ended cleanly"),
        Err(error) => debug!("a flow from {peer} was reset: {error}"),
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
