//! Keeping the tunnel of `pacer connect` up: finding its server, and following its shaper.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use pacer_proxy::Resolved;
use pacer_user::{Client, DialError, Schedule, TunnelState};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::connect::Args;
use crate::describe;
use crate::uplink::{Source, Uplink};

/// A client, and what it takes to keep its tunnel up.
pub(crate) struct Dialer<'a> {
    args: &'a Args,
    pub(crate) client: Arc<Client>,
    uplink: Option<Uplink>,
    name: Arc<Resolved>,
    /// Runs [`search`] while the tunnel is not up.
    searching: JoinSet<io::Result<()>>,
    /// The description of the class that was last logged. `None` until a tunnel has been up.
    logged_class: Option<String>,
}

impl<'a> Dialer<'a> {
    /// Starts to dial at once, so that the tunnel's start says nothing of its first use.
    pub(crate) async fn dial(args: &'a Args) -> Result<Self> {
        let key = args.load_key()?;
        ensure!(
            args.server.port() != 0,
            "{} has no port; give the one that `pacer serve` printed",
            args.server
        );
        // With --stdio, one user waits for one connection, and is better told than kept waiting.
        if args.stdio {
            args.server.resolve().await?;
        }
        let name = Arc::new(Resolved::new(args.server.clone()));
        name.refresh().await;
        let unknown = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let (server, class) = (name.addresses().first().copied().unwrap_or(unknown), args.class);
        let (client, uplink) = if let Some(device) = &args.device {
            (Client::device(device, server, key, class)?, None)
        } else if let Some(socket) = &args.shaper {
            let (uplink, attachment) = Uplink::open(Source::Provider(socket.clone())).await?;
            (Client::attach(attachment, server, key, class)?, Some(uplink))
        } else {
            let (config, policy) = args.load_config()?;
            let mut client = Client::dial(server, key, class, &config).context("cannot start the shaper")?;
            if let Some(policy) = policy {
                client = client.with_congestion(policy.congestion)?;
            }
            if config.settings.realtime {
                crate::runtime::raise_priority();
            }
            (client, None)
        };
        let client = Arc::new(client.with_lease_grid(args.lease_grid.unwrap_or_default())?);
        let searching = JoinSet::from_iter([search(Arc::clone(&client), Arc::clone(&name))]);
        Ok(Self { args, client, uplink, name, searching, logged_class: None })
    }

    /// Waits for the tunnel's state to change, and acts on it. This is safe to cancel.
    pub(crate) async fn next_state(&mut self) -> Result<TunnelState> {
        let state = loop {
            tokio::select! {
                state = self.client.next_change() => break state?,
                Some(result) = self.searching.join_next() => result??,
                Some(attachment) = async { Some(self.uplink.as_mut()?.changed().await) } => {
                    self.client.reattach(attachment?)?;
                }
            }
        };
        if matches!(state, TunnelState::Up(_)) {
            self.searching = JoinSet::new();
        } else if self.searching.is_empty() {
            self.searching.spawn(search(Arc::clone(&self.client), Arc::clone(&self.name)));
        }
        let Args { server, class, .. } = self.args;
        match state {
            TunnelState::Up(tunnel) => {
                let description =
                    describe::class(&tunnel.class, &self.client.class_options(), tunnel.payload, None);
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
            TunnelState::Failed(_) | TunnelState::Dialing => {}
        }
        Ok(state)
    }
}

/// Races the server's addresses, and looks its name up again, until a tunnel is up.
async fn search(client: Arc<Client>, name: Arc<Resolved>) -> io::Result<()> {
    loop {
        let addresses = name.addresses();
        tokio::select! {
            result = client.race(&addresses) => return result,
            () = name.changed() => {}
        }
    }
}
