//! What the guest asks of the shaper: its configuration, its outward tunnels and its exchanges.
//!
//! The guest keeps the first two, so that it can ask again when the shaper restarts.

use core::net::SocketAddr;
use core::ops::Deref;
use core::sync::atomic::AtomicU64;

use pacer_abi::word::join;
use pacer_abi::{Class, Command, DialError, Ending, Exchange, Key, MAX_CLASSES, MAX_KEYS, Name, Schedule};

use crate::buffer::Storage;
use crate::flow::Turn;
use crate::{DialId, Error, Guest, TunnelInfo};

struct Configuration<S: Storage> {
    classes: S::Table<Class>,
    keys: S::Table<Key>,
}

impl<S: Storage> Configuration<S> {
    /// The commands that install it: the classes, the keys, and the commit.
    fn command(&self, step: usize) -> Option<Command> {
        match step.checked_sub(self.classes.len()) {
            None => self.classes.get(step).copied().map(Command::Class),
            Some(key) if key == self.keys.len() => Some(Command::Commit),
            Some(key) => self.keys.get(key).copied().map(Command::Key),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Free,
    Wanted,
    Sent,
    HangingUp,
    /// Its number rests for two sweeps, until no event about it can still come.
    Resting(bool),
}

#[derive(Debug, Default)]
pub(crate) struct Dial {
    serial: u32,
    stage: Stage,
    to: Option<(SocketAddr, Key, Name)>,
    pub(crate) tunnel: Option<u32>,
    /// Why its last attempt failed.
    pub(crate) error: Option<DialError>,
    /// Whether to hang up once it has no flow.
    retired: bool,
}

pub(crate) struct Control<S: Storage> {
    current: Option<Configuration<S>>,
    /// How many of its commands have been sent.
    step: usize,
    /// Replaces it once they all have.
    next: Option<Configuration<S>>,
    dials: S::Table<Dial>,
    dials_changed: bool,
}

impl<S: Storage> Control<S> {
    pub(crate) fn new(storage: &S, dials: usize) -> Option<Self> {
        Some(Self { current: None, step: 0, next: None, dials: storage.table(dials)?, dials_changed: false })
    }

    /// Starts over with a shaper that knows nothing.
    pub(crate) fn restart(&mut self) {
        (self.step, self.dials_changed) = (0, true);
        for dial in self.dials.iter_mut() {
            let wanted = matches!(dial.stage, Stage::Wanted | Stage::Sent);
            dial.stage = if wanted { Stage::Wanted } else { Stage::Free };
        }
    }

    /// `drained` says that the shaper has read every command.
    pub(crate) fn sweep(&mut self, drained: bool) {
        for dial in self.dials.iter_mut() {
            match dial.stage {
                Stage::Resting(true) => dial.stage = Stage::Free,
                Stage::Resting(false) => dial.stage = Stage::Resting(drained),
                _ => {}
            }
        }
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.current.is_none()
            && self.next.is_none()
            && self.dials.iter().all(|dial| dial.stage == Stage::Free)
    }

    pub(crate) fn classes(&self) -> &[Class] {
        self.current.as_ref().map_or(&[], |current| &current.classes)
    }

    /// The keys that were configured last, whether or not the shaper has them yet.
    pub(crate) fn keys(&self) -> &[Key] {
        self.next.as_ref().or(self.current.as_ref()).map_or(&[], |latest| &latest.keys)
    }

    /// The dial that the shaper knows by this number, if the caller still wants it.
    pub(crate) fn sent(&mut self, index: u32) -> Option<(DialId, &mut Dial)> {
        let dial = self.dials.get_mut(index as usize).filter(|dial| dial.stage == Stage::Sent)?;
        Some((DialId { index, serial: dial.serial }, dial))
    }

    pub(crate) fn dial(&self, id: DialId) -> Option<&Dial> {
        self.dials.get(id.index as usize).filter(|dial| dial.serial == id.serial && dial.to.is_some())
    }

    fn command(&mut self) -> Option<Command> {
        if self.next.is_some() && (self.step == 0 || self.pending().is_none()) {
            (self.current, self.step) = (self.next.take(), 0);
        }
        self.pending()
    }

    fn pending(&self) -> Option<Command> {
        self.current.as_ref()?.command(self.step)
    }
}

impl<M: Deref<Target = [AtomicU64]>, S: Storage> Guest<M, S> {
    /// Replaces the classes and the keys. Tunnels keep the class that they started with, and end if their key
    /// is gone.
    pub fn configure(&mut self, classes: &[Class], keys: &[Key]) -> Result<(), Error> {
        if classes.len() > MAX_CLASSES || keys.len() > MAX_KEYS {
            return Err(Error::TooMany);
        }
        classes.iter().try_for_each(Class::validate).map_err(|_| Error::Invalid)?;
        let (classes, keys) = (self.copy_of(classes)?, self.copy_of(keys)?);
        self.control.next = Some(Configuration { classes, keys });
        Ok(())
    }

    /// Whether the shaper has the last configuration.
    pub fn is_configured(&self) -> bool {
        let Control { current, next, .. } = &self.control;
        let sent = current.is_some() && next.is_none() && self.control.pending().is_none();
        sent && self.is_attached() && self.end.is_drained()
    }

    /// Keeps a tunnel up to a server, dialling again whenever it ends.
    pub fn dial(&mut self, server: SocketAddr, key: Key, class: Name) -> Result<DialId, Error> {
        let mut dials = (0..).zip(self.control.dials.iter_mut());
        let (index, dial) = dials.find(|(_, dial)| dial.stage == Stage::Free).ok_or(Error::TooMany)?;
        let serial = dial.serial.wrapping_add(1);
        *dial = Dial { serial, stage: Stage::Wanted, to: Some((server, key, class)), ..Dial::default() };
        self.control.dials_changed = true;
        Ok(DialId { index, serial })
    }

    /// Closes an outward tunnel. Its flows fail.
    pub fn hang_up(&mut self, id: DialId) {
        let Some(tunnel) = self.control.dial(id).map(|dial| dial.tunnel) else { return };
        let error = Error::TunnelEnded(Ending::Closed);
        self.fail_unbound(Some(id.index), error);
        if let Some(tunnel) = tunnel {
            self.fail_flows(tunnel, error);
        }
        if let Some(dial) = self.control.dials.get_mut(id.index as usize) {
            let stage = if dial.stage == Stage::Sent { Stage::HangingUp } else { Stage::Free };
            *dial = Dial { serial: dial.serial, stage, ..Dial::default() };
            self.control.dials_changed = true;
        }
    }

    /// Gives a dial back. Its tunnel closes once its flows have ended, so that none of their bytes is lost.
    pub fn retire(&mut self, id: DialId) {
        if self.control.dial(id).is_some()
            && let Some(dial) = self.control.dials.get_mut(id.index as usize)
        {
            dial.retired = true;
        }
    }

    pub(crate) fn sweep_retired(&mut self) {
        for index in (0..).take(self.control.dials.len()) {
            let Some(dial) = self.control.dials.get(index as usize).filter(|dial| dial.retired) else {
                continue;
            };
            let (id, tunnel) = (DialId { index, serial: dial.serial }, dial.tunnel);
            let mut used =
                tunnel.and_then(|tunnel| self.tables.tunnel(tunnel)).is_some_and(|t| !t.flows.is_empty());
            self.each_unbound(Some(index), |_, _| {
                used = true;
                Some(())
            });
            if !used {
                self.hang_up(id);
            }
        }
    }

    /// Why a dial's last attempt failed, unless its tunnel has come up since.
    pub fn dial_error(&self, id: DialId) -> Option<DialError> {
        self.control.dial(id)?.error
    }

    /// A dial's tunnel, while it is up.
    pub fn tunnel(&self, id: DialId) -> Option<TunnelInfo> {
        self.tables.tunnels.get(self.control.dial(id)?.tunnel? as usize)?.info(&[])
    }

    /// Sends a command, or arranges to try again.
    pub(crate) fn command(&mut self, command: &Command) -> Option<()> {
        self.doorbell = true;
        let sent = self.end.send(command);
        if !sent {
            self.retry_soon();
        }
        sent.then_some(())
    }

    /// Sends the commands that wait, as far as the ring has room.
    pub(crate) fn send_commands(&mut self) -> Option<()> {
        let mut next = self.opening.first();
        while let Some(index) = next {
            next = self.opening.after(&mut self.flows, index);
            let flow = self.flows.get(index as usize)?;
            let (up, token) = (self.tables.tunnel(flow.tunnel)?.up?, join(flow.serial, index));
            if let Schedule::Exchange(class @ Exchange { anchored: Some(_), .. }) = up.class.schedule {
                self.await_call(index, &class);
                continue;
            }
            self.command(&Command::Open { tunnel: up.tunnel, token })?;
            self.opening.remove(&mut self.flows, index);
            self.flows.get_mut(index as usize)?.turn = Turn::Asked;
        }
        while let Some(command) = self.control.command() {
            self.command(&command)?;
            self.control.step = self.control.step.wrapping_add(1);
        }
        if self.control.dials_changed {
            (0..).take(self.control.dials.len()).try_for_each(|dial| self.send_dial(dial))?;
            self.control.dials_changed = false;
        }
        if self.control.current.is_some() && !self.end.is_drained() {
            self.retry_soon();
        }
        Some(())
    }

    fn send_dial(&mut self, dial: u32) -> Option<()> {
        let state = self.control.dials.get(dial as usize)?;
        let (command, stage) = match (state.stage, state.to) {
            (Stage::Wanted, Some((server, key, class))) => {
                (Command::Dial { dial, server, key, class }, Stage::Sent)
            }
            (Stage::HangingUp, _) => (Command::HangUp { dial }, Stage::Resting(false)),
            _ => return Some(()),
        };
        self.command(&command)?;
        self.control.dials.get_mut(dial as usize)?.stage = stage;
        Some(())
    }

    fn copy_of<T: Copy + Default>(&self, items: &[T]) -> Result<S::Table<T>, Error> {
        let mut table = self.budget.storage.table(items.len()).ok_or(Error::OutOfMemory)?;
        table.iter_mut().zip(items).for_each(|(to, from)| *to = *from);
        Ok(table)
    }
}
