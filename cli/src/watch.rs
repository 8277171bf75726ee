//! Noticing that files have changed.
//!
//! It polls what the paths lead to. A kubelet replaces a link far above them, which inotify on a path would not see.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Between two looks.
pub(crate) const PERIOD: Duration = Duration::from_millis(500);

/// Each path, with the file that it leads to, that file's size, and the time of its last change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Versions(Vec<(PathBuf, Option<Version>)>);

type Version = (u64, u64, u64, i64, i64);

impl Versions {
    pub(crate) fn of(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let version = |path: &Path| {
            path.metadata().ok().map(|it| (it.dev(), it.ino(), it.size(), it.ctime(), it.ctime_nsec()))
        };
        Self(
            paths
                .into_iter()
                .map(|path| (version(&path), path))
                .map(|(version, path)| (path, version))
                .collect(),
        )
    }
}

/// Decides when files are read again.
pub(crate) struct Watch {
    /// What they were just before they were last read, well or badly.
    read: Versions,
    seen: Versions,
}

impl Watch {
    pub(crate) fn new(versions: Versions) -> Self {
        Self { read: versions.clone(), seen: versions }
    }

    /// Whether to read the files now: they have changed, but not since the last look, so their writer seems to have finished.
    pub(crate) fn look(&mut self, now: Versions) -> bool {
        let is_due = now != self.read && now == self.seen;
        if is_due {
            self.read.clone_from(&now);
        }
        self.seen = now;
        is_due
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_kubelets_swap_is_read_once_and_a_file_that_is_being_written_is_left_alone() {
        let volume = tempfile::tempdir().unwrap();
        let path = |name: &str| volume.path().join(name);
        let project = |version| {
            fs::create_dir(path(version)).unwrap();
            fs::write(path(version).join("revoked"), "bob\n").unwrap();
            symlink(version, path("..data_tmp")).unwrap();
            fs::rename(path("..data_tmp"), path("..data")).unwrap();
        };
        project("..1");
        symlink("..data/revoked", path("revoked")).unwrap();
        let versions = || Versions::of([path("revoked")]);
        let mut watch = Watch::new(versions());
        assert!(!watch.look(versions()));

        project("..2");
        assert_eq!([(); 3].map(|()| watch.look(versions())), [false, true, false]);
        for text in ["", "al", "alice\n"] {
            fs::write(path("revoked"), text).unwrap();
            assert!(!watch.look(versions()));
        }
        assert!(watch.look(versions()));
    }
}
