//! A share of the last-level cache, through Linux's resctrl file system.
//!
//! The processor divides each L3 cache into ways, and a resctrl group has a mask of the ways that its threads may
//! fill. If no other group may fill them, nothing outside the group can evict its lines, and it evicts nobody else's.
//! The provider makes the groups. This crate joins one, and checks that it is alone in its ways.
//!
//! The formats are those of the kernel's `Documentation/filesystems/resctrl.rst`.

#![forbid(unsafe_code)]

mod files;
mod group;
mod problem;
mod room;

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::group::Group;
pub use crate::problem::{Overlap, Problem, Rival};

/// The L3 cache is one resource, or two where code and data have separate masks (CDP). Both index the same ways.
const L3_RESOURCES: [&str; 3] = ["L3", "L3CODE", "L3DATA"];

/// The directories at the root that are not control groups.
const RESERVED: [&str; 3] = ["info", "mon_data", "mon_groups"];

/// Ways of one L3 cache that only one group may fill. Whatever belongs to that group shares them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// The group's name.
    pub group: String,
    /// The cache's id.
    pub cache: u32,
    /// A bit for each of the group's ways.
    pub ways: u64,
    /// The threads that have joined the group, as far as the caller's PID namespace shows them.
    pub threads: Vec<u32>,
    /// The group's processors on this cache. Any thread of the default group uses the share while it runs on one.
    pub cpus: Vec<usize>,
}

/// A resctrl file system. Each method reads it afresh.
///
/// Where an error comes from how the machine is set up, it holds a [`Problem`], and its text gives the fix.
#[derive(Clone, Debug)]
pub struct Resctrl {
    root: PathBuf,
    topology: PathBuf,
}

impl Resctrl {
    /// The machine's own, at `/sys/fs/resctrl`.
    pub fn system() -> Self {
        Self::at("/sys/fs/resctrl")
    }

