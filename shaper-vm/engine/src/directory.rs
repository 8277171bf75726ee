//! A tenant's keys and classes.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use pacer_abi::{Class, MAX_CLASSES, MAX_KEYS, Name, Rejection};
use pacer_plan::footprint::{tree, vector};
use pacer_plan::{KeyId, PublicDirectory};

use crate::TenantConfig;
use crate::keys::Secret;

/// A key's public name.
pub(crate) fn key_id(key: &Secret) -> KeyId {
    KeyId(key.derive(b"pacer key id").word())
}

/// One configuration, as the guest installed it.
#[derive(Default)]
pub(crate) struct Directory {
    /// By number. A rejected class keeps its place, so that the guest's numbers hold.
    classes: Vec<Option<Class>>,
    names: BTreeMap<Name, Class>,
    /// Boxed, because the tree moves its values and would leave copies.
    keys: BTreeMap<KeyId, Box<Secret>>,
    keys_added: u32,
}

impl Directory {
    /// The most heap that one takes.
    pub(crate) fn footprint(limits: &TenantConfig) -> usize {
        let classes = limits.max_classes.min(MAX_CLASSES);
        vector::<Option<Class>>(classes)
            + tree::<(Name, Class)>(classes)
            + tree::<(KeyId, Box<Secret>)>(MAX_KEYS)
            + MAX_KEYS * size_of::<Secret>()
    }

    pub(crate) fn add_class(&mut self, class: Class, limits: &TenantConfig) -> Result<(), Rejection> {
        if self.classes.len() >= limits.max_classes.min(MAX_CLASSES) {
            return Err(Rejection::TooManyClasses);
        }
        let allowed = Some(class).filter(|class| class.least_spacing() >= limits.min_spacing);
        self.classes.push(allowed);
        self.names.insert(class.name, allowed.ok_or(Rejection::Spacing)?);
        Ok(())
    }

    pub(crate) fn add_key(&mut self, key: Box<Secret>) -> Result<(), Rejection> {
        if self.keys_added as usize == MAX_KEYS {
            return Err(Rejection::TooManyKeys);
        }
        self.keys.entry(key_id(&key)).or_insert(key);
        self.keys_added += 1;
        Ok(())
    }

    pub(crate) fn class_named(&self, name: &Name) -> Option<&Class> {
        self.names.get(name)
    }

    pub(crate) fn key(&self, id: KeyId) -> Option<&Secret> {
        self.keys.get(&id).map(Box::as_ref)
    }
}

impl PublicDirectory for Directory {
    fn class(&self, number: u32) -> Option<&Class> {
        self.classes.get(number as usize)?.as_ref()
    }

    fn has_key(&self, id: KeyId) -> bool {
        self.keys.contains_key(&id)
    }
}
