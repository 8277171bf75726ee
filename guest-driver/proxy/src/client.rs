//! The client's end: accepts local TCP connections, and relays each through a flow of its own.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use pacer_abi::Ending;
use pacer_core::{Error, Reason};
use pacer_user::Client;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tracing::{debug, warn};

use crate::address::Address;
use crate::relay::{is_reset, open_flow, relay};
use crate::routes::{Route, Routes, Target};
use crate::{socks, tcp};

/// The wait after a failed `accept`. If descriptors have run out, an immediate retry would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The resets that come from a limit, and not from an application.
const REFUSALS: [Reason; 4] = [Reason::Uncalled, Reason::Unsent, Reason::NoMemory, Reason::Unknown];

/// Local TCP ports whose connections go through tunnels.
pub struct ClientProxy {
    ports: Vec<Port>,
}

struct Port {
    listener: TcpListener,
    address: SocketAddr,
    route: Arc<Route>,
}

impl ClientProxy {
    /// Listens on the addresses of all `routes`.
    pub async fn bind(routes: &Routes) -> Result<Self> {
        let mut ports = Vec::new();
        for route in routes.routes.iter().cloned().map(Arc::new) {
            for listener in tcp::listen(&Address::resolve_local(&route.listen).await?)? {
                ports.push(Port { address: listener.local_addr()?, listener, route: Arc::clone(&route) });
            }
        }
        Ok(Self { ports })
    }

    /// The addresses that it listens on, in the order of their routes.
    pub fn local_addrs(&self) -> Vec<SocketAddr> {
        self.ports.iter().map(|port| port.address).collect()
    }

    /// The local addresses and the SOCKS destinations that lead to the tunnel with this index in [`Routes::tunnels`].
    pub fn routes_to(&self, tunnel: usize) -> Vec<String> {
        let addresses =
            self.ports.iter().filter(|port| port.route.tunnel == tunnel).map(|port| port.address.to_string());
        let patterns =
            self.ports.iter().flat_map(|port| port.route.patterns()).filter(|&(_, index)| index == tunnel);
        addresses.chain(patterns.map(|(pattern, _)| pattern.to_string())).unique().collect()
    }

    /// Spawns a task for each connection, for ever.
    ///
    /// # Panics
    ///
    /// Unless `clients` has one for each of [`Routes::tunnels`], in that order.
    pub async fn run(&self, clients: Arc<[Arc<Client>]>) -> Infallible {
        // Each listener has its turn first, so that a busy one cannot starve another.
        let mut turns = self.ports.iter().cycle();
        loop {
            let accept = poll_fn(|cx| {
                let poll = |port: &Port| {
                    port.listener.poll_accept(cx).map_ok(|found| (found, Arc::clone(&port.route)))
                };
                turns.by_ref().take(self.ports.len()).map(poll).find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            match accept.await {
                Ok(((tcp, from), route)) => _ = tokio::spawn(forward(tcp, from, route, Arc::clone(&clients))),
                Err(error) => {
                    warn!(
                        "cannot accept a connection: {error}; {}",
                        tcp::local_fix(&error).unwrap_or("trying again")
                    );
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

async fn forward(mut tcp: TcpStream, from: SocketAddr, route: Arc<Route>, clients: Arc<[Arc<Client>]>) {
    let client = &clients[route.tunnel];
    let result = async {
        tcp::prepare_accepted(&tcp)?;
        match &route.target {
            Target::Backend => relay(tcp, open_flow(client, from)?).await,
            Target::Destination(destination) => {
                socks::client::relay(tcp, from, destination, &[], client).await
            }
            Target::Socks(_) => {
                let (destination, early_data) = socks::client::accept(&mut tcp, from).await?;
                let client = &clients[route.tunnel_for(&destination)];
                socks::client::relay(tcp, from, &destination, &early_data, client).await
            }
        }
    }
    .await;
    let is_plain = matches!(route.target, Target::Backend);
    let never_answered = || client.status().is_ok_and(|status| status.counters.bytes_read == 0);
    match result {
        Ok(()) => debug!("the connection from {from} ended cleanly"),
        Err(error) if is_plain && is_reset(&error, Reason::Aborted) && never_answered() => warn!(
            "the connection from {from} was reset by the server, which has yet to answer any. Likely causes: \
             its back end is down; it has --allow and no --to, and so takes only `connect --socks` and forwards with a `to`"
        ),
        Err(error) if is_refusal(&error) => {
            warn!("the connection from {from} failed: {error}")
        }
        Err(error) => debug!("the connection from {from} was reset: {error}"),
    }
}

/// Whether a limit was met, or this end gave the tunnel up. The tunnel's other endings are logged once for all its flows.
fn is_refusal(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|error| error.downcast_ref());
    cause == Some(&Error::TunnelEnded(Ending::Closed))
        || REFUSALS.into_iter().any(|reason| is_reset(error, reason))
}
