//! The directory that holds a supervisor's sockets and regions.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags, fchmod};
use rustix::process::geteuid;
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tokio::time::sleep;

use crate::access::Access;
use crate::socket_dir::SocketDir;

const BACKLOG: u32 = 16;
/// The wait after a failed `accept`, which would fail again at once if descriptors have run out.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A run directory, locked against other supervisors.
pub(crate) struct RunDir {
    path: PathBuf,
    lock: File,
    /// Where the tenants' sockets are, if not here.
    socket_dir: Option<Box<SocketDir>>,
}

impl RunDir {
    pub(crate) fn claim(path: &Path) -> Result<Self> {
        Self::claim_for(path, "run_dir")
    }

    /// Claims the directory that `setting` names.
    pub(crate) fn claim_for(path: &Path, setting: &str) -> Result<Self> {
        let shown = path.display();
        let lock = DirBuilder::new()
            .recursive(true)
            .mode(0o711)
            .create(path)
            .and_then(|()| File::open(path))
            .with_context(|| format!("cannot make the directory {shown}; choose another `{setting}`"))?;
        let found = lock.metadata()?;
        ensure!(
            found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0,
            "{shown} must belong to this user, and be writable by no other; choose another `{setting}`"
        );
        lock_directory(&lock, path, setting)?;
        Ok(Self { path: path.into(), lock, socket_dir: None })
    }

    pub(crate) fn with_socket_dir(self, path: Option<&Path>) -> Result<Self> {
        Ok(Self { socket_dir: path.map(SocketDir::claim).transpose()?.map(Box::new), ..self })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Where a tenant's guest joins.
    pub(crate) fn tenant_socket(&self, name: &str) -> PathBuf {
        match &self.socket_dir {
            Some(socket_dir) => socket_dir.socket(name),
            None => self.path.join(format!("{name}.sock")),
        }
    }

    /// Listens there.
    pub(crate) fn listen_for_tenant(&self, name: &str, access: Access) -> Result<Socket> {
        match &self.socket_dir {
            Some(socket_dir) => socket_dir.listen(name, access),
            None => self.listen(&format!("{name}.sock"), access),
        }
    }

    /// Listens on a socket that only this user and `access` can reach, in place of any that was left.
    pub(crate) fn listen(&self, name: &str, access: Access) -> Result<Socket> {
        let path = self.path.join(name);
        let listen = || {
            if fs::symlink_metadata(&path).is_ok_and(|found| found.file_type().is_socket()) {
                fs::remove_file(&path)?;
            }
            let socket = UnixSocket::new_stream()?;
            // Linux gives the file this mode, so there is no moment at which it has another.
            fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            socket.bind(ShortPath::new(&path)?.path.as_path())?;
            if access != Access::default() {
                // They may pass through the directory, though not list it.
                self.lock.set_permissions(PermissionsExt::from_mode(self.lock.metadata()?.mode() | 0o011))?;
                access.grant(&path)?;
            }
            socket.listen(BACKLOG)
        };
        let listener = listen().with_context(|| format!("cannot make the socket {}", path.display()))?;
        Ok(Socket { listener, access, entry: Entry(path) })
    }
}

/// Takes the lock that keeps other supervisors out of the directory that `setting` names.
pub(crate) fn lock_directory(lock: &File, directory: &Path, setting: &str) -> Result<()> {
    let shown = directory.display();
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("another `pacer shaper run` is using {shown}; stop it, or choose another `{setting}`")
        }
        outcome => outcome.map_err(io::Error::from).with_context(|| format!("cannot lock {shown}")),
    }
}

/// A name in the run directory, which is removed on drop.
pub(crate) struct Entry(pub(crate) PathBuf);

impl Drop for Entry {
    fn drop(&mut self) {
        // The next supervisor replaces whatever is left.
        let _ = fs::remove_file(&self.0);
    }
}

pub(crate) struct Socket {
    listener: UnixListener,
    pub(crate) access: Access,
    entry: Entry,
}

impl Socket {
    pub(crate) fn rename(&mut self, path: PathBuf) -> io::Result<()> {
        fs::rename(&self.entry.0, &path).map(|()| self.entry.0 = path)
    }

    pub(crate) async fn accept(&self) -> UnixStream {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}

pub(crate) async fn connect(path: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(ShortPath::new(path)?.path.as_path()).await
}

/// Another name for a file, which fits in the 107 bytes of a socket's address however deep the file lies.
struct ShortPath {
    path: PathBuf,
    _directory: std::os::fd::OwnedFd,
}

impl ShortPath {
    fn new(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        let directory = rustix::fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let path = Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name);
        Ok(Self { path, _directory: directory })
    }
}
