//! `connect --tun`, and what it leaves behind.

use std::convert::Infallible;
use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use anyhow::Result;
use pacer_proxy::{DeviceName, Transport, TunClient, TunRoute};
use tokio::task::coop::unconstrained;
use tracing::warn;

use crate::connect::{self, Settings};
use crate::dialer::Dialer;
use crate::runtime::stop_signal;
use crate::status::TunReport;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct ConnectArgs {
    /// Carry any IP traffic through a TUN device, in a steady class
    #[arg(long = "tun", id = "tun", conflicts_with = "stdio")]
    pub is_on: bool,
    /// Send this network, address or `all` through the device, and by no other way; repeat it for more
    #[arg(long = "route", value_name = "NETWORK", requires = "tun")]
    routes: Vec<TunRoute>,
    /// The TUN device to make, or one that exists already
    #[arg(long, value_name = "NAME", default_value = "pacer-connect", requires = "tun")]
    pub tun_name: DeviceName,
}

/// The device of `connect`, if it has one. Its routes stay blocked after a drop, unless the user has asked to stop.
pub(crate) struct Tun(Option<Opened>);

struct Opened {
    client: TunClient,
    /// The index of its tunnel.
    tunnel: usize,
    stop: Pin<Box<dyn Future<Output = ()>>>,
}

impl Tun {
    pub(crate) fn open(args: &connect::Args, settings: &Settings) -> Result<Self> {
        let Some(tunnel) = settings.ip_tunnel else { return Ok(Self(None)) };
        let tcp = args.tcp.port.map(|port| (Transport::Tcp, port));
        let ports = [(Transport::Udp, args.server.port())].into_iter().chain(tcp).collect();
        let client = TunClient::open(&args.tun.tun_name, &args.tun.routes, ports)?;
        Ok(Self(Some(Opened { client, tunnel, stop: Box::pin(unconstrained(stop_signal()?)) })))
    }

    /// From its return on, the routes lead into the tunnel or nowhere.
    pub(crate) async fn block_routes(&self, dialer: &Dialer) -> Result<()> {
        let Some(opened) = &self.0 else { return Ok(()) };
        opened.client.block(&dialer.server).await
    }

    /// Carries its packets until that fails.
    pub(crate) fn run<'a>(&'a self, dialer: &Dialer) -> impl Future<Output = Result<Infallible>> + use<'a> {
        let (clients, server) = (Arc::clone(&dialer.clients), Arc::clone(&dialer.server));
        async move {
            match &self.0 {
                Some(Opened { client, tunnel, .. }) => client.run(&clients[*tunnel], &server).await,
                None => pending().await,
            }
        }
    }

    pub(crate) fn status(&self) -> Option<TunReport> {
        self.0.as_ref().map(|opened| opened.client.status().into())
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let is_stopped = self.stop.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
        if is_stopped {
            let Err(error) = self.client.unblock() else { return };
            warn!("{error:#}");
        }
        if let Some(command) = self.client.unblock_command() {
            warn!(
                "what was routed into the tunnel stays unreachable. Start `pacer connect --tun` again, or let it go \
                 unshaped with: {command}"
            );
        }
    }
}
