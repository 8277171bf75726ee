//! The slow half: attaching to an interface, choosing what is redirected, and following the host's changes.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use pacer_netlink::Changes;
use pacer_nic::Gateways;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::driver::Driver;
use crate::port::{CONTROL_LIMIT, Port};
use crate::program::{self, KEY_LEN};
use crate::rings::Sizes;
use crate::socket::bind_queue;
use crate::sys::{self, Hook, Map, MapType};
use crate::tap::Tap;
use crate::{Error, Interface};

const MAX_QUEUES: u32 = 1024;
const MAX_ENDPOINTS: u32 = 1024;

/// The kernel frees a dead process's queues in the background.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

/// How frames pass between the NIC and the shaper, best first.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Mode {
    /// The NIC reads and writes the shaper's memory.
    ZeroCopy,
    /// The program runs in the driver, and the kernel copies each frame.
    Copy,
    /// As [`Self::Copy`], but the program runs later, in the kernel's stack. With the driver's refusal, if it was asked.
    Generic(Option<Error>),
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ZeroCopy => "zero-copy mode",
            Self::Copy => "copy mode",
            Self::Generic(_) => "copy mode, through generic XDP",
        })
    }
}

/// The program on an interface, which goes when this is dropped.
pub struct Steering {
    _link: OwnedFd,
    endpoints: Arc<Map<KEY_LEN>>,
    interface: Interface,
    driver: Driver,
    mode: Mode,
    changes: Changes,
}

/// An address and port whose datagrams go to the shaper until this is dropped.
pub struct Endpoint {
    pub(crate) address: SocketAddr,
    pub(crate) prefix: u8,
    endpoints: Arc<Map<KEY_LEN>>,
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // This fails only for a key that is gone already.
        let _ = self.endpoints.remove(&program::key(self.address));
    }
}

/// Attaches to the interface `name`, in the best mode that it gives. Every queue receives, and each of `cores` gets one
/// on which to send batches of up to `batch_limit` packets. Nothing is redirected until it is [claimed](Steering::claim).
pub fn open<T: Copy + Eq>(
    name: &str,
    cores: usize,
    batch_limit: usize,
) -> Result<(Port<T>, Steering), Error> {
    let refused = |what| move |error: io::Error| Error::refused(what, name, &error);
    let changes = Changes::subscribe().map_err(refused("follow the routes"))?;
    let interface = Interface::find(name)?;
    let mac = (interface.mac).ok_or_else(|| {
        Error::new(format!("{name} is not an Ethernet interface"), "name one that is in `xdp`")
    })?;
    if !interface.is_up {
        return Err(Error::new(format!("{name} is down"), format!("run `ip link set {name} up`")));
    }
    let tap = Tap::open(interface.index).map_err(refused("open a packet socket"))?;
    let endpoints = Map::new(MapType::Hash, MAX_ENDPOINTS).map_err(refused("make a map"))?;
    let sockets = Map::new(MapType::Sockets, MAX_QUEUES).map_err(refused("make a map"))?;
    let program = sys::load_program(&program::assemble(endpoints.fd(), sockets.fd()))
        .map_err(refused("load the program"))?;
    let (link, hook, refusal) = attach(&program, &interface).map_err(refused("attach the program"))?;

    // Only now is the number known: virtio-net adds queues for a program.
    let driver = read_driver(&interface).map_err(refused("count the queues"))?;
    if cores > driver.senders as usize {
        return Err(Error::new(
            format!("each of {cores} cores needs a queue of its own, and {name} has {}", driver.senders),
            format!("name fewer `cores`, or add queues with `ethtool -L {name}`"),
        ));
    }
    let (sizes, mtu) = (sizes(&interface, &driver, batch_limit), interface.largest_packet());
    let mut queues = Vec::new();
    for queue in 0..driver.queues {
        let (receiver, transmitter) =
            bind_queue(&interface, queue, hook, sizes, (queues.len() < cores).then_some(mtu))?;
        sockets
            .insert(&queue.to_ne_bytes(), receiver.socket.as_raw_fd())
            .map_err(refused("steer a queue"))?;
        queues.push((receiver, transmitter));
    }
    let mode = match hook {
        Hook::Generic => Mode::Generic(refusal),
        Hook::Driver if queues.iter().all(|(receiver, _)| receiver.is_zero_copy) => Mode::ZeroCopy,
        Hook::Driver => Mode::Copy,
    };
    let port = Port::new(mac, interface.gateways()?, tap, queues);
    Ok((port, Steering { _link: link, endpoints: endpoints.into(), interface, driver, mode, changes }))
}

