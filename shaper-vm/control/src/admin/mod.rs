//! The socket at which a provider administers a running supervisor.
//!
//! A connection carries one request and its reply, each a line of JSON such as
//! `{"version":1,"body":{"remove":{"name":"alice"}}}`.

pub mod live;
mod server;

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

pub(crate) use self::server::{Change, ChangeQueue, Server};
use crate::{Report, run_dir};

/// No tenant's socket or region can have this name.
const SOCKET: &str = "admin.socket";
/// Rises when a message changes its meaning.
const VERSION: u32 = 1;
const MAX_REPLY: u64 = 1 << 20;
/// The longest that a change waits for the supervisor to take it up, which it does only while a shaper runs.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(30);
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a caller waits for any other reply. A drain's own timeout is added to it.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(180);
/// The longest drain.
pub const MAX_DRAIN: Duration = Duration::from_secs(24 * 3600);

/// What a provider asks for. Any may be refused, with the reason.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Asks for [`Reply::Status`].
    Status,
    /// Adds a live tenant.
    Add {
        /// Its name.
        name: String,
        /// What its `[tenant.NAME]` table would hold.
        settings: toml::Table,
    },
    /// Removes a live tenant.
    Remove {
        /// Its name.
        name: String,
    },
    /// Reads the file's tenants again.
    Reload,
    /// Lets running exchanges finish, and ends the supervisor. The reply comes when another could start.
    Drain {
        /// How long they have, in milliseconds.
        timeout_ms: u64,
    },
}

/// What a supervisor answers.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// Its state.
    Status(Box<Report>),
    /// The request was carried out, and this is what to tell the person who made it.
    Done(String),
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    body: T,
}

type Answer<T> = Result<T, String>;

/// Asks the supervisor whose run directory this is.
pub async fn ask(run_dir: &Path, request: &Request) -> Result<Reply> {
    let time_limit = match *request {
        Request::Status => STATUS_TIMEOUT,
        Request::Drain { timeout_ms } => CHANGE_TIMEOUT + Duration::from_millis(timeout_ms),
        _ => CHANGE_TIMEOUT,
    };
    exchange(run_dir, request, time_limit).await
}

async fn exchange<T: DeserializeOwned>(
    run_dir: &Path,
    request: &impl Serialize,
    time_limit: Duration,
) -> Result<T> {
    let path = run_dir.join(SOCKET);
    let mut stream = run_dir::connect(&path).await.map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => "run this as root, as the shaper's user, or in its `admin_group`",
            _ => "is `pacer shaper run` running, with this `run_dir`?",
        };
        anyhow::Error::from(error).context(format!("cannot reach {}; {fix}", path.display()))
    })?;
    let exchange = async {
        // A supervisor that refuses the caller closes early, but its reason can still be read.
        let _ = stream.write_all(&encode(request)).await;
        receive::<Answer<T>>(&mut stream, MAX_REPLY)
            .await
            .context("no answer from the supervisor; see its log")
    };
    let answer =
        timeout(time_limit, exchange).await.context("the supervisor does not answer; is it stopped?")?;
    answer?.map_err(anyhow::Error::msg)
}

fn encode(body: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(&Envelope { version: VERSION, body }).unwrap_or_default();
    line.push(b'\n');
    line
}

async fn receive<T: DeserializeOwned>(stream: &mut UnixStream, limit: u64) -> Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream.take(limit)).read_until(b'\n', &mut line).await?;
    if line.last() != Some(&b'\n') {
        ensure!((line.len() as u64) < limit, "the message is longer than the limit of {limit} bytes");
        bail!("the connection ended before the message did");
    }
    // The version comes first, since the body of another version may not parse.
    let Envelope::<serde_json::Value> { version, body } =
        serde_json::from_slice(&line).context("the message is not Pacer's")?;
    ensure!(
        version == VERSION,
        "the message has version {version}, not {VERSION}; use the `pacer` that runs the shaper"
    );
    decode(body)
}

fn decode<T: DeserializeOwned>(body: serde_json::Value) -> Result<T> {
    serde_json::from_value(body).context("the message is not one that this release knows")
}
