//! Keeping the tunnels of `pacer connect` up: finding their server, and following their shaper.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use pacer_abi::Policy;
use pacer_proxy::{Address, Resolved, TunnelSpec, for_destinations};
use pacer_user::{Client, ClientKey, DialError, Schedule, TunnelInfo, TunnelState, key};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::connect::{Args, Settings};
use crate::describe;
use crate::provider::Provider;

/// A client for each tunnel, all on one shaper, and what it takes to keep them up.
pub(crate) struct Dialer {
    pub(crate) clients: Arc<[Arc<Client>]>,
    pub(crate) server: Arc<Resolved>,
    provider: Provider,
    /// Each waits for the next change of one tunnel.
    keepers: JoinSet<Result<(Keeper, TunnelState)>>,
    /// Whether to name `--tcp` the first time that the server is silent.
    suggests_tcp: bool,
}

impl Dialer {
    /// Starts to dial every tunnel at once, so that a tunnel's start says nothing of its first use.
    pub(crate) async fn dial(args: &Args, settings: &Settings) -> Result<Self> {
        settings.warnings.iter().for_each(|warning| warn!("{warning}"));
        let key = key::load_client(&args.key)?;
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
        let server = name.addresses().first().copied().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());

        let specs = settings.routes.tunnels();
        let (first, provider) = first_client(args, settings, server, &key).await?;
        let others: Vec<_> =
            specs[1..].iter().map(|spec| first.another(key_for(spec, &key), spec.class)).collect();
        let (mut clients, mut keepers) = (Vec::new(), JoinSet::new());
        for (client, &spec) in [Ok(first)].into_iter().chain(others).zip(specs) {
            let client = Arc::new(client?.with_lease_grid(spec.lease_grid.unwrap_or_default())?);
            keepers.spawn(Keeper::new(Arc::clone(&client), spec, &args.server, &name).next_state());
            clients.push(client);
        }
        let suggests_tcp = settings.fallback.is_none() && !args.has_provider();
        Ok(Self { clients: clients.into(), server: name, provider, keepers, suggests_tcp })
    }

    /// Waits for any tunnel's state to change. This is safe to cancel.
    pub(crate) async fn next_state(&mut self) -> Result<TunnelState> {
        loop {
            tokio::select! {
                Some(outcome) = self.keepers.join_next() => {
                    let (keeper, state) = outcome??;
                    self.keepers.spawn(keeper.next_state());
                    if state == TunnelState::Failed(DialError::Silence) && std::mem::take(&mut self.suggests_tcp) {
                        warn!("{}", crate::carrier::HINT);
                    }
                    return Ok(state);
                }
                moved = self.provider.follow(&self.clients[0]) => moved?,
            }
        }
    }
}

/// The key with which the holder of `key` dials this tunnel.
pub(crate) fn key_for(spec: &TunnelSpec, key: &ClientKey) -> ClientKey {
    if spec.names_destinations { for_destinations(key) } else { *key }
}

/// Starts or joins the shaper, with the client of the first tunnel.
async fn first_client(
    args: &Args,
    Settings { routes, file, fallback, .. }: &Settings,
    server: SocketAddr,
    key: &ClientKey,
) -> Result<(Client, Provider)> {
    let specs = routes.tunnels();
    let (key, class) = (key_for(&specs[0], key), specs[0].class);
    let (mut client, provider) = if let Some(joined) = Provider::join(args, server, key, class).await? {
        joined
    } else {
        let config = file.shaper.clone().for_tunnels(specs.len().try_into()?);
        let client = Client::dial_with(server, key, class, &config, fallback.clone())
            .context("cannot start the shaper")?;
        if config.settings.realtime {
            crate::runtime::raise_priority();
        }
        (client, Provider::default())
    };
    if file.congestion != Policy::DEFAULT.congestion {
        let fix =
            "cannot apply [path]; with the kernel driver, only the device's `pacer serve` can choose it";
        client = client.with_congestion(file.congestion).context(fix)?;
    }
    Ok((client, provider))
}

/// Keeps one tunnel up.
struct Keeper {
    client: Arc<Client>,
    spec: TunnelSpec,
    server: Address,
    name: Arc<Resolved>,
    /// Runs [`search`] while the tunnel is not up.
    searching: JoinSet<io::Result<()>>,
    /// The description of the class that was last logged. `None` until a tunnel has been up.
    logged_class: Option<String>,
}

impl Keeper {
    fn new(client: Arc<Client>, spec: TunnelSpec, server: &Address, name: &Arc<Resolved>) -> Self {
        let searching = JoinSet::from_iter([search(Arc::clone(&client), Arc::clone(name))]);
        Self { client, spec, server: server.clone(), name: Arc::clone(name), searching, logged_class: None }
    }

    /// Waits for the tunnel's state to change, and acts on it.
    async fn next_state(mut self) -> Result<(Self, TunnelState)> {
        let state = loop {
            tokio::select! {
                state = self.client.next_change() => break state?,
                Some(result) = self.searching.join_next() => result??,
            }
        };
        if matches!(state, TunnelState::Up(_)) {
            self.searching = JoinSet::new();
        } else if self.searching.is_empty() {
            self.searching.spawn(search(Arc::clone(&self.client), Arc::clone(&self.name)));
        }
        match state {
            TunnelState::Up(tunnel) => self.log_class(&tunnel),
            // Before the first tunnel, this is a wrong setting. Later, the server's file may be in the middle of an edit.
            TunnelState::Failed(DialError::UnknownClass) if self.logged_class.is_none() => {
                let (server, class) = (self.server, self.spec.class);
                bail!(
                    "{server} has no class `{class}`; name one from its classes file with --class or in --config"
                );
            }
            TunnelState::Failed(DialError::Forbidden) if self.logged_class.is_none() => {
                if let Some(denial) = self.client.denial() {
                    bail!("no tunnel to {}: {denial}; {}", self.server, describe::denial_fix(denial));
                }
                bail!("this tenant may not open tunnels; its provider must set `outward = true` for it");
            }
            TunnelState::Failed(_) | TunnelState::Dialing => {}
        }
        Ok((self, state))
    }

    /// Describes the class, unless it is as it was.
    fn log_class(&mut self, tunnel: &TunnelInfo) {
        let description = describe::class(&tunnel.class, &self.client.class_options(), tunnel.payload, None);
        if self.logged_class.as_ref() != Some(&description) {
            info!("{description}");
            let is_leased =
                matches!(tunnel.class.schedule, Schedule::Steady(steady) if steady.lease.is_some());
            if self.spec.lease_grid.is_some() && !is_leased {
                warn!("class {} has no lease, so a lease grid has no effect on it", self.spec.class);
            }
        }
        self.logged_class = Some(description);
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
