//! The tenant's classes and keys. The guest keeps them, so that it can install them again when the shaper restarts.

use pacer_abi::{
    AnyCommand, Class, ClassOptions, Command, Key, MAX_CLASSES, MAX_KEYS, MAX_REVOCATIONS, MAX_SERVER_KEYS,
    Name, Policy, Revocation, Revocations, Schedule, ServerKey,
};

use crate::{Clock, Error, Outcome, Region, ShaperLink, Storage};

/// What a server offers, and to whom.
#[derive(Clone, Copy, Debug, Default)]
pub struct Configuration<'a> {
    /// Its classes.
    pub classes: &'a [Class],
    /// Those of each class, or of none.
    pub options: &'a [ClassOptions],
    /// The keys that it shares with clients.
    pub keys: &'a [Key],
    /// The keys whose credentials it admits.
    pub server_keys: &'a [ServerKey],
    /// The credentials that it refuses, [in order](Revocation::is_list).
    pub revocations: &'a [Revocation],
}

impl Configuration<'_> {
    /// Checks it against the limits of the interface.
    pub fn validate(&self) -> Result<(), Error> {
        let Self { classes, options, keys, server_keys, revocations } = *self;
        if classes.len() > MAX_CLASSES
            || keys.len() > MAX_KEYS
            || server_keys.len() > MAX_SERVER_KEYS
            || revocations.len() > MAX_REVOCATIONS
        {
            return Err(Error::TooMany);
        }
        let suits = |(options, class): (&ClassOptions, &Class)| options.validate(class).is_ok();
        let is_valid = classes.iter().all(|class| class.validate().is_ok())
            && (options.is_empty()
                || options.len() == classes.len() && options.iter().zip(classes).all(suits))
            && Revocation::is_list(revocations);
        is_valid.then_some(()).ok_or(Error::Invalid)
    }
}

/// A copy of a [`Configuration`], and its policy.
struct Version<S: Storage> {
    classes: S::Table<Class>,
    options: S::Table<ClassOptions>,
    revocations: S::Table<Revocation>,
    keys: S::Table<Key>,
    server_keys: S::Table<ServerKey>,
    policy: Policy,
    has_exchange_class: bool,
}

impl<S: Storage> Drop for Version<S> {
    fn drop(&mut self) {
        let server_secrets = self.server_keys.iter_mut().map(|key| &mut key.secret);
        self.keys.iter_mut().chain(server_secrets).for_each(Key::wipe);
    }
}

/// The next command that installs a configuration. The numbers count what has been sent of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Policy,
    Class(usize),
    ServerKey(usize),
    Revoke(usize),
    /// Last, since a shaper that is short of room can reject a key, but not a revocation.
    Key(usize),
    Commit,
    Done,
}

impl<S: Storage> Version<S> {
    /// A step's command, if it has one, and the step that follows.
    fn command(&self, step: Step, is_version_2: bool) -> (Option<AnyCommand>, Step) {
        let or_next =
            |command: Option<AnyCommand>, more, next| (command, if command.is_some() { more } else { next });
        match step {
            Step::Policy => (is_version_2.then_some(AnyCommand::Policy(self.policy)), Step::Class(0)),
            Step::Class(at) => {
                let options = self.options.get(at).copied().unwrap_or(ClassOptions::NONE);
                let command =
                    self.classes.get(at).map(|&class| match is_version_2 && options != ClassOptions::NONE {
                        true => AnyCommand::Class(class, options),
                        false => Command::Class(options.flatten(class)).into(),
                    });
                let next = if is_version_2 { Step::ServerKey(0) } else { Step::Key(0) };
                or_next(command, Step::Class(at.wrapping_add(1)), next)
            }
            Step::ServerKey(at) => {
                let command = self.server_keys.get(at).copied().map(AnyCommand::ServerKey);
                or_next(command, Step::ServerKey(at.wrapping_add(1)), Step::Revoke(0))
            }
            Step::Revoke(at) => {
                let rest = self.revocations.get(at..).filter(|rest| !rest.is_empty());
                let command = rest.map(|rest| AnyCommand::Revoke(Revocations::new(rest)));
                or_next(command, Step::Revoke(at.wrapping_add(Revocations::MAX)), Step::Key(0))
            }
            Step::Key(at) => {
                let command = self.keys.get(at).map(|&key| Command::Key(key).into());
                or_next(command, Step::Key(at.wrapping_add(1)), Step::Commit)
            }
            Step::Commit => (Some(Command::Commit.into()), Step::Done),
            Step::Done => (None, Step::Done),
        }
    }
}

