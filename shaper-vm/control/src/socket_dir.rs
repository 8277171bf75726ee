//! `socket_dir`, in which each tenant's socket has a directory to itself, for a container to mount.
//!
//! A mount holds on to the directory and not to its name. So a tenant's directory outlasts the supervisor and even the
//! tenant, and a container that has it finds the socket again whenever the tenant is served.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::access::Access;
use crate::run_dir::{RunDir, Socket};

const SOCKET: &str = "shaper.sock";
/// Where a socket is made. No tenant can have this name.
const STAGING: &str = "new.socket";
/// Beyond so many directories, those without a socket are removed: first of the largest family, and first those that have been
/// unchanged for longest. A family is the names that differ only after their last dash, as a Kubernetes namespace's do.
const MAX_DIRECTORIES: usize = 1024;

pub(crate) struct SocketDir(RunDir);

impl SocketDir {
    pub(crate) fn claim(path: &Path) -> Result<Self> {
        let claimed = Self(RunDir::claim_for(path, "socket_dir")?);
        // A supervisor that was killed left its sockets.
        for directory in claimed.directories().with_context(|| format!("cannot read {}", path.display()))? {
            let _ = fs::remove_file(directory.join(SOCKET));
        }
        Ok(claimed)
    }

    pub(crate) fn socket(&self, tenant: &str) -> PathBuf {
        self.0.path().join(tenant).join(SOCKET)
    }

    /// A container's root can write in the directory that it mounts. So the socket gets its rights outside that, and
    /// is then moved in, which follows no link.
    pub(crate) fn listen(&self, tenant: &str, access: Access) -> Result<Socket> {
        let (directory, mut socket) = (self.0.path().join(tenant), self.0.listen(STAGING, access)?);
        let mut place = || {
            match fs::create_dir(&directory) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => made?,
            }
            fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
            // The kubelet makes a directory here for a pod whose `subPath` names the socket.
            if self.socket(tenant).symlink_metadata().is_ok_and(|found| found.is_dir()) {
                fs::remove_dir_all(self.socket(tenant))?;
            }
            socket.rename(self.socket(tenant))?;
            self.prune()
        };
        place().with_context(|| format!("cannot make the socket {}", self.socket(tenant).display()))?;
        Ok(socket)
    }

    fn prune(&self) -> io::Result<()> {
        let mut directories = self.directories()?;
        let excess = directories.len().saturating_sub(MAX_DIRECTORIES);
        if excess > 0 {
            let family = |path: &PathBuf| Some(path.file_name()?.to_str()?.rsplit_once('-')?.0.to_owned());
            let mut sizes = HashMap::<_, usize>::new();
            directories.iter().for_each(|path| *sizes.entry(family(path)).or_default() += 1);
            directories.sort_by_cached_key(|path| {
                (Reverse(sizes[&family(path)]), path.metadata().and_then(|found| found.modified()).ok())
            });
            // Whatever a container has left in one must not save it, or other tenants' would go in its place.
            directories.retain(|path| {
                !path.join(SOCKET).symlink_metadata().is_ok_and(|it| it.file_type().is_socket())
            });
            directories.iter().filter(|path| fs::remove_dir_all(path).is_ok()).take(excess).for_each(drop);
        }
        Ok(())
    }

    fn directories(&self) -> io::Result<Vec<PathBuf>> {
        let mut directories = Vec::new();
        for entry in fs::read_dir(self.0.path())? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                directories.push(entry.path());
            }
        }
        Ok(directories)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::{MetadataExt, symlink};
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    fn claim(home: &tempfile::TempDir) -> SocketDir {
        SocketDir::claim(&home.path().join("sockets")).unwrap()
    }

    #[tokio::test]
    async fn a_directory_outlasts_its_socket_and_its_supervisor() {
        let home = tempfile::tempdir().unwrap();
        drop(claim(&home).listen("a", Access::default()).unwrap());
        let mounted = File::open(home.path().join("sockets/a")).unwrap();
        let sockets = claim(&home);
        assert!(!sockets.socket("a").exists());
        let _socket = sockets.listen("a", Access::default()).unwrap();
        let (then, now) = (mounted.metadata().unwrap(), home.path().join("sockets/a").metadata().unwrap());
        assert_eq!((then.ino(), now.mode() & 0o777), (now.ino(), 0o755));
        crate::run_dir::connect(&sockets.socket("a")).await.unwrap();
    }

    #[tokio::test]
    async fn a_link_in_place_of_the_socket_is_replaced_and_not_followed() {
        let home = tempfile::tempdir().unwrap();
        let (sockets, target) = (claim(&home), home.path().join("target"));
        fs::write(&target, "kept").unwrap();
        let mode = target.metadata().unwrap().mode();
        drop(sockets.listen("a", Access::default()).unwrap());
        symlink(&target, sockets.socket("a")).unwrap();
        let _socket = sockets.listen("a", Access::default()).unwrap();
        assert!(sockets.socket("a").symlink_metadata().unwrap().file_type().is_socket());
        assert_eq!(target.metadata().unwrap().mode(), mode);
    }

    #[tokio::test]
    async fn a_directory_in_place_of_the_socket_is_replaced() {
        let home = tempfile::tempdir().unwrap();
        let sockets = claim(&home);
        fs::create_dir_all(sockets.socket("a").join("left")).unwrap();
        let _socket = sockets.listen("a", Access::default()).unwrap();
        crate::run_dir::connect(&sockets.socket("a")).await.unwrap();
    }

    #[tokio::test]
    async fn only_the_longest_unused_directories_are_removed_whatever_they_hold() {
        let home = tempfile::tempdir().unwrap();
        let sockets = claim(&home);
        let _oldest = sockets.listen("0", Access::default()).unwrap();
        let directory = |index: usize| sockets.0.path().join(index.to_string());
        for index in 0..MAX_DIRECTORIES {
            fs::create_dir_all(directory(index).join("left")).unwrap();
            let time = UNIX_EPOCH + Duration::from_secs(index as u64);
            File::open(directory(index)).unwrap().set_modified(time).unwrap();
        }
        let quiet_neighbour = sockets.0.path().join("other-0");
        fs::rename(directory(1), &quiet_neighbour).unwrap();
        let _newest = sockets.listen("new", Access::default()).unwrap();
        assert_eq!([0, 2, 3].map(|index| directory(index).exists()), [true, false, true]);
        assert!(quiet_neighbour.exists());
    }
}
