//! The server's end: relays a flow to the destination that it names, or says why not.

use std::{io, mem};

use pacer_user::Stream;
use tokio::io::AsyncWriteExt;
use tracing::warn;

use super::allow::AllowList;
use super::destination::Destination;
use super::status::{ACCEPTED, Refusal};
use crate::peer::Peer;
use crate::relay::{Filter, relay_through};

pub(crate) async fn relay(flow: Stream, peer: &Peer, allowed: &AllowList) -> io::Result<()> {
    let (refusal, detail) = match Destination::read(&flow).await? {
        Err(refusal) => (refusal, String::new()),
        Ok(destination) => match allowed.resolve(&destination).await {
            Err(refusal) => (refusal, format!(" to {destination}")),
            Ok(to) => match to.connect().await {
                Err(error) => (Refusal::UNREACHABLE, format!(" to {destination} ({error})")),
                Ok(tcp) => return relay_through(tcp, &flow, &flow, &flow, StatusPrefix::Unsent).await,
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
enum StatusPrefix {
    Unsent,
    Sending(Vec<u8>),
    Sent,
}

impl Filter for StatusPrefix {
    fn apply<'a>(&'a mut self, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        if let Self::Unsent = mem::replace(self, Self::Sent) {
            *self = Self::Sending([&[ACCEPTED], bytes].concat());
        }
        Ok(if let Self::Sending(first) = self { first } else { bytes })
    }
}
