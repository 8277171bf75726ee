//! Status sockets. A connection sends one line, `status` or `reload`, and gets one JSON value.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, process};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::report::Report;

const TIMEOUT: Duration = Duration::from_secs(5);
/// Thousands of keys take a while to read and to install.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(60);
/// The wait after a failed `accept`, which would otherwise spin when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_LINE: u64 = 64;
const MAX_REPORT: u64 = 1 << 20;

/// This process's status socket, which is removed on drop.
pub(crate) struct StatusSocket {
    acceptor: JoinHandle<()>,
    requests: Receiver<StatusRequest>,
    path: PathBuf,
}

impl StatusSocket {
    /// Requests to reload go to `reloads`, if this process takes them.
    pub(crate) fn bind(path: Option<PathBuf>, reloads: Option<Sender<ReloadRequest>>) -> Result<Self> {
        let path = match path {
            Some(path) => path,
            None => directory()
                .context("cannot make a status socket; name one with --status")?
                .join(format!("{}.sock", process::id())),
        };
        // A process that was just killed holds its socket for a moment longer.
        for _ in 0..50 {
            remove_if_stale(&path);
            if !path.exists() {
                break;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        let listener = UnixListener::bind(&path).with_context(|| {
            format!("cannot make the status socket {}; name another with --status", path.display())
        })?;
        let (sender, requests) = channel(1);
        let socket = Self { acceptor: tokio::spawn(accept(listener, sender, reloads)), requests, path };
        fs::set_permissions(&socket.path, Permissions::from_mode(0o600))?;
        Ok(socket)
    }

    /// Waits until somebody asks for a report. This is safe to cancel.
    pub(crate) async fn request(&mut self) -> Option<StatusRequest> {
        self.requests.recv().await
    }
}

/// Accepts only this user and root: the counters depend on secrets.
async fn accept(
    listener: UnixListener,
    requests: Sender<StatusRequest>,
    reloads: Option<Sender<ReloadRequest>>,
) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                if stream.peer_cred().is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid())) {
                    tokio::spawn(dispatch(stream, requests.clone(), reloads.clone()));
                }
            }
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn dispatch(
    mut stream: tokio::net::UnixStream,
    requests: Sender<StatusRequest>,
    reloads: Option<Sender<ReloadRequest>>,
) -> Option<()> {
    let mut line = String::new();
    timeout(TIMEOUT, BufReader::new((&mut stream).take(MAX_LINE)).read_line(&mut line)).await.ok()?.ok()?;
    match (line.trim_end(), reloads) {
        ("status", _) => requests.send(StatusRequest(stream)).await.ok(),
        ("reload", Some(reloads)) => reloads.send(ReloadRequest(stream)).await.ok(),
        ("reload", None) => send(stream, ReloadReply::Never).await.ok(),
        _ => None,
    }
}

async fn send(mut stream: tokio::net::UnixStream, answer: impl Serialize) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(&answer)?).await
}

impl Drop for StatusSocket {
    fn drop(&mut self) {
        self.acceptor.abort();
        // A socket left behind is cleared by the next process that finds it.
        let _ = fs::remove_file(&self.path);
    }
}

/// A connection that waits for a report.
pub(crate) struct StatusRequest(tokio::net::UnixStream);

impl StatusRequest {
    pub(crate) fn answer(self, report: impl Future<Output = Report> + Send + 'static) {
        tokio::spawn(async move { send(self.0, report.await).await });
    }
}

/// A connection that waits for the outcome of a reload.
pub(crate) struct ReloadRequest(tokio::net::UnixStream);

impl ReloadRequest {
    pub(crate) fn answer(self, outcome: &Result<String, String>) {
        tokio::spawn(send(self.0, outcome.clone().map_or_else(ReloadReply::Failed, ReloadReply::Done)));
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ReloadReply {
    Done(String),
    Failed(String),
    /// The process is a `connect`, which has nothing to reload.
    Never,
}

pub(super) fn query(path: &Path) -> Result<Report> {
    ask(path, "status\n", TIMEOUT).with_context(|| format!("cannot read the status at {}", path.display()))
}

pub(super) fn reload(path: &Path) -> Result<ReloadReply> {
    ask(path, "reload\n", RELOAD_TIMEOUT)
}

fn ask<T: DeserializeOwned>(path: &Path, line: &str, time_limit: Duration) -> Result<T> {
    let mut stream = UnixStream::connect(path)?;
    stream.set_read_timeout(Some(time_limit))?;
    stream.write_all(line.as_bytes())?;
    let mut text = String::new();
    stream.take(MAX_REPORT).read_to_string(&mut text).context("no answer; is the process stopped?")?;
    serde_json::from_str(&text).context("the answer is not Pacer's")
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
