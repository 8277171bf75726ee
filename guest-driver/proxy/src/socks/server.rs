//! The server's end: relays a flow to the destination that it names, or says why not.

use std::{io, mem};

use pacer_user::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tracing::warn;

use super::allow::Permit;
use super::destination::Destination;
use super::status::{ACCEPTED, Refusal};
use crate::connection::Connection;
use crate::copy::Filter;
use crate::identity::Identity;
use crate::peer::Peer;
use crate::relay::relay_through;
use crate::server::Backends;

/// `version` is the flow's first byte, which has been read.
pub(crate) async fn relay(flow: Stream, version: u8, peer: &Peer, backends: &Backends) -> io::Result<()> {
    let (refusal, detail) = match Destination::read([version].chain(&flow)).await? {
        Err(refusal) => (refusal, String::new()),
        Ok(destination) => match connect(&destination, peer, backends).await {
            Err(error) => (Refusal::UNREACHABLE, format!(" to {destination} ({error})")),
            Ok(Err(refusal)) => (refusal, format!(" to {destination}")),
            Ok(Ok(connection)) => {
                return relay_through(connection, &flow, &flow, &flow, StatusPrefix::Unsent).await;
            }
        },
    };
    warn!("refused a flow from {peer}{detail}: {refusal}");
    refuse(&flow, refusal.0).await.and(Err(io::Error::other(refusal)))
}

/// Answers with this status alone, and waits for the client to end the flow.
pub(crate) async fn refuse(mut flow: &Stream, status: u8) -> io::Result<()> {
    // One byte and a close fit in a memo, so a refusal that misses its slots is no overrun.
    flow.write_all(&[status]).await?;
    flow.shutdown().await?;
    // A reset from here could overtake the refusal, so that is left to the client.
    tokio::io::copy(&mut flow, &mut tokio::io::sink()).await?;
    flow.set_abort_on_drop(false);
    Ok(())
}

async fn connect(
    destination: &Destination,
    peer: &Peer,
    backends: &Backends,
) -> io::Result<Result<Connection, Refusal>> {
    let Permit { to, is_rewritten } = match backends.allowed.resolve(destination).await {
        Ok(permit) => permit,
        Err(refusal) => return Ok(Err(refusal)),
    };
    // Nobody else's server learns who the client is. These flows are not parsed, so they get no HTTP header.
    let told = Identity { proxy_protocol: backends.identity.proxy_protocol && is_rewritten, header: false };
    if backends.expects_more(&to, told)? {
        return Ok(Err(Refusal::UNIDENTIFIED));
    }
    told.connect(&to, peer).await.map(Ok)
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
