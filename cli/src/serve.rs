//! `pacer serve`: accepts flows and relays each to a TCP server.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pacer_engine::payload_size;
use pacer_user::{Leak, Listener, ShaperConfig, Stream, TunnelInfo};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::channel;
use tracing::{debug, warn};

use crate::browse::allow::{List, Rule};
use crate::hold::{self, Hold, Raw};
use crate::http::{self, Front};
use crate::net::Address;
use crate::record::Recorder;
use crate::relay::{connect, relay};
use crate::reload::{self, Contents, Files, Reloader};
use crate::status::{Report, Role, StatusSocket};
use crate::uplink::{Source, Uplink};
use crate::{browse, keys};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The UDP address on which to accept tunnels; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", required_unless_present_any = ["shaper", "device"])]
    pub listen: Option<Address>,
    /// In place of --listen, this tenant's socket at a provider's shaper
    #[arg(long, value_name = "SOCKET", conflicts_with = "listen")]
    shaper: Option<PathBuf>,
    /// In place of --listen, the kernel driver's device, such as /dev/pacer0
    #[arg(long, value_name = "DEVICE", conflicts_with_all = ["listen", "shaper"])]
    device: Option<PathBuf>,
    /// The TCP server to relay each flow to
    #[arg(long, value_name = "HOST:PORT", required_unless_present = "allow")]
    pub to: Option<Address>,
    /// A destination for `connect --socks`, such as '*.example.com:443', and where it really is; repeat it
    #[arg(long, value_name = "HOST:PORT[=HOST:PORT]")]
    pub allow: Vec<Rule>,
    /// A client's key, from `pacer keygen`, or a directory of *.key files; repeat it for more
    #[arg(long = "key", value_name = "FILE|DIR", required = true)]
    pub keys: Vec<PathBuf>,
    /// The classes on offer and the shaper's settings, in TOML
    #[arg(long, value_name = "FILE")]
    pub classes: PathBuf,
    /// Log each request and response to this new file, for `pacer profile`; the log holds what Pacer hides
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// The socket for `pacer status` and `pacer reload` [default: one in a private directory]
    #[arg(long, value_name = "SOCKET")]
    status: Option<PathBuf>,
    #[command(flatten)]
    pub http: http::Args,
    #[command(flatten)]
    pub hold: hold::Args,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let hangups = signal(SignalKind::hangup())?;
    let files = Arc::new(Files { classes: args.classes.clone(), keys: args.keys, http: args.http });
    let Contents { config, keys, front } = files.read()?;
    ensure!(!keys.is_empty(), "--key names no *.key file; make one with `pacer keygen --out DIR/NAME.key`");
    let to = match &args.to {
        Some(to) => Some(to.resolve().await?),
        None => None,
    };
    let hold = Hold::new(&args.hold, &config.classes, files.http.is_http())?;
    let routes = Arc::new(Routes { to, front, hold, allowed: List::new(&args.allow).await? });
    let (asks, reloads) = channel(1);
    let mut status = StatusSocket::bind(args.status, Some(asks))?;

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
    let recorder = args.record.as_deref().map(record).transpose()?;
    reload::announce(&config.classes, &[], payload);
    let place = args.device.map_or(listener.local_addr().to_string(), |device| device.display().to_string());
    crate::print(&format!("listening on {place}\n"))?;

    let (front, is_recording) = (routes.front.as_ref(), recorder.is_some());
    let reloader = Reloader { files, listener: &listener, front, config, payload, is_recording };
    let mut reloading = pin!(reloader.run(hangups, reloads));
    loop {
        tokio::select! {
            () = &mut reloading => return Ok(()),
            accepted = listener.accept() => {
                let (flow, tunnel) = accepted?;
                flow.set_abort_on_drop(true);
                tokio::spawn(Arc::clone(&routes).forward(flow, tunnel));
            }
            Some(request) = status.request() => {
                let mut state = listener.status()?;
                state.ledger.add(Leak::Misprediction, routes.hold.as_ref().map(Hold::leaked).unwrap_or_default());
                let mut report = Report::new(Role::Serve, &place, &state);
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

/// Where flows go.
struct Routes {
    to: Option<Vec<SocketAddr>>,
    front: Option<Front>,
    hold: Option<Hold>,
    allowed: List,
}

impl Routes {
    async fn forward(self: Arc<Self>, flow: Stream, tunnel: TunnelInfo) {
        let peer = tunnel.peer;
        let ending = if keys::names_destinations(&tunnel) {
            browse::server::relay(flow, peer, &self.allowed).await
        } else if let Some(to) = &self.to {
            self.relay(flow, peer, to).await
        } else {
            return warn!(
                "reset a flow from {peer}: it names no destination; give `pacer connect` --socks, or this \
                 server --to"
            );
        };
        match ending {
            Ok(()) => debug!("a flow from {peer} ended cleanly"),
            Err(error) => debug!("a flow from {peer} was reset: {error}"),
        }
    }

    async fn relay(&self, flow: Stream, peer: SocketAddr, to: &[SocketAddr]) -> io::Result<()> {
        let tcp = async {
            connect(to).await.inspect_err(|error| {
                warn!("reset a flow from {peer}: cannot connect to {}: {error}; check --to", to[0]);
            })
        };
        match (&self.front, &self.hold) {
            (Some(front), hold) => front.relay(tcp, flow, hold.as_ref()).await,
            (None, Some(hold)) => hold.relay(tcp, &flow, &flow, &flow, Raw).await,
            (None, None) => relay(tcp.await?, flow).await,
        }
    }
}
