//! A tenant's classes, keys and revocations.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use pacer_abi::{
    Class, ClassOptions, Fault, MAX_CLASSES, MAX_KEYS, MAX_REVOCATIONS, MAX_SERVER_KEYS, Name, Policy,
    Rejection, Revocation, Schedule, ServerKey,
};
use pacer_plan::footprint::{tree, vector};
use pacer_plan::{KeyId, PublicDirectory, Sharing};

use crate::TenantConfig;
use crate::handshake::Bearer;
use crate::keys::Secret;

/// A key's public name.
pub(crate) fn key_id(key: &Secret) -> KeyId {
    KeyId(key.derive(b"pacer key id").word())
}

/// A server key.
pub(crate) struct Issuer {
    pub(crate) secret: Secret,
    pub(crate) public: [u8; 32],
}

/// One configuration, as the guest installed it.
#[derive(Default)]
pub(crate) struct Directory {
    /// By number. A rejected class keeps its place, so that the guest's numbers hold.
    classes: Vec<Option<(Class, ClassOptions)>>,
    /// The number of each class.
    names: BTreeMap<Name, usize>,
    /// Each with its number. Boxed, because the tree moves its values and would leave copies.
    keys: BTreeMap<KeyId, (Box<Secret>, u32)>,
    /// The keys' names, by number.
    key_ids: Vec<KeyId>,
    issuers: [Option<Box<Issuer>>; MAX_SERVER_KEYS],
    revocations: Vec<Revocation>,
    pub(crate) policy: Policy,
}

impl Directory {
    /// The most heap that one takes.
    pub(crate) fn footprint(limits: &TenantConfig) -> usize {
        let classes = limits.max_classes.min(MAX_CLASSES);
        vector::<Option<(Class, ClassOptions)>>(classes)
            + tree::<(Name, usize)>(classes)
            + tree::<(KeyId, (Box<Secret>, u32))>(MAX_KEYS)
            + vector::<KeyId>(MAX_KEYS)
            + MAX_KEYS * size_of::<Secret>()
            + MAX_SERVER_KEYS * size_of::<Issuer>()
            + MAX_REVOCATIONS.next_power_of_two() * size_of::<Revocation>()
    }

    pub(crate) fn add_class(
        &mut self,
        class: Class,
        options: ClassOptions,
        limits: &TenantConfig,
    ) -> Result<(), Rejection> {
        if self.classes.len() >= limits.max_classes.min(MAX_CLASSES) {
            return Err(Rejection::TooManyClasses);
        }
        if options.least_spacing(&class) < limits.min_spacing {
            self.classes.push(None);
            return Err(Rejection::Spacing);
        }
        self.names.insert(class.name, self.classes.len());
        self.classes.push(Some((class, options)));
        Ok(())
    }

    pub(crate) fn add_key(&mut self, key: Box<Secret>) -> Result<(), Rejection> {
        let number = u32::try_from(self.key_ids.len()).ok().filter(|&number| (number as usize) < MAX_KEYS);
        let (id, number) = (key_id(&key), number.ok_or(Rejection::TooManyKeys)?);
        self.keys.entry(id).or_insert((key, number));
        self.key_ids.push(id);
        Ok(())
    }

    pub(crate) fn add_server_key(&mut self, key: &ServerKey) -> Result<(), Rejection> {
        let free = self.issuers.iter_mut().find(|issuer| issuer.is_none()).ok_or(Rejection::TooManyKeys)?;
        *free = Some(Box::new(Issuer { secret: Secret(key.secret.0), public: key.public }));
        Ok(())
    }

    /// The guest sorts the list, and keeps it within its limit. Leaving a part out would admit its clients.
    pub(crate) fn add_revocation(&mut self, entry: Revocation) -> Result<(), Fault> {
        let is_in_order = self.revocations.last().is_none_or(|last| last.client < entry.client);
        let is_valid = is_in_order && self.revocations.len() < MAX_REVOCATIONS;
        is_valid.then(|| self.revocations.push(entry)).ok_or(Fault::Command)
    }

    pub(crate) fn issuers(&self) -> impl Iterator<Item = &Issuer> {
        self.issuers.iter().map_while(Option::as_deref)
    }

    pub(crate) fn has_server_key(&self) -> bool {
        self.issuers().next().is_some()
    }

    /// Whether a credential's server key is installed, and it is not revoked.
    pub(crate) fn admits(&self, bearer: &Bearer) -> bool {
        self.issuers().any(|issuer| issuer.public == bearer.issuer)
            && !Revocation::covers(&self.revocations, bearer.id.0, bearer.claims.issued)
    }

    /// What the planner needs to know of it.
    pub(crate) fn sharing(&self) -> Sharing {
        let nameable = self.classes.iter().flatten().filter_map(|(class, _)| match class.schedule {
            Schedule::Exchange(class) if class.nameable => Some(class.cells),
            _ => None,
        });
        Sharing {
            policy: self.policy,
            has_one_client: self.key_ids.len() <= self.policy.keys_per_client as usize
                && !self.has_server_key(),
            largest_nameable: nameable.max().unwrap_or(0),
        }
    }

    pub(crate) fn class_named(&self, name: &Name) -> Option<&(Class, ClassOptions)> {
        self.classes[*self.names.get(name)?].as_ref()
    }

    pub(crate) fn key(&self, id: KeyId) -> Option<&Secret> {
        self.keys.get(&id).map(|(key, _)| &**key)
    }

    /// A key's place in the guest's list.
    pub(crate) fn key_number(&self, id: KeyId) -> Option<u32> {
        self.keys.get(&id).map(|&(_, number)| number)
    }
}

impl PublicDirectory for Directory {
    fn class(&self, number: u32) -> Option<&(Class, ClassOptions)> {
        self.classes.get(number as usize)?.as_ref()
    }

    fn options(&self, name: &Name) -> Option<&ClassOptions> {
        self.class_named(name).map(|(_, options)| options)
    }

    fn client(&self, id: KeyId) -> KeyId {
        let first = self.key_number(id).map(|number| number - number % self.policy.keys_per_client);
        first.map_or(id, |first| self.key_ids[first as usize])
    }
}
