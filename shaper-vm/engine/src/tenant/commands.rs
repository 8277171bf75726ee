//! A guest's commands. They are public inputs, so they may change the wire.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::net::SocketAddr;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{AnyCommand, ClassOptions, ClientKey, Command, DialError, Ending, Event, Fault, Name};
use pacer_plan::{DialId, GuestAbilities, Instant, PublicCommand, TooManyRequests, TunnelId};

use super::Tenant;
use crate::directory::Directory;
use crate::handshake::Destination;
use crate::keys::Secret;

/// Commands read from one guest in one epoch.
const COMMANDS_PER_EPOCH: usize = 64;

impl<M: Deref<Target = [AtomicU64]>> Tenant<M> {
    pub(super) fn poll_commands(&mut self, now: Instant) {
        if self.port.poll_attach() {
            let is_new = self.port.end.version() >= 2;
            // With an interval, the shaper may read only the snapshot of each lane.
            let sheds_lanes = is_new && self.limits.interval.is_none();
            self.planner.guest =
                GuestAbilities { expires_requests: is_new, sheds_lanes, outlasts_outages: is_new };
            self.draft = Directory::default();
            self.hang_up_all(now);
            self.wakeups.urgent();
        }
        self.port.announce_existing(public!(self));
        for _ in 0..COMMANDS_PER_EPOCH {
            // Wait until no job holds the previous directory. Otherwise each job could keep a different one alive.
            if self.retired.strong_count() > 0 {
                break;
            }
            let Some(command) = self.port.end.poll_any() else { break };
            if let Err(fault) = self.handle_command(&command, now) {
                self.port.end.cut_off(fault);
            }
            self.wakeups.urgent();
        }
        if core::mem::take(&mut self.has_new_directory) {
            self.planner.tunnel_indices().for_each(|index| self.close_if_revoked(TunnelId(index), now));
        }
    }

    fn handle_command(&mut self, command: &AnyCommand, now: Instant) -> Result<(), Fault> {
        let (mut installed, mut public) = (Ok(()), None);
        match *command {
            AnyCommand::V1(Command::Class(class)) => {
                installed = self.draft.add_class(class, ClassOptions::NONE, &self.limits)
            }
            AnyCommand::Class(class, options) => {
                installed = self.draft.add_class(class, options, &self.limits)
            }
            AnyCommand::V1(Command::Key(key)) => {
                installed = self.draft.add_key(Box::new(Secret(key.0)), &self.limits)
            }
            AnyCommand::ServerKey(ref key) => {
                (installed, self.uses_credentials) = (self.draft.add_server_key(key), true)
            }
            AnyCommand::Revoke(ref list) => list
                .as_slice()
                .iter()
                .try_for_each(|&entry| self.draft.add_revocation(entry, &self.limits))?,
            AnyCommand::Policy(policy) => self.draft.policy = policy,
            AnyCommand::V1(Command::Commit) => {
                self.planner.configure(self.draft.sharing(), now);
                self.retired = Arc::downgrade(&self.directory);
                self.directory = Arc::new(core::mem::take(&mut self.draft));
                self.has_new_directory = true;
            }
            AnyCommand::V1(Command::Dial { dial, server, key, class }) => {
                self.dial(dial, server, &key.into(), class, now)?
            }
            AnyCommand::Dial { dial, server, credential, class } => {
                self.uses_credentials = true;
                self.dial(dial, server, &credential.into(), class, now)?;
            }
            AnyCommand::V1(Command::HangUp { dial }) => {
                public = self.handshakes.hang_up(DialId(dial)).map(|tunnel| PublicCommand::HangUp { tunnel })
            }
            AnyCommand::V1(Command::Open { tunnel, token }) => {
                let id = TunnelId(tunnel.index);
                // A stale handle is no fault: the tunnel may have ended since the guest wrote the command.
                public = (self.port.mailbox(id) == Some(tunnel))
                    .then_some(PublicCommand::Open { tunnel: id, token });
            }
            _ => return Err(Fault::Command),
        }
        if let Err(rejection) = installed {
            self.port.end.send(&Event::Rejected(rejection));
        }
        public.map_or(Ok(()), |command| {
            self.planner.handle_command(command, now).map_err(|TooManyRequests| Fault::Command)
        })
    }

    fn dial(
        &mut self,
        dial: u32,
        server: SocketAddr,
        key: &ClientKey,
        class: Name,
        now: Instant,
    ) -> Result<(), Fault> {
        if !self.limits.outward {
            self.port.end.send(&Event::DialFailed { dial, error: DialError::Forbidden });
            return Ok(());
        }
        self.handshakes.dial(DialId(dial), Destination::new(server, key, class), now)
    }

    pub(super) fn hang_up_all(&mut self, now: Instant) {
        for dial in self.handshakes.dial_numbers() {
            if let Some(tunnel) = self.handshakes.hang_up(dial) {
                self.planner.close_tunnel(tunnel, Ending::Closed, now);
            }
        }
    }
}
