//! `pacer serve`: accepts flows and relays each to a TCP server.

use std::cell::Cell;
use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pacer_engine::payload_size;
use pacer_proxy::{Address, AllowList, AllowRule, Backend, Hold, Identity, ServerProxy};
use pacer_user::{ClassSet, Leak, Listener, ShaperConfig};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::channel;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tracing::{info, warn};

use crate::carrier::ListenArgs;
use crate::drain::DrainArgs;
use crate::keys::{self, KeyArgs};
use crate::metrics::{self, MetricsArgs, Reading};
use crate::output::listening_on;
use crate::proxy_args::{HoldArgs, HttpArgs};
use crate::record::Recorder;
use crate::reload::{self, Contents, Files, Reloader};
use crate::runtime::stop_signal;
use crate::status::{Report, Role, StatusSocket};
use crate::uplink::{Source, Uplink};
use crate::watch::Watch;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The UDP address on which to accept tunnels; port 0 picks a free one; repeat it for more
    #[arg(long, value_name = "HOST:PORT", required_unless_present_any = ["shaper", "device"])]
    pub listen: Vec<Address>,
    #[command(flatten)]
    pub tcp: ListenArgs,
    /// In place of --listen, this tenant's socket at a provider's shaper
    #[arg(long, value_name = "SOCKET", conflicts_with = "listen")]
    shaper: Option<PathBuf>,
    /// In place of --listen, a guest VM's device: /dev/pacer0, or a PCI address such as 0000:01:00.0
    #[arg(long, value_name = "DEVICE", conflicts_with_all = ["listen", "shaper"])]
    pub device: Option<PathBuf>,
    /// The TCP server or Unix socket to relay each flow to
    #[arg(long, value_name = "HOST:PORT|unix:PATH", required_unless_present_any = ["allow", "tun"])]
    pub to: Option<Backend>,
    /// Destinations for `connect --socks`, such as '*.example.com:443', 10.0.0.0/8:22 or '*:*', and where they
    /// really are; repeat it
    #[arg(long, value_name = "HOST:PORT[=HOST:PORT]")]
    pub allow: Vec<AllowRule>,
    /// Send the client's name and address in a PROXY protocol v2 header, to --to and to what follows an = in --allow
    #[arg(long)]
    proxy_protocol: bool,
    #[command(flatten)]
    pub keys: KeyArgs,
    /// The classes on offer, the clients' shares and the shaper's settings, in TOML
    #[arg(long, value_name = "FILE")]
    pub classes: PathBuf,
    /// Log each request and response to this new file, for `pacer profile`; the log holds what Pacer hides
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// The socket for `pacer status` and `pacer reload` [default: one in a private directory]
    #[arg(long, value_name = "SOCKET")]
    status: Option<PathBuf>,
    /// Reload by itself when the keys, revocations, classes, map or certificate change
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    drain: DrainArgs,
    #[command(flatten)]
    metrics: MetricsArgs,
    #[command(flatten)]
    pub http: HttpArgs,
    #[command(flatten)]
    pub hold: HoldArgs,
    #[command(flatten)]
    pub tun: crate::tun::ServeArgs,
}

/// Serves until the first signal to stop, and then drains. Stopping resets the connections that are left.
pub(crate) async fn run(args: Args) -> Result<()> {
    let (first_signal, is_serving) = (stop_signal()?, Cell::new(false));
    let stop_at_once = async {
        first_signal.await;
        if is_serving.get() {
            stop_signal()?.await;
        }
        Ok(())
    };
    tokio::select! {
        result = stop_at_once => result,
        result = serve(args, &is_serving) => result,
    }
}