/// Attaches in the driver, or else after it. Returns the link, and why the driver refused if it did.
fn attach(program: &OwnedFd, interface: &Interface) -> io::Result<(OwnedFd, Hook, Option<Error>)> {
    let attach = |hook| once_free(|| sys::attach(program.as_fd(), interface.index, hook));
    let driver = read_driver(interface)?;
    let refusal = match (!driver.is_stacked()).then(|| attach(Hook::Driver)) {
        Some(Ok(link)) => return Ok((link, Hook::Driver, None)),
        Some(Err(error)) if is_busy(&error) => return Err(error),
        Some(Err(error)) => Some(driver.explain(&interface.name, &error)),
        None => None,
    };
    Ok((attach(Hook::Generic)?, Hook::Generic, refusal))
}

/// A driver need not answer ethtool.
fn read_driver(interface: &Interface) -> io::Result<Driver> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let name = sys::driver_name(socket.as_fd(), &interface.name).unwrap_or_else(|_| "unknown".into());
    let channels = sys::channels(socket.as_fd(), &interface.name).ok().filter(|&(queues, ..)| queues > 0);
    let (queues, max_queues, tx) = channels.unwrap_or((interface.rx_queues, interface.rx_queues, u32::MAX));
    Ok(Driver { name, mtu: interface.mtu, queues, max_queues, senders: tx.min(queues) })
}

/// Drivers keep a ring's worth of frames for receiving, and are slow to return those that they have sent.
fn sizes(interface: &Interface, driver: &Driver, batch_limit: usize) -> Sizes {
    let in_flight = u32::try_from(4 * (batch_limit + CONTROL_LIMIT)).unwrap_or(u32::MAX);
    Sizes {
        frame: interface.frame_size(),
        rx: if driver.queues <= 4 { 4096 } else { 2048 },
        tx: in_flight.clamp(2048, 1 << 14).next_power_of_two(),
    }
}

fn is_busy(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST))
}

pub(crate) fn once_free<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match attempt() {
            Err(error) if is_busy(&error) && Instant::now() < deadline => thread::sleep(BUSY_TIMEOUT / 100),
            result => return result,
        }
    }
}

impl Steering {
    /// The mode that it gave.
    pub fn mode(&self) -> &Mode {
        &self.mode
    }

    /// Redirects the datagrams for `address`, which must pass [`Interface::check`]. The caller holds a UDP socket there, so
    /// that no other program takes the port.
    pub fn claim(&self, address: SocketAddr, cell_size: usize) -> Result<Endpoint, Error> {
        let prefix = self.interface.check(address.ip(), cell_size)?;
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        (self.endpoints.insert(&program::key(address), 0))
            .map_err(|error| Error::refused("redirect a port", &self.interface.name, &error))?;
        Ok(Endpoint { address, prefix, endpoints: self.endpoints.clone() })
    }

    /// Returns the gateways, if links or routes have changed since the last call. It is an error if the interface has
    /// changed so that it must be opened again.
    pub fn poll_changes(&self) -> Result<Option<Gateways>, Error> {
        let (old, has_changed) = (&self.interface, self.changes.take());
        let changed = |how| Error::new(format!("{} {how}", old.name), "the shaper must start again");
        if has_changed {
            match Interface::find(&old.name) {
                Ok(new) if new.index == old.index && new.mac == old.mac && new.mtu == old.mtu => {}
                Ok(new) if new.index == old.index => {
                    return Err(changed("has a new Ethernet address or MTU"));
                }
                _ => return Err(changed("has been removed")),
            }
        }
        // The kernel does not announce this one.
        if read_driver(old)
            .is_ok_and(|driver| driver.name == self.driver.name && driver.queues > self.driver.queues)
        {
            return Err(changed("has more queues"));
        }
        has_changed.then(|| old.gateways()).transpose()
    }
}

/// Such as "eth1 (ena, 4 queues) in copy mode".
impl fmt::Display for Steering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Driver { name, queues, .. } = &self.driver;
        let plural = if *queues == 1 { "" } else { "s" };
        write!(f, "{} ({name}, {queues} queue{plural}) in {}", self.interface.name, self.mode)
    }
}
