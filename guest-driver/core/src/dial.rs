//! Dials: the outward tunnels that the caller wants. The guest keeps them, so that it can ask for them again when
//! the shaper restarts.

use core::net::SocketAddr;

use pacer_abi::{AnyCommand, ClientKey, Command, Denial, DialError, Name, Nanos, SECONDS};

use crate::{
    Clock, DialId, DialIndex, Error, Instant, Outcome, Region, ShaperLink, Storage, Table, TunnelIndex,
};

/// How long after one tunnel has come back from an outage another may take to.
const RECOVERY_TIME: Nanos = 5 * SECONDS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Free,
    /// The `Dial` command has yet to be sent.
    Pending,
    Sent,
    /// It has a credential, which this shaper cannot use.
    Unusable,
    /// The `HangUp` command has yet to be sent.
    HangingUp,
    /// Hung up. The index is not reused while an event about it could still come: until one sweep after the
    /// shaper has read the command.
    TimeWait {
        command_read: bool,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Dial {
    serial: u32,
    state: State,
    /// `None` once the caller has hung up.
    target: Option<(SocketAddr, Name)>,
    key: ClientKey,
    /// Its tunnel's leases start only at multiples of this, unless it is 0.
    pub(crate) lease_grid: Nanos,
    pub(crate) tunnel: Option<TunnelIndex>,
    /// Why its last attempt failed, or that its tunnel has fallen silent.
    pub(crate) error: Option<DialError>,
    /// Why its credential was last refused. It counts while `error` is `Forbidden`.
    pub(crate) denial: Option<Denial>,
    /// Whether to hang up once it has no flow.
    pub(crate) retired: bool,
    /// Since when it has been retired and silent, while another dial's tunnel works.
    superseded_since: Option<Instant>,
}

impl Dial {
    /// The tunnel in which a new flow can start.
    pub(crate) fn working_tunnel(&self) -> Option<TunnelIndex> {
        self.tunnel.filter(|_| self.error.is_none())
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        self.key.wipe();
    }
}

pub(crate) struct Dials<S: Storage> {
    pub(crate) table: Table<DialIndex, Dial, S>,
    /// Whether any dial may have a command to send.
    dirty: bool,
    /// Whether the caller answers cells that are too large with another shaper.
    pub(crate) expects_larger_cells: bool,
}

impl<S: Storage> Dials<S> {
    pub(crate) fn new(storage: &S, count: u32) -> Option<Self> {
        Some(Self { table: Table::new(storage, count)?, dirty: false, expects_larger_cells: false })
    }

    pub(crate) fn add(&mut self, server: SocketAddr, key: ClientKey, class: Name) -> Result<DialId, Error> {
        let mut dials = self.table.indices().zip(self.table.iter_mut());
        let (index, dial) = dials.find(|(_, dial)| dial.state == State::Free).ok_or(Error::TooMany)?;
        let serial = dial.serial.wrapping_add(1);
        *dial = Dial { serial, state: State::Pending, target: Some((server, class)), key, ..Dial::default() };
        self.dirty = true;
        Ok(DialId { index, serial })
    }

    pub(crate) fn get(&self, id: DialId) -> Option<&Dial> {
        self.table.get(id.index).filter(|dial| dial.serial == id.serial && dial.target.is_some())
    }

    /// The dial that the shaper knows by this index, if the caller still wants it.
    pub(crate) fn sent(&mut self, index: DialIndex) -> Option<(DialId, &mut Dial)> {
        let dial = self.table.get_mut(index).filter(|dial| dial.state == State::Sent)?;
        Some((DialId { index, serial: dial.serial }, dial))
    }

    pub(crate) fn get_mut(&mut self, id: DialId) -> Option<&mut Dial> {
        self.table.get_mut(id.index).filter(|dial| dial.serial == id.serial && dial.target.is_some())
    }

    /// Hangs up, and returns the dial as it was.
    pub(crate) fn hang_up(&mut self, id: DialId) -> Option<Dial> {
        let dial = self.get_mut(id)?;
        let state = if dial.state == State::Sent { State::HangingUp } else { State::Free };
        let old = core::mem::replace(dial, Dial { serial: id.serial, state, ..Dial::default() });
        self.dirty = true;
        Some(old)
    }

    /// The dial at this index and its tunnel, if it is retired.
    pub(crate) fn retired(&self, index: DialIndex) -> Option<(DialId, Option<TunnelIndex>)> {
        let dial = self.table.get(index).filter(|dial| dial.retired)?;
        Some((DialId { index, serial: dial.serial }, dial.tunnel))
    }

    /// Whether a retired dial's flows should wait no longer for its server, since the network evidently works.
    pub(crate) fn is_dead(&mut self, id: DialId, now: Instant) -> bool {
        let network_works = self.table.iter().any(|dial| dial.working_tunnel().is_some());
        let Some(dial) = self.get_mut(id) else { return false };
        dial.superseded_since =
            (network_works && dial.error.is_some()).then(|| dial.superseded_since.unwrap_or(now));
        dial.superseded_since.is_some_and(|since| now.since(since) >= RECOVERY_TIME)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.table.iter().all(|dial| dial.state == State::Free)
    }

    /// Starts over with a shaper that knows nothing.
    pub(crate) fn restart(&mut self) {
        self.dirty = true;
        for dial in self.table.iter_mut() {
            dial.state = if dial.target.is_some() { State::Pending } else { State::Free };
        }
    }

    /// Frees the dials whose wait is over. `drained` says that the shaper has read every command.
    pub(crate) fn sweep(&mut self, drained: bool) {
        for dial in self.table.iter_mut() {
            if let State::TimeWait { command_read } = dial.state {
                dial.state =
                    if command_read { State::Free } else { State::TimeWait { command_read: drained } };
            }
        }
    }

    /// Sets aside a dial that has a credential and has yet to be sent, because the shaper is of version 1.
    pub(crate) fn take_unusable(&mut self) -> Option<DialId> {
        let mut dials = self.dirty.then(|| self.table.indices().zip(self.table.iter_mut()))?;
        let (index, dial) = dials
            .find(|(_, dial)| dial.state == State::Pending && matches!(dial.key, ClientKey::Credential(_)))?;
        (dial.state, dial.error, dial.denial) =
            (State::Unusable, Some(DialError::Forbidden), Some(Denial::OldShaper));
        Some(DialId { index, serial: dial.serial })
    }

    /// Whether a dial will fail for as long as this shaper runs.
    pub(crate) fn is_unusable(&self, id: DialId) -> bool {
        self.get(id).is_some_and(|dial| dial.state == State::Unusable)
    }

    /// Sends the commands that wait, as far as the ring has room.
    pub(crate) fn send(&mut self, shaper: &mut ShaperLink<impl Region>, clock: &mut Clock) -> Outcome {
        if !self.dirty {
            return Ok(());
        }
        for (DialIndex(dial), entry) in self.table.indices().zip(self.table.iter_mut()) {
            let (command, state) = match (entry.state, entry.target, entry.key) {
                (State::Pending, Some((server, class)), ClientKey::Shared(key)) => {
                    (Command::Dial { dial, server, key, class }.into(), State::Sent)
                }
                (State::Pending, Some((server, class)), ClientKey::Credential(credential)) => {
                    (AnyCommand::Dial { dial, server, credential, class }, State::Sent)
                }
                (State::HangingUp, ..) => {
                    (Command::HangUp { dial }.into(), State::TimeWait { command_read: false })
                }
                _ => continue,
            };
            shaper.send_any(&command, clock)?;
            entry.state = state;
        }
        self.dirty = false;
        Ok(())
    }
}
