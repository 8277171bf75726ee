//! What a guest core in this process has of its shaper: a region, and whatever comes with it.

use std::fs::File;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;

#[cfg(feature = "hosted")]
use {
    pacer_config::ShaperConfig,
    pacer_hosted::{Attachment, Mapping, Shaper, bind_udp},
    std::io,
};

use crate::pci::Bar;
use crate::readiness::Signal;

/// The memory that a guest shares with its shaper.
pub(crate) enum Region {
    #[cfg(feature = "hosted")]
    Memfd(pacer_hosted::Region),
    Pci(Bar),
}

impl Deref for Region {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        match self {
            #[cfg(feature = "hosted")]
            Self::Memfd(region) => region,
            Self::Pci(bar) => bar,
        }
    }
}

/// What comes with a region.
pub(crate) struct Link {
    /// Without one, the guest must poll.
    pub wake: Option<Signal>,
    pub doorbell: Option<File>,
    pub address: SocketAddr,
    /// A shaper of this process, which is kept running for as long as the guest.
    #[cfg(feature = "hosted")]
    pub shaper: Option<Shaper>,
}

impl Link {
    /// A shaper of this process runs on, unless `next` has another.
    pub(crate) fn replace(&mut self, next: Self) {
        *self = Self {
            #[cfg(feature = "hosted")]
            shaper: next.shaper.or(self.shaper.take()),
            ..next
        };
    }
}

/// A shaper that a guest can attach to.
pub(crate) struct Uplink {
    pub region: Region,
    pub link: Link,
}

impl Uplink {
    /// To the shaper behind an ivshmem device, which has no interrupt and does not tell its address.
    pub(crate) fn pci(bar: Bar) -> Self {
        let link = Link {
            wake: None,
            doorbell: None,
            address: ([0; 4], 0).into(),
            #[cfg(feature = "hosted")]
            shaper: None,
        };
        Self { region: Region::Pci(bar), link }
    }
}

#[cfg(feature = "hosted")]
impl Uplink {
    /// To a shaper that is already running.
    pub(crate) fn attach(attachment: Attachment) -> io::Result<Self> {
        Self::new(Mapping::new(&attachment.region)?.into(), attachment, None)
    }

    /// To a new shaper on threads of this process, which listens at `address`.
    pub(crate) fn listen(config: &ShaperConfig, address: SocketAddr) -> io::Result<Self> {
        let (sockets, shaper) = (bind_udp(&[address])?, Shaper::start(config.settings.clone())?);
        let (_, attachment, region) = shaper.add_local_tenant(sockets, config.tenant())?;
        Self::new(region, attachment, Some(shaper))
    }

    /// To a new shaper on threads of this process, which dials.
    pub(crate) fn client(config: &ShaperConfig) -> io::Result<Self> {
        let (shaper, attachment, region) = Shaper::start_client(config.settings.clone(), config.tenant())?;
        Self::new(region, attachment, Some(shaper))
    }

    fn new(region: pacer_hosted::Region, attachment: Attachment, shaper: Option<Shaper>) -> io::Result<Self> {
        let Attachment { wake, doorbell, address, .. } = attachment;
        let (wake, doorbell) = (wake.map(Signal::new).transpose()?, doorbell.map(File::from));
        Ok(Self { region: Region::Memfd(region), link: Link { wake, doorbell, address, shaper } })
    }
}
