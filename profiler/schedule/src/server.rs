//! What a log says of the server that wrote it.

use anyhow::Result;
use pacer_abi::{Class, ClassOptions, Schedule};
use pacer_config::ClassSet;
use pacer_core::cell_capacity;
use pacer_engine::payload_size;
use pacer_profiler::class_name;

use crate::log::Header;
use crate::sample::exchange;

/// The server that was recorded. It prints as the first lines of a log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Server {
    /// Its classes without their options.
    pub(crate) header: Header,
    pub(crate) classes: ClassSet,
    /// The text of its classes file, which a log of version 1 lacks.
    pub(crate) file: Option<String>,
    pub(crate) has_map: bool,
}

impl Server {
    /// A server with this classes file, whose cells carry `capacity` bytes unless their class has a size of its own.
    pub fn new(file: String, capacity: u64, has_map: bool) -> Result<Self> {
        let classes = ClassSet::parse(&file, "the server's classes file")?;
        Ok(Self {
            header: Header { capacity, classes: classes.flatten() },
            classes,
            file: Some(file),
            has_map,
        })
    }

    /// The options of the class with this number.
    pub(crate) fn options(&self, number: usize) -> ClassOptions {
        self.classes.classes.get(number).map(|class| self.classes.options_of(class.name)).unwrap_or_default()
    }

    /// The bytes of a flow in one cell of a class.
    pub(crate) fn capacity(&self, number: usize) -> u64 {
        self.options(number).cell_size.map_or(self.header.capacity, |size| capacity_of(size.into()))
    }

    /// For each class, whether it was sized for files that the log need not show: those that a map gives it, or for a class
    /// that may name such a class, those that the map lacks.
    ///
    /// A log of version 1 does not say if there was a map, so the names that `pacer cluster` gives count as one.
    pub(crate) fn mapped(&self) -> Vec<bool> {
        let classes = &self.header.classes;
        let in_map = |class: &Class| match class.schedule {
            Schedule::Exchange(named) if named.nameable && (self.has_map || is_clustered(class)) => {
                Some(named)
            }
            _ => None,
        };
        let latest = classes.iter().filter_map(in_map).max_by_key(|named| named.delay);
        let may_name =
            |number| exchange(classes, number).zip(latest).is_some_and(|(own, named)| own.may_name(&named));
        classes
            .iter()
            .enumerate()
            .map(|(number, class)| in_map(class).is_some() || may_name(number))
            .collect()
    }
}

impl From<Header> for Server {
    fn from(header: Header) -> Self {
        Self { classes: ClassSet::new(&header.classes), header, file: None, has_map: false }
    }
}

/// The bytes of a flow in a cell of this size.
pub fn capacity_of(cell_size: usize) -> u64 {
    cell_capacity(payload_size(cell_size)) as u64
}

fn is_clustered(class: &Class) -> bool {
    let cells = class.name.as_str().get(1..).and_then(|digits| digits.parse().ok());
    cells.is_some_and(|cells| class_name(cells) == class.name)
}
