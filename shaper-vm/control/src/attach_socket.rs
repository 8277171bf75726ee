//! A tenant's socket, from which its guest receives an [`Attachment`].
//!
//! The guest sends nothing, and keeps the connection for as long as it uses the region. The supervisor
//! closes it when the attachment is no longer valid.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pacer_hosted::Attachment;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tracing::warn;

use crate::access::Access;
use crate::run_dir::{self, RunDir, Socket};

/// The least time between two connections, so that no tenant can keep the supervisor busy or fill its log.
const CONNECTION_INTERVAL: Duration = Duration::from_millis(100);

type Offer = Option<Arc<Attachment>>;

/// The supervisor's end.
pub(crate) struct AttachSocket {
    offer: watch::Sender<Offer>,
    task: JoinHandle<()>,
}

impl AttachSocket {
    pub(crate) fn open(run_dir: &RunDir, name: &str, access: Access) -> Result<Self> {
        let socket = run_dir.listen_for_tenant(name, access)?;
        let (offer, offers) = watch::channel(None);
        Ok(Self { offer, task: tokio::spawn(serve(socket, name.to_owned(), offers)) })
    }

    /// Disconnects the present guest, and sends this to the next. With `None`, connections wait in the backlog.
    pub(crate) fn offer(&self, attachment: Option<Attachment>) {
        self.offer.send_replace(attachment.map(Arc::new));
    }

    /// Returns once the socket is gone.
    pub(crate) async fn close(self) {
        self.task.abort();
        // The only outcome is the cancellation.
        let _ = self.task.await;
    }
}

async fn serve(socket: Socket, name: String, mut offers: watch::Receiver<Offer>) {
    loop {
        let offer = offers.borrow_and_update().clone();
        tokio::select! {
            biased;
            changed = offers.changed() => if changed.is_err() { return },
            () = admit(&socket, &name, offer) => {}
        }
    }
}

/// Admits one guest at a time: two would corrupt each other's rings.
async fn admit(socket: &Socket, name: &str, offer: Offer) {
    let Some(attachment) = offer else { return std::future::pending().await };
    let mut guest: Option<UnixStream> = None;
    loop {
        let peer = socket.accept().await;
        if !socket.access.admits(&peer) {
            warn!("a process that is not of tenant {name}'s `user` or `group` was turned away");
        } else if guest.as_ref().is_some_and(is_connected) {
            warn!("tenant {name} has a guest already, so another was turned away");
        } else if attachment.send(&peer).is_ok() {
            guest = Some(peer);
        }
        sleep(CONNECTION_INTERVAL).await;
    }
}

fn is_connected(guest: &UnixStream) -> bool {
    matches!(recv(guest, &mut [0], RecvFlags::DONTWAIT), Err(Errno::AGAIN))
}

/// A guest's connection to its tenant's socket. No other guest can attach while it is open.
pub struct Tenancy(UnixStream);

impl Tenancy {
    /// Waits until the attachment is no longer valid. This is safe to cancel.
    pub async fn ended(&mut self) {
        // Nothing more is ever sent, so any outcome is the end.
        let _ = self.0.read_u8().await;
    }
}

/// Joins a provider's shaper at a tenant's socket, and waits for it if it is starting.
pub async fn join(socket: &Path) -> Result<(Tenancy, Attachment)> {
    let shown = socket.display();
    let stream = run_dir::connect(socket).await.map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => "run this as the tenant's `user`, or in its `group`",
            _ => "is `pacer shaper run` running, with this tenant?",
        };
        anyhow::Error::from(error).context(format!("cannot reach {shown}; {fix}"))
    })?;
    let received = async {
        // The attachment comes in one piece, so it is all there once any of it is.
        stream.readable().await?;
        let stream = stream.into_std()?;
        let attachment = Attachment::receive(&stream)?;
        io::Result::Ok((Tenancy(UnixStream::from_std(stream)?), attachment))
    };
    received.await.map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => {
            anyhow::anyhow!("{shown} hung up; does this tenant have a guest already? A second program needs a tenant of its \
                 own, with `parent` set to this one")
        }
        _ => anyhow::Error::from(error).context(format!("cannot join the shaper at {shown}")),
    })
}
