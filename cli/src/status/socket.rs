//! Status sockets. A connection sends one line, `status` or `reload`, and gets one JSON value.
//!
//! The counters depend on secrets, so no other user can connect.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, process};

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::warn;

use super::os::{Listener, Stream, connect, directory, is_socket, remove_if_stale};
use super::report::Report;
use crate::runtime::block_on;

const TIMEOUT: Duration = Duration::from_secs(5);
/// Thousands of keys take a while to read and to install.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(60);
/// The wait after a failed `accept`, which would otherwise spin when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_LINE: u64 = 64;
const MAX_REPORT: u64 = 1 << 20;

/// This process's status socket, which is removed on drop.
pub(crate) struct StatusSocket {
    requests: Receiver<StatusRequest>,
    /// Its acceptor and its path, unless there was no place for it.
    bound: Option<(JoinHandle<()>, PathBuf)>,
}

impl StatusSocket {
    /// Requests to reload go to `reloads`, if this process takes them. Without a `path`, it does without a socket if it must, as on
    /// a read-only file system.
    pub(crate) fn bind(path: Option<PathBuf>, reloads: Option<Sender<ReloadRequest>>) -> Result<Self> {
        let own_path = || Ok(directory()?.join(format!("{}.sock", process::id())));
        let bound = match path {
            Some(path) => {
                Some(listen(path).map_err(|error| anyhow!("{error:#}; name another with --status"))?)
            }
            None => (own_path().and_then(listen))
                .inspect_err(|error| {
                    warn!("`pacer status` cannot reach this process without --status: {error:#}")
                })
                .ok(),
        };
        let (sender, requests) = channel(1);
        let bound = bound.map(|(listener, path)| (tokio::spawn(accept(listener, sender, reloads)), path));
        Ok(Self { requests, bound })
    }

    /// Waits until somebody asks for a report. This is safe to cancel.
    pub(crate) async fn request(&mut self) -> Option<StatusRequest> {
        self.requests.recv().await
    }
}

fn listen(path: PathBuf) -> Result<(Listener, PathBuf)> {
    // A process that was just killed holds its socket for a moment longer.
    for _ in 0..50 {
        remove_if_stale(&path);
        if !path.exists() {
            break;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    let listener =
        Listener::bind(&path).with_context(|| format!("cannot make the status socket {}", path.display()))?;
    Ok((listener, path))
}

async fn accept(
    mut listener: Listener,
    requests: Sender<StatusRequest>,
    reloads: Option<Sender<ReloadRequest>>,
) {
    loop {
        match listener.accept().await {
            Ok(stream) => _ = tokio::spawn(dispatch(stream, requests.clone(), reloads.clone())),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn dispatch(
    mut stream: Stream,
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

async fn send(mut stream: Stream, answer: impl Serialize) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(&answer)?).await
}

impl Drop for StatusSocket {
    fn drop(&mut self) {
        if let Some((acceptor, path)) = &self.bound {
            acceptor.abort();
            // A socket left behind is cleared by the next process that finds it.
            let _ = fs::remove_file(path);
        }
    }
}

/// A connection that waits for a report.
pub(crate) struct StatusRequest(Stream);

impl StatusRequest {
    pub(crate) fn answer(self, report: impl Future<Output = Report> + Send + 'static) {
        tokio::spawn(async move { send(self.0, report.await).await });
    }
}

/// A connection that waits for the outcome of a reload.
pub(crate) struct ReloadRequest(Stream);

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
    const SILENT: &str = "no answer; is the process stopped?";
    let exchange = async {
        let (mut stream, mut text) = (connect(path).await?, String::new());
        stream.write_all(line.as_bytes()).await?;
        stream.take(MAX_REPORT).read_to_string(&mut text).await.context(SILENT)?;
        Ok(text)
    };
    let text = block_on(async { timeout(time_limit, exchange).await.context(SILENT)? })?;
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
