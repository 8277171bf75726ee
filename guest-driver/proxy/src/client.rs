//! The client's end: accepts local TCP connections, and relays each through a flow of its own.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use pacer_abi::Ending;
use pacer_core::{Error, Reason};
use pacer_user::Client;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tracing::{debug, warn};

use crate::address::Address;
use crate::relay::{is_reset, open_flow, relay};
use crate::{socks, tcp};

/// The wait after a failed `accept`. If descriptors have run out, an immediate retry would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The resets that come from a limit, and not from an application.
const REFUSALS: [Reason; 4] = [Reason::Uncalled, Reason::Unsent, Reason::NoMemory, Reason::Unknown];

/// Local TCP ports whose connections go through a tunnel.
pub struct ClientProxy {
    listeners: Vec<TcpListener>,
    is_socks: bool,
}

impl ClientProxy {
    /// Listens on all of `addresses`. With `is_socks`, each connection starts with a SOCKS5 request.
    pub async fn bind(addresses: &[Address], is_socks: bool) -> Result<Self> {
        Ok(Self { listeners: tcp::listen(&Address::resolve_local(addresses).await?)?, is_socks })
    }

    /// The addresses that it listens on.
    pub fn local_addrs(&self) -> io::Result<Vec<SocketAddr>> {
        self.listeners.iter().map(TcpListener::local_addr).collect()
    }

    /// Spawns a task for each connection, for ever. For SOCKS, `client` must have dialled with a
    /// [`socks_key`](crate::socks_key).
    pub async fn run(&self, client: Arc<Client>) -> Infallible {
        // Each listener has its turn first, so that a busy one cannot starve another.
        let mut turns = self.listeners.iter().cycle();
        loop {
            let accept = poll_fn(|cx| {
                let mut polls =
                    turns.by_ref().take(self.listeners.len()).map(|listener| listener.poll_accept(cx));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            match accept.await {
                Ok((tcp, from)) => _ = tokio::spawn(forward(tcp, from, Arc::clone(&client), self.is_socks)),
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

async fn forward(tcp: TcpStream, from: SocketAddr, client: Arc<Client>, is_socks: bool) {
    let result = if is_socks {
        socks::client::relay(tcp, from, &client).await
    } else {
        async { relay(tcp, open_flow(&client, from)?).await }.await
    };
    let never_answered = || client.status().is_ok_and(|status| status.counters.bytes_read == 0);
    match result {
        Ok(()) => debug!("the connection from {from} ended cleanly"),
        Err(error) if !is_socks && is_reset(&error, Reason::Aborted) && never_answered() => warn!(
            "the connection from {from} was reset by the server, which has yet to answer any. Likely causes: \
             its back end is down; it has --allow and no --to, and so takes only `connect --socks`"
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
