//! A guest's commands. They are public inputs, so they may change the wire.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::{Command, DialError, Ending, Event, Fault, MAX_DIALS};
use pacer_plan::{DialId, GuestAbilities, Instant, PublicCommand, TooManyRequests, TunnelId};

use super::Tenant;
use crate::directory::Directory;
use crate::handshake::Destination;
use crate::keys::Secret;
use crate::port::PublicState;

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
        self.port.announce_existing(PublicState { planner: &self.planner, directory: &self.directory });
        for _ in 0..COMMANDS_PER_EPOCH {
            // Wait until no job holds the previous directory. Otherwise each job could keep a different one alive.
            if self.retired.strong_count() > 0 {
                break;
            }
            let Some(command) = self.port.end.poll_command() else { break };
            if let Err(fault) = self.handle_command(command, now) {
                self.port.end.cut_off(fault);
            }
            self.wakeups.urgent();
        }
    }

    fn handle_command(&mut self, command: Command, now: Instant) -> Result<(), Fault> {
        let (mut installed, mut public) = (Ok(()), None);
        match command {
            Command::Class(class) => {
                installed = self.draft.add_class(class, self.port.end.class_options(), &self.limits)
            }
            Command::Key(key) => installed = self.draft.add_key(Box::new(Secret(key.0))),
            Command::Commit => {
                self.draft.policy = self.port.end.take_policy().unwrap_or_default();
                self.planner.configure(self.draft.sharing(), now);
                self.retired = Arc::downgrade(&self.directory);
                self.directory = Arc::new(core::mem::take(&mut self.draft));
            }
            Command::Dial { dial, .. } if !self.limits.outward => {
                self.port.end.send(&Event::DialFailed { dial, error: DialError::Forbidden });
            }
            Command::Dial { dial, server, key, class } => {
                let to = Destination { server, key: Secret(key.0), class };
                if dial as usize >= MAX_DIALS || !self.handshakes.dial(DialId(dial), to, now) {
                    return Err(Fault::Command);
                }
            }
            Command::HangUp { dial } => {
                public = self.handshakes.hang_up(DialId(dial)).map(|tunnel| PublicCommand::HangUp { tunnel })
            }
            Command::Open { tunnel, token } => {
                let id = TunnelId(tunnel.index);
                // A stale handle is no fault: the tunnel may have ended since the guest wrote the command.
                public = (self.port.mailbox(id) == Some(tunnel))
                    .then_some(PublicCommand::Open { tunnel: id, token });
            }
        }
        if let Err(rejection) = installed {
            self.port.end.send(&Event::Rejected(rejection));
        }
        public.map_or(Ok(()), |command| {
            self.planner.handle_command(command, now).map_err(|TooManyRequests| Fault::Command)
        })
    }

    pub(super) fn hang_up_all(&mut self, now: Instant) {
        while let Some(dial) = self.handshakes.any_dial() {
            if let Some(tunnel) = self.handshakes.hang_up(dial) {
                self.planner.close_tunnel(tunnel, Ending::Closed, now);
            }
        }
    }
}
