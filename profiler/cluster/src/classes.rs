//! From clusters to the classes and the map that `pacer serve` reads.

use anyhow::{Context, Result, ensure};
use pacer_abi::{Class, MAX_CLASSES};
use pacer_profiler::read::map_path;
use pacer_profiler::{Map, Wire, class_name};

use crate::corpus::Partition;

/// `default`, which fits every object, and a class for each number of cells that a cluster needs.
pub(crate) fn classes(wire: &Wire, partition: &Partition<'_>) -> Result<Vec<Class>> {
    let mut cells: Vec<u32> = partition.clusters().map(|cluster| wire.cells(cluster.ceiling)).collect();
    cells.dedup();
    ensure!(
        cells.len() < MAX_CLASSES,
        "these clusters need {} classes, and a server takes at most {MAX_CLASSES}; \
         raise --max-factor or --min-size (--min-size {} is sure to fit)",
        cells.len() + 1,
        partition.corpus().sizes().len().div_ceil(MAX_CLASSES - 1)
    );
    wire.classes(&cells)
}

/// Each path's class. Where two spellings decode to one path, the larger class comes later and wins.
pub(crate) fn map(wire: &Wire, partition: &Partition<'_>) -> Result<Map> {
    let paths = partition.corpus().paths().context(
        "--map needs each object's path; give a directory, an access log, or a CSV with a `path` column",
    )?;
    let mut map = Map::default();
    for cluster in partition.clusters() {
        let class = class_name(wire.cells(cluster.ceiling));
        for path in &paths[cluster.members] {
            map.insert(&map_path(path)?, class);
        }
    }
    Ok(map)
}
