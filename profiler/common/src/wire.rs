//! From padded sizes to classes, for documents and videos alike.

use anyhow::{Result, anyhow};
use pacer_abi::{Class, ClassOptions, Exchange, Name, Nanos, Schedule};
use pacer_config::{ClassSet, Map, units};
use pacer_engine::{DEFAULT_CELL_SIZE, MAX_CELL_SIZE, payload_size};

/// How a response goes on the wire.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "The classes")]
pub struct Wire {
    /// From a request's arrival to its first response slot
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = duration)]
    pub delay: Nanos,
    /// Between response slots
    #[arg(long, value_name = "TIME", default_value = "200us", value_parser = duration)]
    pub spacing: Nanos,
    /// Room in each response for HTTP headers, and for any chunk or TLS framing
    #[arg(long, value_name = "BYTES", default_value_t = 1024)]
    pub header_bytes: u32,
    /// A cell's UDP payload
    #[arg(long, value_name = "BYTES", default_value_t = DEFAULT_CELL_SIZE)]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new()
        .range(u64::from(ClassOptions::MIN_CELL_SIZE)..=MAX_CELL_SIZE as u64))]
    pub cell_size: usize,
}

impl Wire {
    /// The bytes of a response in one cell.
    pub fn capacity(&self) -> u64 {
        pacer_core::cell_capacity(payload_size(self.cell_size)) as u64
    }

    /// The slots for a body of this size and its headers: at least one, and `u32::MAX` if that is too few.
    pub fn cells(&self, body: u64) -> u32 {
        let bytes = body.saturating_add(self.header_bytes.into());
        bytes.div_ceil(self.capacity()).max(1).try_into().unwrap_or(u32::MAX)
    }

    /// `default`, which fits the largest of `counts`, and a class that it may name for each.
    pub fn classes(&self, counts: &[u32]) -> Result<Vec<Class>> {
        let extend = Some(Exchange::SMALL_LEAK_BUDGET);
        let exchange = |cells| {
            let plain = Exchange::new(self.delay, self.spacing, cells);
            Exchange { extend, request_cells: self.as_many_bytes_as(plain.request_cells), ..plain }
        };
        let largest = counts.iter().copied().max().unwrap_or(1);
        let default = Exchange { indicator_at: Some(self.delay), ..exchange(largest) };
        let named =
            counts.iter().map(|&cells| (class_name(cells), Exchange { nameable: true, ..exchange(cells) }));
        std::iter::once((Name::DEFAULT, default))
            .chain(named)
            .map(|(name, exchange)| {
                let class = Class { name, schedule: Schedule::Exchange(exchange) };
                class.validate().map(|()| class).map_err(|rule| {
                    anyhow!(
                        "cannot make a class of {} cells: {rule}; check --delay and --spacing, \
                         and serve very large objects in a steady class",
                        exchange.cells
                    )
                })
            })
            .collect()
    }

    /// At least `cells`, and enough to carry what that many cells of the default size do.
    fn as_many_bytes_as(&self, cells: u32) -> u32 {
        let bytes = u64::from(cells) * Self { cell_size: DEFAULT_CELL_SIZE, ..*self }.capacity();
        bytes.div_ceil(self.capacity()).try_into().unwrap_or(u32::MAX).max(cells)
    }

    /// The file for `classes`. It sets the cell size that they were counted in: a large one for the shaper, and a small
    /// one for each class.
    pub fn classes_file(&self, classes: &[Class]) -> String {
        let (mut shaper, mut options, mut set) = (String::new(), ClassOptions::NONE, ClassSet::default());
        match self.cell_size {
            DEFAULT_CELL_SIZE => {}
            size @ ..DEFAULT_CELL_SIZE => options.cell_size = size.try_into().ok(),
            size => shaper = format!("[shaper]\ncell_size = {size}\n\n"),
        }
        classes.iter().for_each(|&class| set.push(class, options));
        format!("version = 1\n\n{shaper}{}", set.classes_toml())
    }
}

/// Gives `default` the cells of the smallest class in `map`, and makes the largest one the map's fallback.
///
/// An exchange in which nothing is named, as for a connection that sends nothing, then looks like a fetch of one of the
/// smallest files. The classes can no longer be served without this map.
pub fn shrink_default(classes: &mut [Class], map: &mut Map) {
    let names = map.classes();
    let mapped = classes.iter().filter_map(|class| match class.schedule {
        Schedule::Exchange(exchange) if names.contains(&class.name) => Some((exchange.cells, class.name)),
        _ => None,
    });
    let Some(((fewest, _), (_, largest))) = mapped.clone().min().zip(mapped.max()) else { return };
    map.set_fallback(largest);
    for class in classes {
        if let (Name::DEFAULT, Schedule::Exchange(default)) = (class.name, &mut class.schedule) {
            default.cells = fewest;
        }
    }
}

/// The name of the class with this many cells.
pub fn class_name(cells: u32) -> Name {
    Name::new(&format!("c{cells}")).expect("a letter and at most ten digits")
}

fn duration(text: &str) -> Result<Nanos, &'static str> {
    units::duration(text).ok_or("expected a time with a unit, such as 50ms or 200us")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_are_whole_and_never_none() {
        let wire = Wire { delay: 0, spacing: 0, header_bytes: 0, cell_size: 1232 };
        assert_eq!([0, 1160, 1161, u64::MAX].map(|bytes| wire.cells(bytes)), [1, 1, 2, u32::MAX]);
    }

    #[test]
    fn small_cells_are_each_class_s_own_and_hold_as_long_a_request() {
        let wire = Wire { delay: 0, spacing: 1000, header_bytes: 0, cell_size: 480 };
        let text = wire.classes_file(&wire.classes(&[wire.cells(4080)]).unwrap());
        assert_eq!(ClassSet::parse(&text, "c.toml").unwrap().classes.len(), 2);
        for line in ["\ncells = 10\n", "request_cells = 12\n", "cell_size = 480\n"] {
            assert_eq!(text.matches(line).count(), 2, "{text}");
        }
    }
}
