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

/// The shared keys that always fit beside the longest list of revocations. More take the room of unused classes.
const KEYS_BESIDE_REVOCATIONS: usize = 512;

/// The lengths of a directory's lists. They share one room, in which each fits at its longest.
#[derive(Clone, Copy)]
struct Lengths {
    classes: usize,
    keys: usize,
    revocations: usize,
}

impl Lengths {
    /// Those that fill a tenant's room.
    fn room(limits: &TenantConfig) -> Self {
        let classes = limits.max_classes.min(MAX_CLASSES);
        Self { classes, keys: KEYS_BESIDE_REVOCATIONS, revocations: MAX_REVOCATIONS }
    }

    fn heap(self) -> usize {
        vector::<Option<(Class, ClassOptions)>>(self.classes)
            + tree::<(Name, usize)>(self.classes)
            + vector::<(KeyId, Box<Secret>)>(self.keys)
            + vector::<u16>(self.keys)
            + self.keys * size_of::<Secret>()
            + vector::<Revocation>(self.revocations)
    }

    fn fit(self, limits: &TenantConfig) -> bool {
        let room = Self::room(limits);
        self.classes <= room.classes
            && self.keys <= MAX_KEYS
            && self.revocations <= MAX_REVOCATIONS
            && self.heap() <= room.heap()
    }
}

/// One configuration, as the guest installed it.
#[derive(Default)]
pub(crate) struct Directory {
    /// By number. A rejected class keeps its place, so that the guest's numbers hold.
    classes: Vec<Option<(Class, ClassOptions)>>,
    /// The number of each class.
    names: BTreeMap<Name, usize>,
    /// By number. Boxed, because a vector that grows would leave copies.
    keys: Vec<(KeyId, Box<Secret>)>,
    /// The keys' numbers, in the order of their names. A key that was given twice has its first.
    key_index: Vec<u16>,
    issuers: [Option<Box<Issuer>>; MAX_SERVER_KEYS],
    revocations: Vec<Revocation>,
    pub(crate) policy: Policy,
}

impl Directory {
    /// The most heap that one takes.
    pub(crate) fn footprint(limits: &TenantConfig) -> usize {
        Lengths::room(limits).heap() + MAX_SERVER_KEYS * size_of::<Issuer>()
    }

    fn lengths(&self) -> Lengths {
        Lengths { classes: self.classes.len(), keys: self.keys.len(), revocations: self.revocations.len() }
    }

    pub(crate) fn add_class(
        &mut self,
        class: Class,
        options: ClassOptions,
        limits: &TenantConfig,
    ) -> Result<(), Rejection> {
        if !(Lengths { classes: self.classes.len() + 1, ..self.lengths() }).fit(limits) {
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

    pub(crate) fn add_key(&mut self, key: Box<Secret>, limits: &TenantConfig) -> Result<(), Rejection> {
        let fits = Lengths { keys: self.keys.len() + 1, ..self.lengths() }.fit(limits);
        let number = u16::try_from(self.keys.len()).ok().filter(|_| fits).ok_or(Rejection::TooManyKeys)?;
        let id = key_id(&key);
        if let Err(at) = self.search_keys(id) {
            self.key_index.insert(at, number);
        }
        self.keys.push((id, key));
        Ok(())
    }

    pub(crate) fn add_server_key(&mut self, key: &ServerKey) -> Result<(), Rejection> {
        let free = self.issuers.iter_mut().find(|issuer| issuer.is_none()).ok_or(Rejection::TooManyKeys)?;
        *free = Some(Box::new(Issuer { secret: Secret(key.secret.0), public: key.public }));
        Ok(())
    }

    /// The guest sorts the list, keeps it within its limit, and sends it before its keys have taken the room. Leaving a part
    /// out would admit its clients.
    pub(crate) fn add_revocation(&mut self, entry: Revocation, limits: &TenantConfig) -> Result<(), Fault> {
        let is_in_order = self.revocations.last().is_none_or(|last| last.client < entry.client);
        let fits = Lengths { revocations: self.revocations.len() + 1, ..self.lengths() }.fit(limits);
        (is_in_order && fits).then(|| self.revocations.push(entry)).ok_or(Fault::Command)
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
            has_one_client: self.keys.len() <= self.policy.keys_per_client as usize && !self.has_server_key(),
            largest_nameable: nameable.max().unwrap_or(0),
        }
    }

    pub(crate) fn class_named(&self, name: &Name) -> Option<&(Class, ClassOptions)> {
        self.classes[*self.names.get(name)?].as_ref()
    }

    pub(crate) fn key(&self, id: KeyId) -> Option<&Secret> {
        Some(&self.keys[self.key_number(id)? as usize].1)
    }

    /// A key's place in the guest's list.
    pub(crate) fn key_number(&self, id: KeyId) -> Option<u32> {
        Some(self.key_index[self.search_keys(id).ok()?].into())
    }

    /// Where a key is in the index, or would be.
    fn search_keys(&self, id: KeyId) -> Result<usize, usize> {
        self.key_index.binary_search_by_key(&id, |&number| self.keys[usize::from(number)].0)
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
        first.map_or(id, |first| self.keys[first as usize].0)
    }
}
