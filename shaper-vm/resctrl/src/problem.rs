//! Why a thread has no share of its own, and what to do about it.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// Something in the machine's set-up that its provider can change. It displays as the finding, then the fix.
#[derive(Debug, thiserror::Error)]
#[error("{}; {}", self.finding(), self.fix())]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's line explains its fields")]
pub enum Problem {
    /// The processor or the kernel cannot divide the L3 cache.
    Unsupported,
    /// Nothing is mounted at `root`.
    NotMounted { root: PathBuf },
    /// Processor `cpu` is absent or offline, or has no L3 cache.
    NoCache { cpu: usize },
    /// The file system at `root` has no control group called `group`.
    NoSuchGroup { root: PathBuf, group: String },
    /// The caller cannot open the file `tasks` for writing.
    NotWritable { tasks: PathBuf, cause: io::Error },
    /// The kernel refused a write to `tasks`, and left `status` in `info/last_cmd_status`.
    Refused { tasks: PathBuf, cause: io::Error, status: String },
    /// On processor `cpu`, the thread uses the default group of `root`, as everything does unless it is moved.
    DefaultGroup { root: PathBuf, cpu: usize },
    /// `group` of `root` has no way of L3 cache `cache`, as AMD's processors allow.
    NoWays { root: PathBuf, group: String, cache: u32 },
    /// Others may fill some of the ways that `group` of `root` has in L3 cache `cache`.
    Shared { root: PathBuf, group: String, cache: u32, overlaps: Vec<Overlap> },
    /// A share cannot be `bytes` long: L3 cache `cache` has `size` bytes, a way has `way`, and a share needs `least` ways.
    BadSize { cache: u32, bytes: u64, size: u64, way: u64, least: u64 },
    /// The groups of `root` leave fewer than `ways` adjacent ways of L3 cache `cache` unused.
    NoRoom { root: PathBuf, cache: u32, ways: u64 },
    /// Of the ways of L3 cache `cache` that the groups of `root` leave unused, devices fill those in the mask `ways`.
    DevicesInRoom { root: PathBuf, cache: u32, ways: u64 },
}

/// Ways of a group that something else may fill too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overlap {
    /// What else may fill them.
    pub rival: Rival,
    /// A bit for each way.
    pub ways: u64,
}

/// Something that fills ways of a cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rival {
    /// The group at the root.
    DefaultGroup,
    /// The control group of this name.
    Group(String),
    /// Devices, by `shareable_bits` or `io_alloc_cbm`.
    Devices,
}

impl Problem {
    /// The problem in an error of this crate, unless the error is about reading a file.
    pub fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    /// What is wrong.
    pub fn finding(&self) -> String {
        match self {
            Self::Unsupported => "this machine cannot divide its last-level cache".to_owned(),
            Self::NotMounted { root } => format!("resctrl is not mounted at {}", root.display()),
            Self::NoCache { cpu } => format!("the kernel lists no L3 cache for processor {cpu}"),
            Self::NoSuchGroup { root, group } => format!("{} has no control group {group:?}", root.display()),
            Self::NotWritable { tasks, cause } => format!("cannot write to {}: {cause}", tasks.display()),
            Self::Refused { tasks, cause, status } => {
                format!("the kernel refused to add this thread to {}: {cause}: {status}", tasks.display())
            }
            Self::DefaultGroup { cpu, .. } => {
                format!(
                    "on processor {cpu} the last-level cache is shared with all of resctrl's default group"
                )
            }
            Self::NoWays { group, cache, .. } => {
                format!("resctrl group {group:?} has no way of L3 cache {cache}")
            }
            Self::Shared { group, cache, overlaps, .. } => {
                let overlaps: Vec<_> = overlaps.iter().map(Overlap::to_string).collect();
                format!("resctrl group {group:?} shares L3 cache {cache} with {}", overlaps.join(" and "))
            }
            Self::BadSize { cache, bytes, .. } => {
                format!("L3 cache {cache} cannot give a share of {}K", bytes >> 10)
            }
            Self::NoRoom { cache, .. } => format!("L3 cache {cache} has too few unused ways for the share"),
            Self::DevicesInRoom { cache, ways, .. } => {
                format!("the share could get ways {ways:x} of L3 cache {cache}, which devices fill")
            }
        }
    }

