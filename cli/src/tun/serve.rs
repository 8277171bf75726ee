//! `serve --tun`.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::sync::Arc;

use anyhow::Result;
use pacer_proxy::{DeviceName, IpNet, TunNetworks, TunServer};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct ServeArgs {
    /// Carry any IP traffic for `connect --tun`, and give clients addresses from this network, such as 10.77.0.0/16;
    /// repeat it for the other IP version
    #[arg(long, value_name = "NETWORK", conflicts_with = "hold")]
    tun: Vec<IpNet>,
    /// The TUN device to make, or one that exists already
    #[arg(long, value_name = "NAME", default_value = "pacer-serve", requires = "tun")]
    pub tun_name: DeviceName,
}

impl ServeArgs {
    /// `None` without `--tun`.
    pub(crate) fn networks(&self) -> Result<Option<TunNetworks>> {
        (!self.tun.is_empty()).then(|| TunNetworks::new(&self.tun)).transpose()
    }

    pub(crate) async fn open(&self) -> Result<Option<Arc<TunServer>>> {
        let Some(networks) = self.networks()? else { return Ok(None) };
        Ok(Some(Arc::new(TunServer::open(&self.tun_name, networks).await?)))
    }
}

/// Reads the device of `serve`, if it has one, until that fails.
pub(crate) async fn serve(tun: Option<&TunServer>) -> io::Result<Infallible> {
    match tun {
        Some(tun) => tun.run().await,
        None => pending().await,
    }
}
