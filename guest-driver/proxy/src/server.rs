//! The server's end: accepts flows, and relays each to a back end.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use pacer_user::{Listener, Stream};
use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;
use tracing::{debug, warn};

use crate::backend::{Backend, Upstream};
use crate::hold::{self, Hold, RawTcp};
use crate::http::Http;
use crate::identity::{self, Identity};
use crate::peer::Peer;
use crate::relay::relay;
use crate::resolved::Resolved;
use crate::socks::{self, AllowList};
use crate::tcp::local_fix;
use crate::tun::{self, IP_FLOW, TunServer};

/// Where a server's flows go, and what is done to them on the way.
pub struct ServerProxy {
    backends: Backends,
    http: Option<Http>,
    hold: Option<Hold>,
    tun: Option<Arc<TunServer>>,
}

/// The servers that flows can reach, and what they are told of a client.
pub(crate) struct Backends {
    /// For flows that name no destination.
    default: Option<Upstream>,
    pub(crate) allowed: AllowList,
    pub(crate) identity: Identity,
}

impl Backends {
    /// Whether `to` may be a back end that expects more of a client's identity than it would be `told`. The client
    /// could then write the rest itself.
    pub(crate) fn expects_more(&self, to: &Upstream, told: Identity) -> io::Result<bool> {
        let lacks_proxy_header = self.identity.proxy_protocol && !told.proxy_protocol;
        let lacks_http_header = self.identity.header && !told.header;
        let default = self.default.iter().filter(|_| lacks_proxy_header || lacks_http_header);
        let mut trusting = default.chain(self.allowed.rewrites().filter(|_| lacks_proxy_header));
        trusting.try_fold(false, |found, backend| Ok(found || backend.may_share_listener(to)?))
    }
}

impl ServerProxy {
    /// A SOCKS client's flows go to the destinations that they name, if `allowed`. All others go to `backend`;
    /// `http` and `hold` apply only to those.
    ///
    /// # Panics
    ///
    /// If `identity` asks for a header, and there is no `http` to write it.
    pub async fn new(
        backend: Option<&Backend>,
        allowed: AllowList,
        identity: Identity,
        http: Option<Http>,
        hold: Option<Hold>,
    ) -> Self {
        assert!(http.is_some() || !identity.header, "only HTTP has headers");
        let backends = Backends { default: backend.cloned().map(Upstream::new), allowed, identity };
        let proxy = Self { backends, http, hold, tun: None };
        proxy.refresh_names().await;
        proxy
    }

    /// Gives the clients that ask for it an address on this device. The caller [runs](TunServer::run) it.
    pub fn with_tun(self, tun: Option<Arc<TunServer>>) -> Self {
        Self { tun, ..self }
    }

    fn names(&self) -> impl Iterator<Item = Arc<Resolved>> {
        let Backends { default, allowed, .. } = &self.backends;
        default.iter().filter_map(Upstream::name).chain(allowed.names()).cloned()
    }

    /// Looks up the back ends' names now. [`run`](Self::run) does so at a fixed period.
    pub async fn refresh_names(&self) {
        self.names().map(|name| async move { name.refresh().await }).collect::<JoinSet<_>>().join_all().await;
    }

    /// The HTTP settings, to [`replace`](Http::replace) on a reload.
    pub fn http(&self) -> Option<&Http> {
        self.http.as_ref()
    }

    /// The predictions, to ask what they have [`leaked`](Hold::leaked).
    pub fn hold(&self) -> Option<&Hold> {
        self.hold.as_ref()
    }

    /// Spawns a task for each flow, until `listener` fails. Its keys must be the
    /// [`listener_keys`](crate::listener_keys) of each client, one pair after another.
    pub async fn run(self: Arc<Self>, listener: &Listener) -> io::Result<Infallible> {
        let _lookups: JoinSet<_> = self.names().map(Resolved::follow).collect();
        loop {
            let (flow, tunnel) = listener.accept().await?;
            flow.set_abort_on_drop(true);
            let Some(peer) = Peer::of(&flow, &tunnel, listener) else { continue };
            tokio::spawn(Arc::clone(&self).forward(flow, peer));
        }
    }

    async fn forward(self: Arc<Self>, flow: Stream, peer: Peer) {
        let result = if peer.names_destinations {
            match (&flow).read_u8().await {
                Ok(IP_FLOW) => tun::serve(self.tun.as_deref(), flow, &peer).await,
                Ok(version) => socks::server::relay(flow, version, &peer, &self.backends).await,
                Err(error) => Err(error),
            }
        } else if let Some(to) = &self.backends.default {
            self.relay(flow, &peer, to).await
        } else {
            return warn!(
                "reset a flow from {peer}: it names no destination; give `pacer connect` --socks, or this \
                 server --to"
            );
        };
        match result {
            Ok(()) => debug!("a flow from {peer} ended cleanly"),
            Err(error) => debug!("a flow from {peer} was reset: {error}"),
        }
    }

    async fn relay(&self, flow: Stream, peer: &Peer, to: &Upstream) -> io::Result<()> {
        let identity = self.backends.identity;
        let fields = identity.header.then(|| identity::http_fields(peer)).transpose()?;
        let tcp = async {
            identity.connect(to, peer).await.inspect_err(|error| {
                let fix = local_fix(error).unwrap_or("check --to");
                warn!("reset a flow from {peer}: cannot connect to {to}: {error}; {fix}");
            })
        };
        match (&self.http, &self.hold) {
            (Some(http), hold) => http.relay(tcp, flow, hold.as_ref(), fields).await,
            (None, Some(hold)) => hold::relay(hold, tcp, &flow, &flow, &flow, RawTcp).await,
            (None, None) => relay(tcp.await?, flow).await,
        }
    }
}