    /// What mends it.
    pub fn fix(&self) -> String {
        match self {
            Self::Unsupported => {
                "that needs a processor with L3 cache allocation (cat_l3 in /proc/cpuinfo) and a kernel \
                                  with CONFIG_X86_CPU_RESCTRL, which a VM seldom has"
                    .to_owned()
            }
            Self::NotMounted { root } => format!("run `mount -t resctrl resctrl {}`", root.display()),
            Self::NoCache { .. } => "choose a processor that is online and has one".to_owned(),
            Self::NoSuchGroup { root, .. } => {
                format!(
                    "name a directory directly under {}, or make one as docs/operate/cache.md shows",
                    root.display()
                )
            }
            Self::NotWritable { .. } => {
                "give that file to this user with chown, and in a systemd unit list it in ReadWritePaths="
                    .to_owned()
            }
            Self::Refused { .. } => "name a group whose mode is shareable or exclusive".to_owned(),
            Self::DefaultGroup { root, .. } => {
                format!("give it a group of its own under {}, as docs/operate/cache.md shows", root.display())
            }
            Self::NoWays { root, group, .. } => {
                format!("give it some in {}", root.join(group).join("schemata").display())
            }
            Self::Shared { root, group, overlaps, .. } => {
                let fixes: Vec<_> = overlaps.iter().map(|overlap| overlap.fix(root, group)).collect();
                fixes.join(", and ")
            }
            Self::BadSize { size, way, least, .. } => {
                let [size, way] = [size, way].map(|bytes| bytes >> 10);
                format!(
                    "ask for a multiple of {way}K, at least {}K and less than {size}K",
                    way.saturating_mul(*least)
                )
            }
            Self::NoRoom { root, ways, .. } => {
                format!(
                    "leave {ways} adjacent ways out of {}/schemata, and out of every other group's",
                    root.display()
                )
            }
            Self::DevicesInRoom { root, .. } => {
                format!("put them back in {}/schemata, and leave others out in their place", root.display())
            }
        }
    }
}

impl Overlap {
    fn fix(&self, root: &Path, own: &str) -> String {
        let yields = match &self.rival {
            Rival::DefaultGroup => root.to_owned(),
            Rival::Group(name) => root.join(name),
            Rival::Devices => root.join(own),
        };
        format!("take ways {:x} out of {}", self.ways, yields.join("schemata").display())
    }
}

impl fmt::Display for Overlap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.rival {
            Rival::DefaultGroup => f.write_str("the default group")?,
            Rival::Group(name) => write!(f, "group {name:?}")?,
            Rival::Devices => f.write_str("devices")?,
        }
        write!(f, " (ways {:x})", self.ways)
    }
}

impl From<Problem> for io::Error {
    fn from(problem: Problem) -> Self {
        let kind = match &problem {
            Problem::Unsupported | Problem::NoCache { .. } => io::ErrorKind::Unsupported,
            Problem::NotMounted { .. } | Problem::NoSuchGroup { .. } => io::ErrorKind::NotFound,
            Problem::NotWritable { cause, .. } | Problem::Refused { cause, .. } => cause.kind(),
            Problem::BadSize { .. } | Problem::NoWays { .. } => io::ErrorKind::InvalidInput,
            Problem::DefaultGroup { .. }
            | Problem::Shared { .. }
            | Problem::NoRoom { .. }
            | Problem::DevicesInRoom { .. } => io::ErrorKind::ResourceBusy,
        };
        Self::new(kind, problem)
    }
}
