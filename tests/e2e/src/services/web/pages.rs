//! The site's pages, and which of them are fetched.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const DATA: &str = "PACER_DATA";
const WIKIPEDIA: &str = "wikipedia_vertices.csv";

/// The sizes of 2,804 Wikipedia pages.
pub(super) fn wikipedia() -> Result<Vec<u64>> {
    let advice = format!(
        "set {DATA} to a directory that has {WIKIPEDIA}, from github.com/pranay-jain/constrained-padding-sequences"
    );
    let path = PathBuf::from(env::var_os(DATA).context(advice.clone())?).join(WIKIPEDIA);
    let text =
        fs::read_to_string(&path).with_context(|| format!("cannot read {}: {advice}", path.display()))?;
    let size = |row: &str| row.rsplit(',').next()?.trim().parse().ok();
    (text.lines().zip(1..).skip(1))
        .map(|(row, line)| {
            size(row).with_context(|| format!("{}:{line}: expected PATH,BYTES", path.display()))
        })
        .collect()
}

/// Just enough small pages for three clusters.
pub(super) fn seeded() -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..2400).map(|_| random.u64(1_000..60_000)).collect()
}

#[derive(Clone, Copy)]
pub(super) struct Page {
    pub(super) number: usize,
    pub(super) size: u64,
}

impl Page {
    pub(super) fn path(self) -> String {
        format!("/{}.html", self.number)
    }

    /// Writes its number, and a hole up to its size, so that a large site takes little room.
    pub(super) fn write(self, dir: &Path) -> Result<()> {
        let path = dir.join(&self.path()[1..]);
        fs::write(&path, self.number.to_string())?;
        Ok(File::options().write(true).open(path)?.set_len(self.size)?)
    }

    pub(super) fn check(self, body: &[u8]) -> Result<()> {
        let mut expected = self.number.to_string().into_bytes();
        expected.resize(self.size.try_into()?, 0);
        ensure!(body == expected, "{} arrived with the wrong bytes", self.path());
        Ok(())
    }
}

/// The pages of one class, from the smallest.
pub(super) struct Cluster {
    pub(super) cells: u64,
    pub(super) pages: Vec<Page>,
}

impl Cluster {
    /// From the map that `pacer cluster` wrote, smallest first.
    pub(super) fn read_three(map: &str, pages: &[Page]) -> Result<[Self; 3]> {
        let classes: BTreeMap<_, _> = map.lines().filter_map(|line| line.split_once("\tc")).collect();
        let mut clusters = BTreeMap::<u64, Vec<Page>>::new();
        for page in pages {
            let cells =
                classes.get(&*page.path()).with_context(|| format!("the map lacks {}", page.path()))?;
            clusters.entry(cells.parse()?).or_default().push(*page);
        }
        clusters.values_mut().for_each(|pages| pages.sort_by_key(|page| page.size));
        let clusters: Vec<_> = clusters.into_iter().map(|(cells, pages)| Self { cells, pages }).collect();
        let count = clusters.len();
        clusters.try_into().ok().with_context(|| format!("the site has {count} clusters, not three"))
    }

    pub(super) fn ceiling(&self) -> u64 {
        self.pages.last().map_or(0, |page| page.size)
    }

    /// The smallest page, the largest, and two evenly between.
    pub(super) fn four_by_size(&self) -> [Page; 4] {
        [0, 1, 2, 3].map(|step| self.pages[step * (self.pages.len() - 1) / 3])
    }
}

/// The paper's workload: 1,000 pages, of which 65%, 30% and 5% are from each cluster. With each is its ceiling.
pub(super) fn trace(clusters: &[Cluster; 3]) -> Vec<(Page, u64)> {
    let (mut random, mut trace) = (fastrand::Rng::with_seed(1), Vec::new());
    for (cluster, count) in clusters.iter().zip([650, 300, 50]) {
        let pages = random.choose_multiple(&cluster.pages, count);
        trace.extend(pages.into_iter().map(|page| (*page, cluster.ceiling())));
    }
    random.shuffle(&mut trace);
    trace
}
