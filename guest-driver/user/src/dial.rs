//! One address that a client dials, through either kind of guest core.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use pacer_abi::{ClientKey, Denial, Name, Nanos};
use pacer_core::DialId;

use crate::driver::{self, Driver, Guest};
use crate::status::{Status, TunnelState};
use crate::stream::Flow;
use crate::{clock, kernel};

/// Where a client's guest core runs.
#[derive(Clone)]
pub(crate) enum Core {
    Local(Arc<Driver>),
    Kernel(Arc<Path>),
}

/// Dropping it hangs up, once its flows have ended.
pub(crate) struct Dial {
    pub(crate) server: SocketAddr,
    handle: Handle,
}

enum Handle {
    Local(Arc<Driver>, Option<DialId>),
    Kernel(kernel::Tunnel),
}

impl Dial {
    /// An address with port 0 stands for one that is not known yet, and nothing is sent to it.
    pub(crate) fn start(core: &Core, server: SocketAddr, key: ClientKey, class: Name) -> io::Result<Self> {
        let is_known = server.port() != 0;
        let handle = match core {
            Core::Local(driver) => {
                let id = driver
                    .call(|state| is_known.then(|| state.guest.dial(server, key, class)).transpose())?;
                Handle::Local(Arc::clone(driver), id)
            }
            Core::Kernel(device) => {
                Handle::Kernel(kernel::Tunnel::dial(device, is_known.then_some((server, key, class)))?)
            }
        };
        Ok(Self { server, handle })
    }

    pub(crate) fn is_known(&self) -> bool {
        self.server.port() != 0
    }

    pub(crate) fn id(&self) -> Option<DialId> {
        if let Handle::Local(_, id) = self.handle { id } else { None }
    }

    pub(crate) fn set_lease_grid(&self, period: Nanos) -> io::Result<()> {
        match &self.handle {
            _ if period == 0 || !self.is_known() => Ok(()),
            Handle::Local(driver, id) => {
                driver.call(|state| id.map_or(Ok(()), |id| state.guest.set_lease_grid(id, period)))
            }
            Handle::Kernel(tunnel) => tunnel.set_lease_grid(period),
        }
    }

    pub(crate) fn connect(&self) -> io::Result<Flow> {
        match &self.handle {
            Handle::Local(driver, Some(id)) => {
                let id = driver.call(|state| state.guest.connect(*id, clock::now()))?;
                Ok(Flow::Local(driver::Flow { driver: Arc::clone(driver), id }))
            }
            Handle::Kernel(tunnel) if self.is_known() => tunnel.connect().map(Flow::Kernel),
            _ => Err(io::Error::new(ErrorKind::HostUnreachable, "the server's address is not known yet")),
        }
    }

    pub(crate) fn state(&self) -> TunnelState {
        match &self.handle {
            Handle::Local(driver, id) => driver.inspect(|state| state_of(&state.guest, *id)),
            Handle::Kernel(tunnel) => tunnel.state(),
        }
    }

    pub(crate) fn denial(&self) -> Option<Denial> {
        match &self.handle {
            Handle::Local(driver, id) => driver.inspect(|state| state.guest.denial((*id)?)),
            Handle::Kernel(tunnel) => tunnel.denial(),
        }
    }

    pub(crate) fn class_options(&self) -> Option<pacer_abi::ClassOptions> {
        match &self.handle {
            Handle::Local(driver, id) => driver.inspect(|state| state.guest.class_options((*id)?)),
            Handle::Kernel(tunnel) => tunnel.class_options(),
        }
    }

    pub(crate) fn status(&self) -> io::Result<Status> {
        match &self.handle {
            Handle::Local(driver, _) => driver.status(),
            Handle::Kernel(tunnel) => tunnel.status(),
        }
    }
}

/// The state of a dial of a core in this process.
pub(crate) fn state_of(guest: &Guest, dial: Option<DialId>) -> TunnelState {
    let state =
        |id| guest.dial_error(id).map(TunnelState::Failed).or_else(|| guest.tunnel(id).map(TunnelState::Up));
    dial.and_then(state).unwrap_or_default()
}

impl Drop for Dial {
    fn drop(&mut self) {
        if let Handle::Local(driver, Some(id)) = &self.handle {
            // A driver that has stopped has no dials.
            let _ = driver.call(|state| {
                state.guest.retire(*id);
                Ok(())
            });
        }
    }
}
