//! A status socket on Linux and macOS: a Unix socket with mode 600.

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;
use tokio::net::UnixListener;

pub(super) type Stream = tokio::net::UnixStream;

pub(super) struct Listener(UnixListener);

impl Listener {
    pub(super) fn bind(path: &Path) -> io::Result<Self> {
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(Self(listener))
    }

    /// Accepts only this user and root.
    pub(super) async fn accept(&mut self) -> io::Result<Stream> {
        loop {
            let (stream, _) = self.0.accept().await?;
            if stream.peer_cred().is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid())) {
                return Ok(stream);
            }
        }
    }
}

pub(super) async fn connect(path: &Path) -> io::Result<Stream> {
    Stream::connect(path).await
}

/// The private directory that holds sockets by default.
pub(super) fn directory() -> Result<PathBuf> {
    let uid = geteuid().as_raw();
    // After `su` or `sudo -E` the variable names another user's directory.
    let runtime = env::var_os("XDG_RUNTIME_DIR")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute() && fs::metadata(path).is_ok_and(|found| found.uid() == uid));
    let path = runtime.map_or_else(|| format!("/tmp/pacer-{uid}").into(), |runtime| runtime.join("pacer"));
    let found = match DirBuilder::new().mode(0o700).create(&path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => fs::symlink_metadata(&path),
    }
    .with_context(|| format!("cannot create {}", path.display()))?;
    ensure!(
        found.is_dir() && found.uid() == uid && found.mode() & 0o077 == 0,
        "{} must be a directory of your own with mode 0700",
        path.display()
    );
    Ok(path)
}

pub(super) fn is_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
}

/// Removes the socket of a process that was killed, and says whether it did.
pub(super) fn remove_if_stale(path: &Path) -> bool {
    let refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    is_socket(path) && UnixStream::connect(path).is_err_and(refused) && fs::remove_file(path).is_ok()
}
