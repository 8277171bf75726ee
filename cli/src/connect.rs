//! `pacer connect`: keeps a tunnel up, and relays local TCP connections, or its own input and output, through it.

use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use pacer_abi::MILLIS;
use pacer_config::units;
use pacer_core::MAX_LEASE_GRID;
use pacer_proxy::{Address, ClientProxy, relay_stdio, socks_key};
use pacer_user::{Key, Name, Policy, ShaperConfig, TunnelState, key};
use tracing::warn;

use crate::dialer::Dialer;
use crate::status::{Report, Role, StatusSocket};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The UDP address of `pacer serve`
    #[arg(value_name = "SERVER:PORT")]
    pub server: Address,
    /// The TCP address on which to accept connections; port 0 picks a free one; repeat it for more
    #[arg(long, value_name = "HOST:PORT", required_unless_present = "stdio")]
    pub listen: Vec<Address>,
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
    pub lease_grid: Option<Duration>,
    /// A TOML file whose `[shaper]` and `[path]` tables tune this end's shaper
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Send through a provider's shaper, at the socket of a tenant that has `outward = true`
    #[arg(long, value_name = "SOCKET", conflicts_with = "config")]
    pub shaper: Option<PathBuf>,
    /// Send through a guest VM's device: /dev/pacer0, or a PCI address such as 0000:01:00.0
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

    pub(crate) fn load_config(&self) -> Result<(ShaperConfig, Option<Policy>)> {
        let Some(file) = &self.config else { return Ok((ShaperConfig::client(), None)) };
        let (config, policy) = ShaperConfig::load_client_with_policy(file)?;
        Ok((config, Some(policy)))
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
    let proxy = ClientProxy::bind(&args.listen, args.socks).await?;
    let addresses = proxy.local_addrs()?;
    let mut status = StatusSocket::bind(args.status.clone(), None)?;
    let mut dialer = Dialer::dial(&args).await?;
    let client = Arc::clone(&dialer.client);
    for address in addresses.iter().filter(|address| !address.ip().to_canonical().is_loopback()) {
        warn!(
            "{address} is not a loopback address: whoever reaches it can use the tunnel, unshaped up to here"
        );
    }
    crate::output::listening_on(&addresses)?;

    let mut relaying = pin!(proxy.run(Arc::clone(&client)));
    loop {
        tokio::select! {
            state = dialer.next_state() => state.map(drop)?,
            never = &mut relaying => match never {},
            Some(request) = status.request() => {
                let mut report = Report::new(Role::Connect, &addresses[0], &client.status()?);
                report.tunnel = Some(client.tunnel().into());
                request.answer(async { report });
            }
        }
    }
}

/// Waits for the outcome of the first attempt at a tunnel, and relays one flow.
pub(crate) async fn run_stdio(args: Args) -> Result<ExitCode> {
    let mut dialer = Dialer::dial(&args).await?;
    loop {
        match dialer.next_state().await? {
            TunnelState::Up(_) => break,
            TunnelState::Dialing => {}
            TunnelState::Failed(reason) => bail!("no tunnel to {}: {reason}", args.server),
        }
    }
    relay_stdio(dialer.client.connect()?).await
}
