//! The supervisor's end. It answers even while no shaper runs, and no caller can block it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{SendFlags, send};
use serde::Deserialize;
use serde_json::{Value, to_value};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::info;

use super::live::{self, Refusal, Tables};
use super::{Answer, MAX_DRAIN, QUEUE_TIMEOUT, Reply, Request, SOCKET, decode, encode, receive};
use crate::Report;
use crate::access::Access;
use crate::drain::Drain;
use crate::run_dir::{RunDir, Socket};

const MAX_REQUEST: u64 = 16 << 10;
const MAX_CALLERS: usize = 64;
/// How long a caller has to send its request, and to read the reply.
const CALLER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a caller waits for new counters before it gets the last ones.
const FRESH_TIMEOUT: Duration = Duration::from_secs(2);

/// A change, for the supervisor to make.
pub(crate) enum Change {
    Add(String, toml::Table),
    Put(String, toml::Table),
    Remove(String),
    Reload,
}

/// Where the supervisor sends the outcome of a change.
pub(crate) type OutcomeSender = oneshot::Sender<Result<String>>;

/// The changes that wait for the supervisor. One whose caller has timed out is skipped.
pub(crate) struct ChangeQueue(mpsc::Receiver<QueuedChange>);

pub(crate) struct Server {
    socket: Socket,
    callers: JoinSet<()>,
    shared: Shared,
}

#[derive(Clone)]
struct Shared {
    reports: watch::Receiver<Report>,
    live_tenants: watch::Receiver<Tables>,
    /// Asks the supervisor for a new report.
    report_wanted: Arc<Notify>,
    changes: mpsc::Sender<QueuedChange>,
    drain: Drain,
    /// How the supervisor ended, once it has.
    ending: watch::Sender<Option<Result<String, String>>>,
}

struct QueuedChange {
    change: Change,
    taken: oneshot::Sender<()>,
    reply_to: OutcomeSender,
}

impl ChangeQueue {
    /// This is safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<(Change, OutcomeSender)> {
        loop {
            let QueuedChange { change, taken, reply_to } = self.0.recv().await?;
            if taken.send(()).is_ok() {
                return Some((change, reply_to));
            }
        }
    }
}

impl Server {
    pub(crate) fn open(
        run_dir: &RunDir,
        group: Option<&str>,
        reports: watch::Receiver<Report>,
        live_tenants: watch::Receiver<Tables>,
        report_wanted: Arc<Notify>,
        drain: Drain,
    ) -> Result<(Self, ChangeQueue)> {
        let socket =
            run_dir.listen(SOCKET, Access::look_up(None, group).context("`admin_group` is wrong")?)?;
        let (changes, change_queue) = mpsc::channel(MAX_CALLERS);
        let shared =
            Shared { reports, live_tenants, report_wanted, changes, drain, ending: watch::Sender::new(None) };
        Ok((Self { socket, callers: JoinSet::new(), shared }, ChangeQueue(change_queue)))
    }

    pub(crate) async fn serve(&mut self) -> Infallible {
        loop {
            let stream = self.socket.accept().await;
            while self.callers.try_join_next().is_some() {}
            let refusal = if !self.socket.access.admits(&stream) {
                "permission denied: only root, the shaper's user and its `admin_group` may administer it"
            } else if self.callers.len() == MAX_CALLERS {
                "the supervisor has too many callers; try again"
            } else {
                self.callers.spawn(self.shared.clone().handle(stream));
                continue;
            };
            let line = encode(&Answer::<()>::Err(refusal.into()));
            let _ = send(&stream, &line, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Gives up the socket and the run directory, and then tells those who wait for a drain how it ended.
    pub(crate) async fn close(self, run_dir: RunDir, ending: Result<String, String>) {
        drop((self.socket, run_dir));
        self.shared.ending.send_replace(Some(ending));
        let _ = timeout(Duration::from_secs(1), self.callers.join_all()).await;
    }
}

impl Shared {
    async fn handle(self, mut stream: UnixStream) {
        let answer: Answer<_> = self.answer(&mut stream).await.map_err(|error| format!("{error:#}"));
        // A caller that has gone, or does not read, gets no reply.
        let _ = timeout(CALLER_TIMEOUT, stream.write_all(&encode(&answer))).await;
    }

    async fn answer(self, stream: &mut UnixStream) -> Result<Value> {
        let request = timeout(CALLER_TIMEOUT, receive(stream, MAX_REQUEST)).await;
        let request: Value =
            request.ok().with_context(|| format!("no request came within {CALLER_TIMEOUT:?}"))??;
        Ok(match live::Request::deserialize(&request) {
            Ok(live::Request::List) => to_value(&*self.live_tenants.borrow())?,
            Ok(live::Request::Put { name, settings }) => {
                match self.change_for(stream, Change::Put(name, settings)).await {
                    Ok(_) => to_value(Ok::<(), Refusal>(()))?,
                    Err(error) => to_value(Err::<(), Refusal>(error.downcast()?))?,
                }
            }
            Err(_) => to_value(self.reply(stream, decode(request)?).await?)?,
        })
    }

    async fn reply(mut self, stream: &UnixStream, request: Request) -> Result<Reply> {
        let change = match request {
            Request::Status => return Ok(Reply::Status(Box::new(self.report().await))),
            Request::Drain { timeout_ms } => {
                let time_limit = Duration::from_millis(timeout_ms);
                ensure!(time_limit <= MAX_DRAIN, "a drain's timeout is at most 24 hours");
                info!("user {} asks for a drain", stream.peer_cred()?.uid());
                self.drain.begin(time_limit);
                let ending = self.ending.subscribe().wait_for(Option::is_some).await?.clone();
                return ending.context("the drain did not end")?.map(Reply::Done).map_err(anyhow::Error::msg);
            }
            Request::Add { name, settings } => Change::Add(name, settings),
            Request::Remove { name } => Change::Remove(name),
            Request::Reload => Change::Reload,
        };
        self.change_for(stream, change).await.map(Reply::Done)
    }

    async fn change_for(&self, caller: &UnixStream, change: Change) -> Result<String> {
        let done = self.change(change).await?;
        info!("for user {}: {done}", caller.peer_cred()?.uid());
        Ok(done)
    }

    async fn report(&mut self) -> Report {
        if self.reports.borrow_and_update().pid.is_some() {
            self.report_wanted.notify_one();
            let _ = timeout(FRESH_TIMEOUT, self.reports.changed()).await;
        }
        self.reports.borrow().clone()
    }

    async fn change(&self, change: Change) -> Result<String> {
        let ((taken, is_taken), (reply_to, outcome)) = (oneshot::channel(), oneshot::channel());
        let enqueue = async {
            self.changes.send(QueuedChange { change, taken, reply_to }).await.ok()?;
            is_taken.await.ok()
        };
        tokio::select! {
            biased;
            Some(()) = enqueue, if !self.drain.has_begun() => {}
            _ = self.drain.begun() => bail!("the shaper is draining, so nothing has changed"),
            () = tokio::time::sleep(QUEUE_TIMEOUT) => {
                bail!("no shaper was ready within {QUEUE_TIMEOUT:?}, so nothing has changed; see its log")
            }
        }
        outcome.await.context("the supervisor ended meanwhile; see `pacer tenant list` when it is back")?
    }
}