pub(crate) struct Config<S: Storage> {
    current: Option<Version<S>>,
    /// How far `current` has been sent.
    step: Step,
    /// Replaces `current`, unless that is partly sent.
    next: Option<Version<S>>,
    /// The policy of the configurations to come.
    pub(crate) next_policy: Policy,
}

impl<S: Storage> Config<S> {
    pub(crate) const EMPTY: Self =
        Self { current: None, step: Step::Policy, next: None, next_policy: Policy::DEFAULT };

    pub(crate) fn replace(&mut self, new: &Configuration<'_>, storage: &S) -> Result<(), Error> {
        new.validate()?;
        let has_exchange_class =
            new.classes.iter().any(|class| matches!(class.schedule, Schedule::Exchange(_)));
        let (classes, options) = (copy_of(new.classes, storage)?, copy_of(new.options, storage)?);
        let revocations = copy_of(new.revocations, storage)?;
        // Both tables are made before a key is copied, so that a failure leaves none behind.
        let mut server_keys = storage.table::<ServerKey>(new.server_keys.len()).ok_or(Error::OutOfMemory)?;
        let keys = copy_of(new.keys, storage)?;
        server_keys.iter_mut().zip(new.server_keys).for_each(|(to, from)| *to = *from);
        let policy = self.next_policy;
        // The driver outlives the program that drained, and the next one may set no policy.
        self.next_policy.draining = false;
        self.next =
            Some(Version { classes, options, revocations, keys, server_keys, policy, has_exchange_class });
        Ok(())
    }

    /// Starts over with a shaper that knows nothing.
    pub(crate) fn restart(&mut self) {
        self.step = Step::Policy;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.current.is_none() && self.next.is_none()
    }

    pub(crate) fn is_sent(&self) -> bool {
        self.current.is_some() && self.next.is_none() && self.step == Step::Done
    }

    pub(crate) fn classes(&self) -> &[Class] {
        self.current.as_ref().map_or(&[], |current| &current.classes)
    }

    /// The class with this name, and its number.
    pub(crate) fn find_class(&self, name: Name) -> Option<(u32, &Class)> {
        (0..).zip(self.classes()).find(|(_, class)| class.name == name)
    }

    /// The keys that were configured last, whether or not the shaper has them yet.
    pub(crate) fn keys(&self) -> &[Key] {
        self.next.as_ref().or(self.current.as_ref()).map_or(&[], |latest| &latest.keys)
    }

    /// The policy in force.
    pub(crate) fn policy(&self) -> &Policy {
        self.current.as_ref().map_or(&Policy::DEFAULT, |current| &current.policy)
    }

    pub(crate) fn has_exchange_class(&self) -> bool {
        self.current.as_ref().is_some_and(|current| current.has_exchange_class)
    }

    pub(crate) fn has_one_client(&self) -> bool {
        self.keys().len() <= self.policy().keys_per_client as usize
            && self.current.as_ref().is_none_or(|current| current.server_keys.is_empty())
    }

    /// The first key of the client that has this one.
    pub(crate) fn first_key(&self, key: &Key) -> Option<&Key> {
        self.keys()
            .chunks(self.policy().keys_per_client.max(1) as usize)
            .find(|keys| keys.contains(key))?
            .first()
    }

    /// Sends the commands that remain, as far as the ring has room.
    pub(crate) fn send(&mut self, shaper: &mut ShaperLink<impl Region>, clock: &mut Clock) -> Outcome {
        loop {
            if self.next.is_some() && matches!(self.step, Step::Policy | Step::Done) {
                self.current = self.next.take();
                self.restart();
            }
            let Some(current) = self.current.as_ref().filter(|_| self.step != Step::Done) else {
                return Ok(());
            };
            let (command, next) = current.command(self.step, shaper.is_version_2());
            command.map_or(Ok(()), |command| shaper.send_any(&command, clock))?;
            self.step = next;
        }
    }
}

fn copy_of<T: Copy + Default, S: Storage>(items: &[T], storage: &S) -> Result<S::Table<T>, Error> {
    let mut table = storage.table(items.len()).ok_or(Error::OutOfMemory)?;
    table.iter_mut().zip(items).for_each(|(to, from)| *to = *from);
    Ok(table)
}