async fn serve(args: Args, is_serving: &Cell<bool>) -> Result<()> {
    let (hangups, stop) = (signal(SignalKind::hangup())?, stop_signal()?);
    let metrics = args.metrics.start()?;
    let files = Arc::new(Files { classes: args.classes.clone(), keys: args.keys, http: args.http });
    let watch = args.watch.then(|| Watch::new(files.versions()));
    let Contents { classes, classes_text, shaper: shaper_table, keys, http } = files.read()?;
    ensure!(
        keys::count(&keys) > 0,
        "--key names no *.key file that is not revoked; make one with `pacer keygen --out DIR/NAME.key`"
    );
    let hold = args.hold.build(&classes.flatten(), files.http.is_http())?;
    let allowed = AllowList::new(&args.allow)?;
    let identity = Identity { proxy_protocol: args.proxy_protocol, header: files.http.client_header };
    let tcp = args.tcp.resolve(args.listen.is_empty()).await?;
    let tun = args.tun.open().await?;
    let proxy = Arc::new(
        ServerProxy::new(args.to.as_ref(), allowed, identity, http, hold).await.with_tun(tun.clone()),
    );
    let (reload_sender, reloads) = channel(1);
    let mut status = StatusSocket::bind(args.status, Some(reload_sender))?;

    if args.listen.is_empty() && shaper_table != ShaperConfig::server() {
        warn!("[shaper] in {} has no effect: the provider sets it", args.classes.display());
    }
    let shaper = (!args.listen.is_empty()).then_some(shaper_table.settings.engine);
    let (mut uplink, listener) = match (&args.device, args.shaper) {
        (Some(device), _) => (None, Listener::device_with(device, &classes, &keys).await),
        (None, socket) => {
            let listen = Address::resolve_local(&args.listen).await?;
            let source = socket
                .map_or(Source::Child { listen, tcp, config: shaper_table.clone().into() }, Source::Provider);
            let (uplink, attachment) = match source {
                // `/readyz` says that it waits. A kubelet would put off the next start by minutes.
                Source::Provider(_) if metrics.is_some() => Uplink::open_patiently(source).await,
                _ => Uplink::open(source).await?,
            };
            (Some(uplink), Listener::attach_with(attachment, &classes, &keys).await)
        }
    };
    let listener = Arc::new(listener.with_context(|| format!("cannot serve {}", args.classes.display()))?);
    drop(keys);
    let payload = listener.payload_size().unwrap_or(payload_size(shaper_table.settings.engine.cell_size));
    let record = |path| Recorder::start(path, &listener, classes_text, payload, files.http.map.is_some());
    let recorder = args.record.as_deref().map(record).transpose()?;
    reload::log_classes(&classes, &ClassSet::default(), payload, shaper.as_ref());
    let endpoint =
        args.device.map_or(listener.local_addr().to_string(), |device| device.display().to_string());
    match &uplink {
        Some(uplink) => listening_on(uplink.addresses()),
        None => listening_on(&[&endpoint]),
    }?;
    for address in uplink.iter().flat_map(Uplink::tcp_addresses) {
        crate::output::print(&format!("also on TCP {address}\n"))?;
    }

    if shaper_table.settings.realtime {
        crate::runtime::raise_priority();
    }
    let (is_recording, reloaded) = (recorder.is_some(), reload::Outcome::default());
    let reloader = Reloader {
        files,
        listener: &listener,
        proxy: &proxy,
        classes,
        shaper_table,
        payload,
        shaper,
        is_recording,
        watch,
        outcome: &reloaded,
    };
    let mut reloading = pin!(reloader.run(hangups, reloads));
    let mut relaying = pin!(Arc::clone(&proxy).run(&listener));
    let mut carrying = pin!(crate::tun::serve(tun.as_deref()));
    let (mut stop, mut draining, mut is_draining) =
        (pin!(stop), pin!(drain(&listener, args.drain.time_limit)), false);
    let mut readings = interval(metrics::PERIOD);
    readings.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let read_status = || {
        let mut status = listener.status()?;
        status.ledger.add(Leak::Misprediction, proxy.hold().map(Hold::leaked).unwrap_or_default());
        anyhow::Ok(status)
    };
    is_serving.set(true);
    loop {
        tokio::select! {
            () = &mut reloading => return Ok(()),
            () = &mut stop, if !is_draining => {
                is_draining = true;
                readings.reset_immediately();
            }
            drained = &mut draining, if is_draining => break drained?,
            (_, Some(metrics)) = async { (readings.tick().await, &metrics) }, if metrics.is_some() => {
                metrics.observe(Reading {
                    status: read_status()?,
                    tunnels: listener.tunnels(),
                    has_own_shaper: shaper.is_some(),
                    is_configured: !(reloaded.has_no_key.get() || listener.is_refused()),
                    is_draining,
                    is_stale: reloaded.is_stale.get(),
                });
            }
            Err(error) = &mut relaying => return Err(error.into()),
            Err(error) = &mut carrying => return Err(error.into()),
            Some(request) = status.request() => {
                let mut report = Report::new(Role::Serve, &endpoint, &read_status()?);
                report.clients = listener.clients().into_iter().map(Into::into).collect();
                let (pid, shaper) = uplink.as_ref().map(Uplink::child_status).unzip();
                report.shaper_pid = pid.flatten();
                let tcp = uplink.as_ref().map(Uplink::tcp_status);
                report.tun = tun.as_ref().map(|tun| tun.status().into());
                request.answer(async {
                    if let Some(tcp) = tcp {
                        report.tcp = tcp.await;
                    }
                    if let Some(shaper) = shaper {
                        report.shaper = shaper.await;
                    }
                    report
                });
            }
            Some(attachment) = async { Some(uplink.as_mut()?.changed().await) } => listener.reattach(attachment?)?,
        }
    }
    if let Some(uplink) = uplink {
        uplink.close().await?;
    }
    Ok(())
}

async fn drain(listener: &Listener, time_limit: Duration) -> io::Result<()> {
    info!("draining for up to {time_limit:?}; another signal stops at once");
    match timeout(time_limit, listener.drain()).await {
        Ok(drained) => drained.map(|()| info!("drained: every exchange finished")),
        Err(_) => {
            warn!("drained: the time ran out, so the tunnels that are left are closed early");
            Ok(())
        }
    }
}