    /// The one at `dir`, with this machine's processors.
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self { root: dir.into(), topology: "/sys/devices/system/cpu".into() }
    }

    /// Takes the processors' caches from `dir`, which is laid out as `/sys/devices/system/cpu` is.
    #[must_use]
    pub fn with_topology(self, dir: impl Into<PathBuf>) -> Self {
        Self { topology: dir.into(), ..self }
    }

    /// Succeeds if the machine can divide its L3 caches and the file system is mounted.
    pub fn require_allocation(&self) -> io::Result<()> {
        // The kernel makes the mount point only if it finds hardware to drive.
        if !self.root.try_exists()? {
            return Err(Problem::Unsupported.into());
        }
        if !self.root.join("info").try_exists()? {
            return Err(Problem::NotMounted { root: self.root.clone() }.into());
        }
        // It also mounts on hardware that only monitors, or divides only L2 or bandwidth.
        self.l3_info().next().map(drop).ok_or_else(|| Problem::Unsupported.into())
    }

    /// Moves the calling thread into `group`. The threads and processes that it starts afterwards inherit the group.
    pub fn join(&self, group: &str) -> io::Result<()> {
        self.require_allocation()?;
        let tasks = self.root.join(group).join("tasks");
        let is_name =
            Path::new(group).file_name().is_some_and(|name| name == group) && !RESERVED.contains(&group);
        if !is_name || !tasks.try_exists()? {
            return Err(Problem::NoSuchGroup { root: self.root.clone(), group: group.to_owned() }.into());
        }
        let mut file = match OpenOptions::new().append(true).open(&tasks) {
            Ok(file) => file,
            Err(cause) => return Err(Problem::NotWritable { tasks, cause }.into()),
        };
        // To the kernel, thread 0 is the one that writes.
        file.write_all(b"0\n").map_err(|cause| {
            let status =
                files::read(&self.root.join("info/last_cmd_status"), |text| Some(text.replace('\n', "; ")));
            Problem::Refused { tasks, cause, status: status.unwrap_or_else(|error| error.to_string()) }.into()
        })
    }

    /// The ways that thread `tid` fills while it runs on processor `cpu`, if no other group and no device may fill them.
    ///
    /// A thread uses the group that it has joined, or else the one whose `cpus_list` has the processor.
    pub fn exclusive_share_of_thread(&self, tid: u32, cpu: usize) -> io::Result<Share> {
        self.exclusive_share(Some(tid), cpu)
    }

    /// As [`Self::exclusive_share_of_thread`], for any thread that has joined no group.
    pub fn exclusive_share_of_cpu(&self, cpu: usize) -> io::Result<Share> {
        self.exclusive_share(None, cpu)
    }

    /// Whether the file system is mounted with `-o cdp`, so that each group has a mask for code and one for data.
    pub fn splits_code_and_data(&self) -> bool {
        self.root.join("info/L3CODE").exists()
    }

    /// The id of the L3 cache that processor `cpu` uses. It needs no resctrl.
    pub fn cache_of(&self, cpu: usize) -> io::Result<u32> {
        files::read(&self.l3_of(cpu)?.join("id"), files::decimal)
    }

    /// The directory that describes the L3 cache of processor `cpu`.
    fn l3_of(&self, cpu: usize) -> io::Result<PathBuf> {
        let caches = self.topology.join(format!("cpu{cpu}/cache"));
        for index in
            (0..).map(|index| caches.join(format!("index{index}"))).take_while(|index| index.exists())
        {
            if files::read(&index.join("level"), files::decimal::<u8>)? == 3 {
                return Ok(index);
            }
        }
        Err(Problem::NoCache { cpu }.into())
    }

    fn exclusive_share(&self, tid: Option<u32>, cpu: usize) -> io::Result<Share> {
        self.require_allocation()?;
        let cache = self.cache_of(cpu)?;
        let mut groups = Group::read_all(&self.root, cache)?;
        let joined = tid.and_then(|tid| groups.iter().position(|group| group.threads.contains(&tid)));
        let Some(own) = joined.or_else(|| groups.iter().position(|group| group.cpus.contains(&cpu))) else {
            return Err(Problem::DefaultGroup { root: self.root.clone(), cpu }.into());
        };
        let Group { name, ways, threads, mut cpus } = groups.remove(own);
        if ways == 0 {
            return Err(Problem::NoWays { root: self.root.clone(), group: name, cache }.into());
        }

        let overlaps: Vec<_> = [(Rival::DefaultGroup, group::ways(&self.root, cache)?)]
            .into_iter()
            .chain(groups.into_iter().map(|group| (Rival::Group(group.name), group.ways)))
            .chain([(Rival::Devices, self.ways_of_devices(cache)?)])
            .map(|(rival, theirs)| Overlap { rival, ways: theirs & ways })
            .filter(|overlap| overlap.ways != 0)
            .collect();
        if !overlaps.is_empty() {
            return Err(Problem::Shared { root: self.root.clone(), group: name, cache, overlaps }.into());
        }
        cpus.retain(|&other| self.cache_of(other).is_ok_and(|theirs| theirs == cache));
        Ok(Share { group: name, cache, ways, threads, cpus })
    }

    /// The ways of `cache` that devices fill, as a NIC does with Intel's DDIO or AMD's SDCI.
    fn ways_of_devices(&self, cache: u32) -> io::Result<u64> {
        let mut ways = 0;
        for info in self.l3_info() {
            ways |= files::read(&info.join("shareable_bits"), files::mask)?;
            let io_alloc = info.join("io_alloc");
            if io_alloc.exists() && files::read(&io_alloc, |state| Some(state == "enabled"))? {
                ways |= files::read(&info.join("io_alloc_cbm"), |masks| files::mask_of(masks, cache))?;
            }
        }
        Ok(ways)
    }

    fn l3_info(&self) -> impl Iterator<Item = PathBuf> {
        L3_RESOURCES.iter().map(|resource| self.root.join("info").join(resource)).filter(|info| info.exists())
    }
}
