//! Racing a server's addresses (RFC 8305).

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use pacer_abi::DialError;
use tokio::time::{Instant, sleep};

use crate::client::POLL_PERIOD;
use crate::dial::Dial;
use crate::{Client, TunnelState};

/// From one address's start to the next one's.
pub const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// How long the other addresses get to accept a tunnel, before one's refusal is taken for the answer.
const PATIENCE: Duration = Duration::from_secs(2);
/// Addresses that are dialled beside the client's own. With one that is closing, they fill a default client's tunnels.
const MAX_RIVALS: usize = 2;

impl Client {
    /// Dials `servers` beside the present address, starting one every [`ATTEMPT_DELAY`], and returns when any tunnel is up.
    /// The client moves to that one, and to the first of `servers` at once if they leave out its own address.
    ///
    /// Flows in an old tunnel go on. Those that wait for a tunnel move too, except through a kernel driver.
    /// This is safe to cancel.
    pub async fn race(&self, servers: &[SocketAddr]) -> io::Result<()> {
        if let Some(&first) = servers.first().filter(|_| !servers.contains(&self.server())) {
            self.switch_to(self.start_dial(first)?)?;
        }
        let (mut rivals, mut turns) = (VecDeque::<Dial>::new(), servers.iter().copied().cycle());
        let (start, mut last_attempt) = (Instant::now(), Instant::now());
        while !matches!(self.tunnel(), TunnelState::Up(_)) {
            sleep(POLL_PERIOD).await;
            let is_refusal =
                |state| matches!(state, TunnelState::Failed(error) if error != DialError::Silence);
            let takes_refusal = start.elapsed() >= PATIENCE && !is_refusal(self.tunnel());
            let is_better = |state| matches!(state, TunnelState::Up(_)) || takes_refusal && is_refusal(state);
            if let Some(winner) =
                rivals.iter().position(|rival| is_better(rival.state())).and_then(|at| rivals.remove(at))
            {
                self.switch_to(winner)?;
            } else if last_attempt.elapsed() >= ATTEMPT_DELAY {
                last_attempt = Instant::now();
                let is_new = |&server: &_| {
                    server != self.server() && rivals.iter().all(|rival| rival.server != server)
                };
                if let Some(server) = turns.by_ref().take(servers.len()).find(is_new) {
                    rivals.drain(..rivals.len().saturating_sub(MAX_RIVALS - 1));
                    rivals.push_back(self.start_dial(server)?);
                }
            }
        }
        Ok(())
    }
}
