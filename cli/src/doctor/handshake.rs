//! Whether a tunnel comes up.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use pacer_user::{Client, Denial, DialError, Name, TunnelInfo, TunnelState};
use tokio::time::timeout;

use super::report::Finding;
use crate::describe;

/// Time for several attempts.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Waits for the end of a client's first attempt.
pub(super) async fn outcome(client: &Client) -> Result<Result<TunnelInfo, DialError>> {
    let settled = async {
        loop {
            match client.next_change().await? {
                TunnelState::Up(tunnel) => return Ok(Ok(tunnel)),
                TunnelState::Failed(error) => return Ok(Err(error)),
                TunnelState::Dialing => {}
            }
        }
    };
    timeout(TIMEOUT, settled).await.unwrap_or(Ok(Err(DialError::Silence)))
}

pub(super) fn skipped() -> Finding {
    Finding::skipped("no handshake was tried", "mend the configuration first")
}

pub(super) fn failure(server: SocketAddr, class: Name, error: DialError, denial: Option<Denial>) -> Finding {
    if let Some(denial) = denial {
        return Finding::failure(format!("no tunnel to {server}: {denial}"), describe::denial_fix(denial));
    }
    let fix = match error {
        DialError::Silence => {
            "a server is silent to a key that it lacks, so check that it holds this one or issued this credential; then that \
             `pacer serve` listens on this address, and that UDP passes both ways with an MTU of 1,280; a credential also \
             needs both clocks within five minutes. Where UDP is blocked, give both ends --tcp"
        }
        DialError::UnknownClass => "name a class from the server's classes file with --class or in --config",
        DialError::Full => "raise `tunnels` in the server's [shaper] table",
        DialError::CellSize => "raise `cell_size` in this end's [shaper] table",
        DialError::Forbidden => "ask the provider to allow outward tunnels",
    };
    Finding::failure(format!("no tunnel to {server} in class `{class}`: {error}"), fix)
}
