//! The server's end: accepts flows, and relays each to a back end.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use pacer_user::{Listener, Stream};
use tokio::task::JoinSet;
use tracing::{debug, warn};

use crate::address::Address;
use crate::hold::{self, Hold, RawTcp};
use crate::http::Http;
use crate::peer::Peer;
use crate::relay::relay;
use crate::resolved::Resolved;
use crate::socks::{self, AllowList};
use crate::tcp::local_fix;

/// Where a server's flows go, and what is done to them on the way.
pub struct ServerProxy {
    backend: Option<Arc<Resolved>>,
    allowed: AllowList,
    http: Option<Http>,
    hold: Option<Hold>,
}

impl ServerProxy {
    /// A SOCKS client's flows go to the destinations that they name, if `allowed`. All others go to `backend`;
    /// `http` and `hold` apply only to those.
    pub async fn new(
        backend: Option<&Address>,
        allowed: AllowList,
        http: Option<Http>,
        hold: Option<Hold>,
    ) -> Self {
        let backend = backend.map(|backend| Arc::new(Resolved::new(backend.clone())));
        let proxy = Self { backend, allowed, http, hold };
        proxy.refresh_names().await;
        proxy
    }

    fn names(&self) -> impl Iterator<Item = Arc<Resolved>> {
        self.backend.iter().chain(self.allowed.names()).cloned()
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
            socks::server::relay(flow, &peer, &self.allowed).await
        } else if let Some(to) = &self.backend {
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

    async fn relay(&self, flow: Stream, peer: &Peer, to: &Resolved) -> io::Result<()> {
        let tcp = async {
            to.connect().await.inspect_err(|error| {
                let fix = local_fix(error).unwrap_or("check --to");
                warn!("reset a flow from {peer}: cannot connect to {to}: {error}; {fix}");
            })
        };
        match (&self.http, &self.hold) {
            (Some(http), hold) => http.relay(tcp, flow, hold.as_ref()).await,
            (None, Some(hold)) => hold::relay(hold, tcp, &flow, &flow, &flow, RawTcp).await,
            (None, None) => relay(tcp.await?, flow).await,
        }
    }
}
