//! The supervisor's end. It answers even while no shaper runs, and no caller can hold it up.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{SendFlags, send};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::info;

use super::{Answer, MAX_DRAIN, QUEUE_PATIENCE, Reply, Request, SOCKET, encode, receive};
use crate::Report;
use crate::access::Access;
use crate::drain::Drain;
use crate::run_dir::{RunDir, Socket};

const MAX_REQUEST: u64 = 16 << 10;
const MAX_CALLERS: usize = 64;
/// How long a caller has to send its request, and to read the reply.
const CALLER_PATIENCE: Duration = Duration::from_secs(5);
/// How long a caller waits for new counters before it gets the last ones.
const FRESH_PATIENCE: Duration = Duration::from_secs(2);

/// A change, for the supervisor to make.
pub(crate) enum Order {
    Add(String, toml::Table),
    Remove(String),
    Reload,
}

/// Where the supervisor's account of a change goes.
pub(crate) type Receipt = oneshot::Sender<Result<String>>;

/// Where the supervisor collects changes. One that has waited too long is never made.
pub(crate) struct Desk(mpsc::Receiver<Change>);

pub(crate) struct Server {
    socket: Socket,
    callers: JoinSet<()>,
    shared: Shared,
}

#[derive(Clone)]
struct Shared {
    reports: watch::Receiver<Report>,
    /// Asks the supervisor for a new report.
    wanted: Arc<Notify>,
    changes: mpsc::Sender<Change>,
    drain: Drain,
    /// How the supervisor ended, once it has.
    ending: watch::Sender<Option<Result<String, String>>>,
}

struct Change {
    order: Order,
    taken: oneshot::Sender<()>,
    receipt: Receipt,
}

impl Desk {
    /// This is safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<(Order, Receipt)> {
        loop {
            let Change { order, taken, receipt } = self.0.recv().await?;
            if taken.send(()).is_ok() {
                return Some((order, receipt));
            }
        }
    }
}

impl Server {
    pub(crate) fn open(
        run_dir: &RunDir,
        group: Option<&str>,
        reports: watch::Receiver<Report>,
        wanted: Arc<Notify>,
        drain: Drain,
    ) -> Result<(Self, Desk)> {
        let socket =
            run_dir.listen(SOCKET, Access::look_up(None, group).context("`admin_group` is wrong")?)?;
        let (changes, desk) = mpsc::channel(MAX_CALLERS);
        let shared = Shared { reports, wanted, changes, drain, ending: watch::Sender::new(None) };
        Ok((Self { socket, callers: JoinSet::new(), shared }, Desk(desk)))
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
                self.callers.spawn(self.shared.clone().attend(stream));
                continue;
            };
            let line = encode(&Answer::Err(refusal.into()));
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
    async fn attend(self, mut stream: UnixStream) {
        let answer: Answer = self.answer(&mut stream).await.map_err(|error| format!("{error:#}"));
        // A caller that has gone, or does not read, gets no reply.
        let _ = timeout(CALLER_PATIENCE, stream.write_all(&encode(&answer))).await;
    }

    async fn answer(mut self, stream: &mut UnixStream) -> Result<Reply> {
        let request = timeout(CALLER_PATIENCE, receive(stream, MAX_REQUEST)).await;
        let request =
            request.ok().with_context(|| format!("no request came within {CALLER_PATIENCE:?}"))??;
        let order = match request {
            Request::Status => return Ok(Reply::Status(Box::new(self.report().await))),
            Request::Drain { timeout_ms } => {
                let patience = Duration::from_millis(timeout_ms);
                ensure!(patience <= MAX_DRAIN, "a drain's timeout is at most 24 hours");
                info!("user {} asks for a drain", stream.peer_cred()?.uid());
                self.drain.begin(patience);
                let ending = self.ending.subscribe().wait_for(Option::is_some).await?.clone();
                return ending.context("the drain did not end")?.map(Reply::Done).map_err(anyhow::Error::msg);
            }
            Request::Add { name, settings } => Order::Add(name, settings),
            Request::Remove { name } => Order::Remove(name),
            Request::Reload => Order::Reload,
        };
        let done = self.change(order).await?;
        info!("for user {}: {done}", stream.peer_cred()?.uid());
        Ok(Reply::Done(done))
    }

    async fn report(&mut self) -> Report {
        if self.reports.borrow_and_update().pid.is_some() {
            self.wanted.notify_one();
            let _ = timeout(FRESH_PATIENCE, self.reports.changed()).await;
        }
        self.reports.borrow().clone()
    }

    async fn change(&self, order: Order) -> Result<String> {
        let ((taken, is_taken), (receipt, outcome)) = (oneshot::channel(), oneshot::channel());
        let offer = async {
            self.changes.send(Change { order, taken, receipt }).await.ok()?;
            is_taken.await.ok()
        };
        tokio::select! {
            biased;
            Some(()) = offer, if !self.drain.has_begun() => {}
            _ = self.drain.begun() => bail!("the shaper is draining, so nothing has changed"),
            () = tokio::time::sleep(QUEUE_PATIENCE) => {
                bail!("no shaper was ready within {QUEUE_PATIENCE:?}, so nothing has changed; see its log")
            }
        }
        outcome.await.context("the supervisor ended meanwhile; see `pacer tenant list` when it is back")?
    }
}
