//! What `/sys/devices/system/cpu` says of one core.

use std::path::{Path, PathBuf};
use std::{fs, io};

pub(super) struct Sysfs {
    root: PathBuf,
    core: PathBuf,
}

impl Sysfs {
    pub(super) fn system(core: usize) -> Self {
        Self::at("/sys/devices/system/cpu".as_ref(), core)
    }

    fn at(root: &Path, core: usize) -> Self {
        Self { root: root.into(), core: root.join(format!("cpu{core}")) }
    }

    /// Whether another online hardware thread shares the core.
    pub(super) fn has_siblings(&self) -> io::Result<bool> {
        Ok(self.siblings()?.contains([',', '-']))
    }

    fn siblings(&self) -> io::Result<String> {
        read(&self.core.join("topology/thread_siblings_list"))
    }

    /// Whether the kernel lists an L2 cache that more than the core's siblings use.
    pub(super) fn shares_l2(&self) -> bool {
        let mut l2 = self.caches().filter(|cache| read(&cache.join("level")).is_ok_and(|level| level == "2"));
        l2.any(|cache| read(&cache.join("shared_cpu_list")).ok() != self.siblings().ok())
    }

    fn caches(&self) -> impl Iterator<Item = PathBuf> {
        (0..).map(|index| self.core.join(format!("cache/index{index}"))).take_while(|cache| cache.exists())
    }

    /// Whether the kernel issues IBPB between processes, always or for those that ask.
    pub(super) fn has_ibpb(&self) -> io::Result<bool> {
        let mitigations = read(&self.root.join("vulnerabilities/spectre_v2"))?;
        Ok(["IBPB: conditional", "IBPB: always-on"].iter().any(|mode| mitigations.contains(mode)))
    }

    /// The bytes of data that the first two levels of cache hold together.
    pub(super) fn private_cache_size(&self) -> io::Result<usize> {
        let mut total = 0;
        for cache in self.caches() {
            if matches!(&*read(&cache.join("level"))?, "1" | "2")
                && read(&cache.join("type"))? != "Instruction"
            {
                let path = cache.join("size");
                let kib = read(&path)?.strip_suffix('K').and_then(|kib| kib.parse::<u16>().ok());
                let kib = kib
                    .ok_or_else(|| io::Error::other(format!("{} is no size below 64 MiB", path.display())))?;
                total += 1024 * usize::from(kib);
            }
        }
        if total == 0 {
            return Err(io::Error::other(format!("{} lists no cache", self.core.display())));
        }
        Ok(total)
    }
}

fn read(path: &Path) -> io::Result<String> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(text.trim().into()),
        Err(error) => Err(io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use tempfile::TempDir;

    use super::*;

    /// Core 0 of a machine that has only these files.
    pub(in crate::isolation) fn machine(files: &[(impl AsRef<Path>, &str)]) -> (TempDir, Sysfs) {
        let root = TempDir::new().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let sysfs = Sysfs::at(root.path(), 0);
        (root, sysfs)
    }

    fn size(caches: &[[&str; 3]]) -> io::Result<usize> {
        let files = caches.iter().enumerate().flat_map(|(index, &values)| {
            ["level", "type", "size"]
                .map(|name| format!("cpu0/cache/index{index}/{name}"))
                .into_iter()
                .zip(values)
        });
        machine(&files.collect::<Vec<_>>()).1.private_cache_size()
    }

    #[test]
    fn the_private_caches_are_the_first_two_levels_of_data() {
        let caches = [
            ["1", "Data", "48K"],
            ["1", "Instruction", "32K"],
            ["2", "Unified", "1024K"],
            ["3", "Unified", "266240K"],
        ];
        assert_eq!(size(&caches).unwrap(), 1072 * 1024);
        assert!(size(&[]).unwrap_err().to_string().contains("lists no cache"));
        assert!(size(&[["2", "Unified", "large"]]).unwrap_err().to_string().contains("index0/size"));
    }
}
