//! The hosted shaper as a child of `serve`, so that the two share a region and nothing else.
//!
//! The child's standard input is a socket to the parent. Over it go a [`Launch`], the child's
//! verdict and its attachment, and then any number of status requests. The child exits when that
//! socket closes, which the kernel sees to however the parent ends.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use pacer_hosted::{Attachment, Status};
use pacer_user::ShaperConfig;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;

pub(crate) const SUBCOMMAND: &str = "hosted-shaper";

/// The shaper of a `serve` that was just killed holds its port for a moment longer.
const BIND_PATIENCE: Duration = Duration::from_secs(1);
const START_TIMEOUT: Duration = Duration::from_secs(20);
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Launch {
    listen: SocketAddr,
    config: ShaperConfig,
}

/// A running child. It stops when this is dropped.
pub(crate) struct ShaperProcess {
    child: Child,
    /// The socket, and the number of the last request, by which late answers are told from its own.
    control: Arc<Mutex<(UnixStream, u64)>>,
}

impl ShaperProcess {
    pub(crate) async fn spawn(listen: SocketAddr, config: &ShaperConfig) -> Result<(Self, Attachment)> {
        let (control, theirs) = UnixStream::pair()?;
        // This path still names the running program after an upgrade has replaced its file.
        let child = Command::new("/proc/self/exe")
            .arg0("pacer")
            .arg(SUBCOMMAND)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            // Ctrl-C should reach only the parent, so that the child lives to close its tunnels.
            .process_group(0)
            .spawn()
            .context("cannot start the shaper's process")?;
        let launch = Launch { listen, config: config.clone() };
        spawn_blocking(move || {
            control.set_read_timeout(Some(START_TIMEOUT))?;
            send(&control, &launch)?;
            let verdict: Result<(), String> = receive(&control).context("the shaper did not start")?;
            verdict.map_err(|message| anyhow!(message))?;
            let attachment = Attachment::receive(&control)?;
            control.set_read_timeout(Some(STATUS_TIMEOUT))?;
            Ok((Self { child, control: Arc::new(Mutex::new((control, 0))) }, attachment))
        })
        .await?
    }

    pub(crate) fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    /// Asks for the child's status. The answer is `None` if it is stopped or gone.
    pub(crate) fn status(&self) -> impl Future<Output = Option<Status>> + use<> {
        let control = Arc::clone(&self.control);
        let answer = spawn_blocking(move || {
            let (socket, request) = &mut *control.lock().ok()?;
            *request += 1;
            send(socket, request).ok()?;
            loop {
                let (answered, status): (u64, Status) = receive(socket).ok()?;
                if answered == *request {
                    return Some(status);
                }
            }
        });
        async { answer.await.ok().flatten() }
    }

    pub(crate) async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }
}

/// The child's whole life.
pub(crate) fn child() -> Result<()> {
    rustix::thread::set_name(c"pacer-shaper")?;
    let control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Launch { listen, config } = receive(&control).context("only `pacer serve` runs this command")?;
    let started = bind(listen)
        .with_context(|| format!("cannot listen on UDP {listen}"))
        .and_then(|socket| config.start(socket).context("cannot start the shaper"));
    send(&control, &started.as_ref().map(|_| ()).map_err(|error| format!("{error:#}")))?;
    // The parent reports a failure.
    let Ok((shaper, attachment)) = started else { return Ok(()) };
    attachment.send(&control)?;
    while let Ok(request) = receive::<u64>(&control) {
        if send(&control, &(request, shaper.status())).is_err() {
            break;
        }
    }
    Ok(())
}

fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let deadline = Instant::now() + BIND_PATIENCE;
    loop {
        match UdpSocket::bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                sleep(BIND_PATIENCE / 50);
            }
            result => return result,
        }
    }
}

/// A message is a length and JSON, so that no read runs on into the descriptors that follow it.
fn send(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = u16::try_from(body.len())?.to_le_bytes();
    Ok(socket.write_all(&[&length[..], &body].concat())?)
}

fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> Result<T> {
    let mut length = [0; 2];
    socket.read_exact(&mut length)?;
    let mut body = vec![0; u16::from_le_bytes(length).into()];
    socket.read_exact(&mut body)?;
    Ok(serde_json::from_slice(&body)?)
}
