//! The server's end: relays a flow to the destination that it names, or says why not.

use std::net::SocketAddr;
use std::{io, mem};

use pacer_user::Stream;
use tokio::io::AsyncWriteExt;
use tracing::warn;

use super::allow::List;
use super::destination::Destination;
use super::{ACCEPTED, Refusal};
use crate::relay::{Filter, connect, relay_through};

pub(crate) async fn relay(flow: Stream, peer: SocketAddr, allowed: &List) -> io::Result<()> {
    let (refusal, detail) = match Destination::read(&flow).await? {
        Err(refusal) => (refusal, String::new()),
        Ok(destination) => match allowed.locate(&destination).await {
            Err(refusal) => (refusal, format!(" to {destination}")),
            Ok(addresses) => match connect(&addresses).await {
                Err(error) => (Refusal::UNREACHABLE, format!(" to {destination} ({error})")),
                Ok(tcp) => return relay_through(tcp, &flow, &flow, &flow, Status::Owed).await,
            },
        },
    };
    warn!("refused a flow from {peer}{detail}: {refusal}");
    // One byte and a close fit in a memo, so a refusal that misses its slots is no overrun.
    (&flow).write_all(&[refusal.0]).await?;
    (&flow).shutdown().await?;
    // A reset from here could overtake the refusal, so that is left to the client.
    tokio::io::copy(&mut &flow, &mut tokio::io::sink()).await?;
    flow.set_abort_on_drop(false);
    Err(io::Error::other(refusal))
}

/// Puts the status ahead of the destination's first bytes. Alone, it would take a slot of its own.
enum Status {
    Owed,
    Sending(Vec<u8>),
    Sent,
}

impl Filter for Status {
    fn pass<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        if let Self::Owed = mem::replace(self, Self::Sent) {
            *self = Self::Sending([&[ACCEPTED], bytes].concat());
        }
        Ok(if let Self::Sending(first) = self { first } else { bytes })
    }

    fn end(&mut self) -> io::Result<()> {
        Ok(())
    }
}
