//! `pacer connect`: keeps its tunnels up, and relays local TCP connections, or its own input and output, through them.

use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use pacer_config::ClientFile;
use pacer_proxy::{Address, ClientProxy, Routes, TunnelSpec, parse_lease_grid, relay_stdio};
use pacer_user::{Fallback, Name, ShaperConfig, TunnelState};
use tracing::warn;

use crate::carrier::{CarrierReport, FallbackArgs};
use crate::dialer::Dialer;
use crate::status::{Report, Role, StatusSocket, TunnelReport};
use crate::tun::{self, Tun};

const IS_LINUX: bool = cfg!(target_os = "linux");

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The UDP address of `pacer serve`
    #[arg(value_name = "SERVER:PORT")]
    pub server: Address,
    /// The TCP address on which to accept connections; port 0 picks a free one; repeat it for more
    #[arg(long, value_name = "HOST:PORT", required_unless_present_any = ["stdio", "config", "tun"])]
    pub listen: Vec<Address>,
    /// Be a SOCKS5 and HTTP CONNECT proxy there, to the destinations that the server allows
    #[arg(long)]
    socks: bool,
    /// In place of --listen, relay standard input and output as one flow, as for SSH's ProxyCommand
    #[arg(long, conflicts_with_all = ["listen", "socks", "status"])]
    pub stdio: bool,
    /// This client's credential, from `pacer issue`, or the key that it shares with the server
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    #[command(flatten)]
    pub tcp: FallbackArgs,
    /// The server's class to use
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = class_name)]
    pub class: Name,
    /// Start leases only at multiples of this, so that a program's timing does not show when its answers came
    #[arg(long, value_name = "TIME", value_parser = lease_grid)]
    pub lease_grid: Option<Duration>,
    /// The client's file, in TOML: more forwards and SOCKS destinations, each with a class, and this end's shaper
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Send through a provider's shaper, at the socket of a tenant that has `outward = true`
    #[arg(long, value_name = "SOCKET", value_parser = linux_path(), hide = !IS_LINUX)]
    pub shaper: Option<PathBuf>,
    /// Send through a guest VM's device: /dev/pacer0, or a PCI address such as 0000:01:00.0
    #[arg(long, value_name = "DEVICE", value_parser = linux_path(), hide = !IS_LINUX, conflicts_with = "shaper")]
    pub device: Option<PathBuf>,
    /// The socket for `pacer status` [default: one in a private directory]
    #[arg(long, value_name = "SOCKET")]
    status: Option<PathBuf>,
    #[command(flatten)]
    pub tun: tun::ConnectArgs,
}

/// What the flags and the client's file ask for together.
pub(crate) struct Settings {
    /// It has at least one tunnel.
    pub routes: Routes,
    /// With `--tun`, the index of the tunnel that carries IP traffic.
    pub ip_tunnel: Option<usize>,
    pub file: ClientFile,
    pub fallback: Option<Fallback>,
    /// What in them has no effect.
    pub warnings: Vec<String>,
}

impl Args {
    pub(crate) fn load(&self) -> Result<Settings> {
        let own =
            TunnelSpec { class: self.class, lease_grid: self.lease_grid, names_destinations: self.socks };
        let mut routes = Routes::default();
        if !self.listen.is_empty() {
            routes.add(&self.listen, own);
        }
        let load = |path| ClientFile::load(path, |top| routes.take_from(top, own));
        let file = self.config.as_ref().map(load).transpose()?.unwrap_or_default();
        let ip_tunnel =
            self.tun.is_on.then(|| routes.index_of(TunnelSpec { names_destinations: true, ..own }));
        // With --stdio, a tunnel lasts as long as its one flow, so the file's routes are left to another process.
        if self.stdio || routes.tunnels().is_empty() {
            routes = Routes::default();
            routes.add(&[], own);
        } else {
            ensure!(
                !self.socks || !self.listen.is_empty(),
                "--socks needs --listen; in the file, use [socks]"
            );
        }
        let mut warnings: Vec<_> = file.warnings.iter().map(ToString::to_string).collect();
        if let Some(path) =
            self.config.as_ref().filter(|_| self.has_provider() && file.shaper != ShaperConfig::client())
        {
            warnings.push(format!("[shaper] in {} has no effect: the provider sets it", path.display()));
        }
        Ok(Settings { routes, ip_tunnel, file, fallback: self.tcp.fallback(self.has_provider())?, warnings })
    }

