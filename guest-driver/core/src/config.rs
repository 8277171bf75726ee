//! The tenant's classes and keys. The guest keeps them, so that it can install them again when the shaper restarts.

use pacer_abi::{Class, ClassOptions, Command, Key, MAX_CLASSES, MAX_KEYS, Name, Policy, Schedule};

use crate::{Clock, Error, Outcome, Region, ShaperLink, Storage};

struct Version<S: Storage> {
    classes: S::Table<Class>,
    /// One for each class, or none at all.
    options: S::Table<ClassOptions>,
    keys: S::Table<Key>,
    policy: Policy,
    has_exchange_class: bool,
}

impl<S: Storage> Drop for Version<S> {
    fn drop(&mut self) {
        self.keys.iter_mut().for_each(Key::wipe);
    }
}

pub(crate) struct Config<S: Storage> {
    current: Option<Version<S>>,
    /// How many of the commands that install `current` have been sent.
    commands_sent: usize,
    /// Replaces `current`, unless that is partly sent.
    next: Option<Version<S>>,
    /// Whether the policy of `current`, which precedes its commands, has been sent.
    policy_sent: bool,
    /// The policy of the configurations to come.
    pub(crate) next_policy: Policy,
}

impl<S: Storage> Config<S> {
    pub(crate) const EMPTY: Self = Self {
        current: None,
        commands_sent: 0,
        next: None,
        policy_sent: false,
        next_policy: Policy::DEFAULT,
    };

    pub(crate) fn replace(
        &mut self,
        classes: &[Class],
        options: &[ClassOptions],
        keys: &[Key],
        storage: &S,
    ) -> Result<(), Error> {
        if classes.len() > MAX_CLASSES || keys.len() > MAX_KEYS {
            return Err(Error::TooMany);
        }
        classes.iter().try_for_each(Class::validate).map_err(|_| Error::Invalid)?;
        let suits = |(options, class): (&ClassOptions, &Class)| options.validate(class).is_ok();
        if !(options.is_empty() || options.len() == classes.len() && options.iter().zip(classes).all(suits)) {
            return Err(Error::Invalid);
        }
        let has_exchange_class = classes.iter().any(|class| matches!(class.schedule, Schedule::Exchange(_)));
        let (classes, options) = (copy_of(classes, storage)?, copy_of(options, storage)?);
        let keys = copy_of(keys, storage)?;
        self.next = Some(Version { classes, options, keys, policy: self.next_policy, has_exchange_class });
        Ok(())
    }

    /// Starts over with a shaper that knows nothing.
    pub(crate) fn restart(&mut self) {
        (self.commands_sent, self.policy_sent) = (0, false);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.current.is_none() && self.next.is_none()
    }

    pub(crate) fn is_sent(&self) -> bool {
        self.current.is_some() && self.next.is_none() && self.next_command().is_none()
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
            if self.next.is_some() && (!self.policy_sent || self.next_command().is_none()) {
                self.current = self.next.take();
                self.restart();
            }
            let Some(command) = self.next_command() else { return Ok(()) };
            if !self.policy_sent {
                shaper.send_policy(self.policy(), clock)?;
                self.policy_sent = true;
            }
            let options = self.current.as_ref().and_then(|current| current.options.get(self.commands_sent));
            match (&command, options) {
                (Command::Class(class), Some(options)) => shaper.send_class(class, options, clock),
                _ => shaper.send(&command, clock),
            }?;
            self.commands_sent = self.commands_sent.wrapping_add(1);
        }
    }

    /// The classes go first, then the keys, then the commit.
    fn next_command(&self) -> Option<Command> {
        let Version { classes, keys, .. } = self.current.as_ref()?;
        match self.commands_sent.checked_sub(classes.len()) {
            None => classes.get(self.commands_sent).copied().map(Command::Class),
            Some(key) if key == keys.len() => Some(Command::Commit),
            Some(key) => keys.get(key).copied().map(Command::Key),
        }
    }
}

fn copy_of<T: Copy + Default, S: Storage>(items: &[T], storage: &S) -> Result<S::Table<T>, Error> {
    let mut table = storage.table(items.len()).ok_or(Error::OutOfMemory)?;
    table.iter_mut().zip(items).for_each(|(to, from)| *to = *from);
    Ok(table)
}
