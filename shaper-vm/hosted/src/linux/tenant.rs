//! What the shaper holds for one guest, outside the engine.

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pacer_engine::TenantConfig;
use pacer_xdp::{Endpoint, Steering};
use rustix::net::sockopt::set_socket_recv_buffer_size;

use super::attachment::Attachment;
use super::host::host_id;
use super::net::{SOCKET_BUFFER, Socket, SocketGroup};
use super::notifier::Notifier;
use super::region::{Mapping, Region, sealed_region};
use super::waker::Waker;
use crate::bind::MAX_ADDRESSES;
use crate::settings::{Options, Settings, invalid};

/// A tenant's kernel objects. They are slow to make and to free, so the epoch thread does neither.
pub(crate) struct Resources {
    /// With AF_XDP, one for each socket. They come first, so that they are dropped while the sockets hold the ports.
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) group: SocketGroup,
    /// For [`Engine::set_site`](pacer_engine::Engine::set_site), if `/proc` can be read.
    pub(crate) site: Option<String>,
    pub(crate) region: Region,
    pub(crate) waker: Waker,
    /// Only ever watched for edges: the guest shares it, and could make a read block.
    pub(crate) doorbell: Option<Notifier>,
}

impl Resources {
    /// Makes the shaper's objects, and the guest's handles on them.
    pub(crate) fn new(
        sockets: Vec<UdpSocket>,
        config: &TenantConfig,
        settings: &Settings,
        options: &Options,
        steering: Option<&Steering>,
    ) -> io::Result<(Self, Attachment)> {
        if !(1..=MAX_ADDRESSES).contains(&sockets.len()) {
            return Err(invalid(format!(
                "{} addresses were given; give 1 to {MAX_ADDRESSES}",
                sockets.len()
            )));
        }
        let words = config.geometry.words().map_err(invalid)?;
        let memory = sealed_region(words).map_err(|error| {
            let message = format!("cannot make a shared region of {} MiB: {error}", words >> 17);
            io::Error::new(error.kind(), message)
        })?;
        let mapping = Mapping::new(&memory)?;
        if let Err(error) = mapping.lock() {
            tracing::debug!(%error, "the region may be swapped out: raise RLIMIT_MEMLOCK to prevent it");
        }
        let offload = settings.offload && steering.is_none();
        let mut group = SocketGroup::new(sockets, offload, config.outward, config.geometry.tunnels as usize)?;
        if options.launch_time {
            group.sockets.iter_mut().try_for_each(|socket| socket.use_launch_time(settings))?;
        }
        log_small_buffer(group.sockets[0].buffer()?, settings);
        let endpoints = steering.map_or(Ok(Vec::new()), |steering| claim(steering, &group, settings))?;
        let ((waker, wake), doorbell) =
            (Waker::spawn(options.cores(settings))?, config.outward.then(Notifier::new).transpose()?);
        let attachment = Attachment {
            region: memory,
            wake: Some(wake),
            doorbell: doorbell.as_ref().map(|bell| bell.as_fd().try_clone_to_owned()).transpose()?,
            address: group.address(),
        };
        let site = host_id().ok().map(|host| format!("{host} {}", group.address()));
        Ok((Self { endpoints, group, site, region: mapping.into(), waker, doorbell }, attachment))
    }

    /// The sockets that are read. With AF_XDP there are none: what gets past its program is never served.
    pub(crate) fn sockets_in_use(&self) -> &[Socket] {
        if self.endpoints.is_empty() { &self.group.sockets } else { &[] }
    }
}

/// Has AF_XDP take the sockets' datagrams.
fn claim(steering: &Steering, group: &SocketGroup, settings: &Settings) -> io::Result<Vec<Endpoint>> {
    let claim = |socket: &Socket| {
        set_socket_recv_buffer_size(socket, 0)?;
        Ok(steering.claim(socket.address, settings.engine.cell_size)?)
    };
    group.sockets.iter().map(claim).collect()
}

/// Every socket gets the same, so this is said once. A client seldom needs more than it gets.
fn log_small_buffer(size: usize, settings: &Settings) {
    static SAID: AtomicBool = AtomicBool::new(false);
    if size >= SOCKET_BUFFER || SAID.swap(true, Relaxed) {
        return;
    }
    let message = format!(
        "the kernel caps socket buffers at {} KiB, so bursts may be dropped: raise the sysctls net.core.rmem_max and \
         net.core.wmem_max to {SOCKET_BUFFER}",
        size >> 10
    );
    if settings.spin { tracing::warn!("{message}") } else { tracing::info!("{message}") }
}
