//! From clusters to the classes and the map that `pacer serve` reads.

use anyhow::{Context, Result, anyhow, ensure};
use pacer_abi::{Class, Exchange, MAX_CLASSES, MICROS, MILLIS, Name, Nanos, SECONDS, Schedule};
use pacer_profiler::{Map, cells_for};
use percent_encoding::percent_decode_str;

use crate::corpus::Partition;
use crate::read::without_origin;

/// How a response goes on the wire.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "The classes")]
pub(crate) struct Wire {
    /// From a request's arrival to its first response slot
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = duration)]
    pub delay: Nanos,
    /// Between response slots
    #[arg(long, value_name = "TIME", default_value = "200us", value_parser = duration)]
    pub spacing: Nanos,
    /// Room in each response for HTTP headers, and for any chunk or TLS framing
    #[arg(long, value_name = "BYTES", default_value_t = 1024)]
    pub header_bytes: u32,
    /// The shaper's cell_size
    #[arg(long, value_name = "BYTES", default_value_t = 1232)]
    #[arg(value_parser = clap::value_parser!(u16).range(1232..=8972))]
    pub cell_size: u16,
}

impl Wire {
    /// The bytes of a response in one cell.
    pub(crate) fn capacity(&self) -> u64 {
        pacer_core::cell_capacity(pacer_engine::payload_size(self.cell_size.into())) as u64
    }

    /// `default`, which fits every object, and a class for each number of cells that a cluster needs.
    pub(crate) fn classes(&self, partition: &Partition<'_>) -> Result<Vec<Class>> {
        let mut cells: Vec<u32> = partition.clusters().map(|cluster| self.cells(cluster.ceiling)).collect();
        cells.dedup();
        ensure!(
            cells.len() < MAX_CLASSES,
            "these clusters need {} classes, and a server takes at most {MAX_CLASSES}; \
             raise --max-factor or --min-size (--min-size {} is sure to fit)",
            cells.len() + 1,
            partition.corpus().sizes().len().div_ceil(MAX_CLASSES - 1)
        );
        let exchange = |cells| Exchange::new(self.delay, self.spacing, cells);
        let default = Exchange { indicator_at: Some(self.delay), ..exchange(cells[cells.len() - 1]) };
        let named = cells.iter().map(|&cells| (name(cells), Exchange { nameable: true, ..exchange(cells) }));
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

    /// Each path's class. Where two spellings decode to one path, the larger class comes later and wins.
    pub(crate) fn map(&self, partition: &Partition<'_>) -> Result<Map> {
        let paths = partition.corpus().paths().context(
            "--map needs each object's path; give a directory, an access log, or a CSV with a `path` column",
        )?;
        let mut map = Map::default();
        for cluster in partition.clusters() {
            let class = name(self.cells(cluster.ceiling));
            for path in &paths[cluster.members] {
                let decoded = percent_decode_str(without_origin(path))
                    .decode_utf8()
                    .with_context(|| format!("the path {path:?} is not UTF-8; leave it out of the input"))?;
                let relative = decoded.strip_prefix("./").or(decoded.strip_prefix('/')).unwrap_or(&decoded);
                map.insert(&format!("/{relative}"), class);
            }
        }
        Ok(map)
    }

    fn cells(&self, ceiling: u64) -> u32 {
        cells_for(ceiling + u64::from(self.header_bytes), self.cell_size.into())
    }
}

fn name(cells: u32) -> Name {
    Name::new(&format!("c{cells}")).expect("a letter and at most ten digits")
}

fn duration(text: &str) -> Result<Nanos, &'static str> {
    let units =
        [("ns", 1), ("us", MICROS), ("µs", MICROS), ("ms", MILLIS), ("s", SECONDS), ("min", 60 * SECONDS)];
    let parse = |(unit, size): (&str, Nanos)| {
        let seconds = text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * size as f64 / SECONDS as f64;
        std::time::Duration::try_from_secs_f64(seconds).ok()?.as_nanos().try_into().ok()
    };
    units.into_iter().find_map(parse).ok_or("expected a time with a unit, such as 50ms or 200us")
}