    pub(crate) fn has_provider(&self) -> bool {
        self.shaper.is_some() || self.device.is_some()
    }
}

/// The parser of a path that only a client on Linux can use.
fn linux_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new()
        .try_map(|path| IS_LINUX.then_some(path).ok_or("this flag needs Linux; leave it out"))
}

fn class_name(text: &str) -> Result<Name, &'static str> {
    Name::new(text).ok_or("a class's name is 1 to 32 letters, digits, `.`, `_` or `-`")
}

fn lease_grid(text: &str) -> Result<Duration, &'static str> {
    parse_lease_grid(text).ok_or("give a time with its unit, from 1ms to 1h")
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let settings = args.load()?;
    let proxy = ClientProxy::bind(&settings.routes).await?;
    let addresses = proxy.local_addrs();
    if let Some(path) = args.config.as_ref().filter(|_| addresses.is_empty() && !args.tun.is_on) {
        bail!("{} has no [[forward]] or [socks]; add one, or give --listen", path.display());
    }
    let tun = Tun::open(&args, &settings)?;
    let mut status = StatusSocket::bind(args.status.clone(), None)?;
    let mut dialer = Dialer::dial(&args, &settings).await?;
    let clients = Arc::clone(&dialer.clients);
    tun.block_routes(&dialer).await?;
    for address in addresses.iter().filter(|address| !address.ip().to_canonical().is_loopback()) {
        warn!(
            "{address} is not a loopback address: whoever reaches it can use the tunnel, unshaped up to here"
        );
    }
    let mut places: Vec<_> = addresses.iter().map(ToString::to_string).collect();
    places.extend(tun.status().map(|tun| tun.device));
    crate::output::listening_on(&places)?;

    let mut carrying = pin!(tun.run(&dialer));
    let mut relaying = pin!(proxy.run(Arc::clone(&clients)));
    loop {
        tokio::select! {
            state = dialer.next_state() => state.map(drop)?,
            never = &mut relaying => match never {},
            Err(error) = &mut carrying => return Err(error),
            Some(request) = status.request() => {
                let mut report = Report::new(Role::Connect, &places[0], &clients[0].status()?);
                report.tunnel = Some((&*clients[0]).into());
                report.tcp = settings.fallback.as_ref().map(CarrierReport::of_client);
                report.tun = tun.status();
                for (index, (spec, client)) in settings.routes.tunnels().iter().zip(&*clients).enumerate() {
                    let (class, mut routes) = (spec.class.to_string(), proxy.routes_to(index));
                    routes.extend(tun.status().filter(|_| settings.ip_tunnel == Some(index)).map(|tun| tun.device));
                    report.tunnels.push(TunnelReport { class, routes, tunnel: (&**client).into() });
                }
                request.answer(async { report });
            }
        }
    }
}

/// Waits for the outcome of the first attempt at a tunnel, and relays one flow.
pub(crate) async fn run_stdio(args: Args) -> Result<ExitCode> {
    let mut dialer = Dialer::dial(&args, &args.load()?).await?;
    loop {
        match dialer.next_state().await? {
            TunnelState::Up(_) => break,
            TunnelState::Dialing => {}
            TunnelState::Failed(reason) => bail!("no tunnel to {}: {reason}", args.server),
        }
    }
    relay_stdio(dialer.clients[0].connect()?).await
}
