//! Status sockets. Each answers a connection with one JSON object, and reads nothing.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, process};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;

use super::Report;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPORT: u64 = 1 << 20;

/// This process's status socket, which is removed on drop.
pub(crate) struct StatusSocket {
    listener: UnixListener,
    path: PathBuf,
}

impl StatusSocket {
    pub(crate) fn bind(path: Option<PathBuf>) -> Result<Self> {
        let path = match path {
            Some(path) => path,
            None => directory()
                .context("cannot make a status socket; name one with --status")?
                .join(format!("{}.sock", process::id())),
        };
        remove_if_stale(&path);
        let listener = UnixListener::bind(&path).with_context(|| {
            format!("cannot make the status socket {}; name another with --status", path.display())
        })?;
        let socket = Self { listener, path };
        fs::set_permissions(&socket.path, Permissions::from_mode(0o600))?;
        Ok(socket)
    }

    /// Waits until this user or root asks: the counters depend on secrets.
    pub(crate) async fn request(&self) -> Request {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    if stream.peer_cred().is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid())) {
                        return Request(stream);
                    }
                }
                Err(_) => tokio::time::sleep(crate::net::ACCEPT_PAUSE).await,
            }
        }
    }
}

impl Drop for StatusSocket {
    fn drop(&mut self) {
        // A socket left behind is cleared by the next process that finds it.
        let _ = fs::remove_file(&self.path);
    }
}

/// Somebody who is waiting for a report.
pub(crate) struct Request(tokio::net::UnixStream);

impl Request {
    pub(crate) fn answer(mut self, report: impl Future<Output = Report> + Send + 'static) {
        tokio::spawn(async move { self.0.write_all(&serde_json::to_vec(&report.await)?).await });
    }
}

pub(super) fn query(path: &Path) -> Result<Report> {
    let ask = || -> Result<Report> {
        let stream = UnixStream::connect(path)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let mut text = String::new();
        stream.take(MAX_REPORT).read_to_string(&mut text).context("no answer; is the process stopped?")?;
        serde_json::from_str(&text).context("the answer is not a Pacer status")
    };
    ask().with_context(|| format!("cannot read the status at {}", path.display()))
}

/// The sockets of this user's running processes.
pub(super) fn all() -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory()?)? {
        let path = entry?.path();
        if is_socket(&path) && !remove_if_stale(&path) {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

/// The private directory that holds sockets by default.
fn directory() -> Result<PathBuf> {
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

fn is_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
}

/// Removes the socket of a process that was killed, and says whether it did.
fn remove_if_stale(path: &Path) -> bool {
    let refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    is_socket(path) && UnixStream::connect(path).is_err_and(refused) && fs::remove_file(path).is_ok()
}
