//! The client's end.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pacer_abi::{DialError, Key, Name};
use pacer_core::{DialId, Error, TunnelInfo};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use crate::clock;
use crate::config::ShaperConfig;
use crate::driver::{Driver, Status, Topic};
use crate::stream::Stream;

/// Keeps one tunnel to a server, dialling again whenever it ends, and opens flows through it.
///
/// Its shaper runs on threads of this process, until the client and its streams are all gone.
pub struct Client {
    driver: Arc<Driver>,
    dial: Mutex<DialId>,
    key: Key,
    class: Name,
}

/// How a client's tunnel stands.
#[derive(Clone, Copy, Debug, Default)]
pub enum TunnelState {
    /// An attempt to bring it up is under way.
    #[default]
    Dialing,
    /// It is up, in the class that the server gave.
    Up(TunnelInfo),
    /// The last attempt failed, and another is under way.
    Failed(DialError),
}

impl Client {
    /// Starts to dial `server`, asking for its class `class`, and returns at once.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with I/O enabled.
    pub fn dial(server: SocketAddr, key: Key, class: Name, config: &ShaperConfig) -> io::Result<Self> {
        let (shaper, attachment) = config.start(any_socket()?)?;
        let driver = Driver::spawn(attachment, Some(shaper))?;
        let dial = driver.call(|state| {
            state.journal.dialing(server, class);
            state.guest.dial(server, key, class)
        })?;
        Ok(Self { driver, dial: Mutex::new(dial), key, class })
    }

    /// Ends the tunnel, resetting its flows, and dials another address. The counters carry on.
    pub fn redirect(&self, server: SocketAddr) -> io::Result<()> {
        let mut dial = self.current_dial();
        *dial = self.driver.call(|state| {
            let next = state.guest.dial(server, self.key, self.class)?;
            state.guest.hang_up(*dial);
            state.journal.dialing(server, self.class);
            Ok(next)
        })?;
        Ok(())
    }

    /// Opens a flow. It takes writes at once; if the tunnel then fails to come up, so does the flow.
    pub fn connect(&self) -> io::Result<Stream> {
        let dial = self.current_dial();
        let flow = self.driver.call(|state| state.guest.connect(*dial, clock::now()))?;
        Ok(Stream::new(Arc::clone(&self.driver), flow))
    }

    /// How the tunnel stands now.
    pub fn tunnel(&self) -> TunnelState {
        self.driver.inspect(|state| state.journal.tunnel)
    }

    /// Waits for news that no earlier call has returned: the tunnel came up, or ended, or an attempt
    /// failed. Only the latest news is kept, and only one caller gets it.
    pub async fn next_change(&self) -> io::Result<TunnelState> {
        poll_fn(|cx| {
            self.driver.poll(cx, Topic::Endpoint, |state| state.journal.news.take().ok_or(Error::WouldBlock))
        })
        .await
    }

    /// The traffic, the counters and the leak ledger so far.
    pub fn status(&self) -> io::Result<Status> {
        self.driver.status()
    }

    fn current_dial(&self) -> MutexGuard<'_, DialId> {
        self.dial.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A socket that reaches both IPv4 and IPv6, or IPv4 alone on a host without IPv6.
fn any_socket() -> io::Result<UdpSocket> {
    let dual = || {
        let socket = socket_with(AddressFamily::INET6, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_ipv6_v6only(&socket, false)?;
        bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)))?;
        io::Result::Ok(UdpSocket::from(socket))
    };
    dual().or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))
}
