//! All that a server's guest installs in its shaper, apart from its keys.

use std::collections::BTreeMap;
use std::path::Path;

use pacer_abi::{Class, ClassOptions, Name, Policy};

use crate::table::{Result, Source};
use crate::text::read_text;
use crate::{class_writer, classes_file};

/// The classes on offer with their options, and the policy by which clients share them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClassSet {
    /// In the file's order.
    pub classes: Vec<Class>,
    /// Those of each class that has any.
    pub options: BTreeMap<Name, ClassOptions>,
    /// What the tables `[queue]`, `[client]` and `[path]` say.
    pub policy: Policy,
}

impl ClassSet {
    /// Classes without options, under the default policy.
    pub fn new(classes: &[Class]) -> Self {
        Self { classes: classes.to_vec(), ..Self::default() }
    }

    /// Reads a classes file, which must hold at least one class. Its `[shaper]` table is skipped.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::parse(&read_text(path.as_ref())?, path)
    }

    /// Like [`load`](Self::load), for the text of a file. Errors call it `path`.
    pub fn parse(text: &str, path: impl AsRef<Path>) -> Result<Self> {
        let source = Source { path: path.as_ref(), text };
        classes_file::require_class(source, classes_file::parse(source, |_| Ok(()))?)
    }

    /// Adds a class.
    pub fn push(&mut self, class: Class, options: ClassOptions) {
        self.classes.push(class);
        self.options.extend((options != ClassOptions::NONE).then_some((class.name, options)));
    }

    /// The options of the class with this name.
    pub fn options_of(&self, name: Name) -> ClassOptions {
        self.options.get(&name).copied().unwrap_or_default()
    }

    /// Each class, with its options.
    pub fn iter(&self) -> impl Iterator<Item = (Class, ClassOptions)> + '_ {
        self.classes.iter().map(|&class| (class, self.options_of(class.name)))
    }

    /// The classes [without their options](ClassOptions::flatten).
    pub fn flatten(&self) -> Vec<Class> {
        self.iter().map(|(class, options)| options.flatten(class)).collect()
    }

    /// Its `[class.NAME]` tables. They leave out the settings that have their default.
    pub fn classes_toml(&self) -> String {
        class_writer::tables(self.iter())
    }
}
