//! The control groups: the directories at the root of the file system.

use std::path::Path;
use std::{fs, io};

use crate::{RESERVED, files};

/// A control group other than the default one. Its threads and processors include those of its monitoring groups.
pub(crate) struct Group {
    pub(crate) name: String,
    /// The ways that it may fill in the cache that it was read for.
    pub(crate) ways: u64,
    pub(crate) threads: Vec<u32>,
    pub(crate) cpus: Vec<usize>,
}

impl Group {
    /// The groups that can fill ways of `cache`, by name.
    pub(crate) fn read_all(root: &Path, cache: u32) -> io::Result<Vec<Self>> {
        let mut groups = Vec::new();
        for entry in fs::read_dir(root).map_err(|error| files::naming(root, &error))? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if !entry.file_type()?.is_dir() || RESERVED.contains(&name.as_str()) {
                continue;
            }
            let dir = entry.path();
            match Self::read(&dir, name, cache) {
                Ok(group) => groups.extend(group),
                // libvirt removes a group whenever its guest stops.
                Err(_) if matches!(dir.try_exists(), Ok(false)) => {}
                Err(error) => return Err(error),
            }
        }
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(groups)
    }

    fn read(dir: &Path, name: String, cache: u32) -> io::Result<Option<Self>> {
        // No thread can run in such a group, and the kernel keeps every other group out of a locked region. Its
        // `cpus_list` shows the processors near the region, which it does not own.
        if files::read(&dir.join("mode"), |mode| Some(matches!(mode, "pseudo-locksetup" | "pseudo-locked")))?
        {
            return Ok(None);
        }
        Ok(Some(Self {
            name,
            ways: ways(dir, cache)?,
            threads: files::read(&dir.join("tasks"), files::tasks)?,
            cpus: files::read(&dir.join("cpus_list"), files::cpus_list)?,
        }))
    }
}

/// The ways of `cache` that the group at `dir` may fill.
pub(crate) fn ways(dir: &Path, cache: u32) -> io::Result<u64> {
    files::read(&dir.join("schemata"), |text| files::schemata(text, cache))
}
