//! What a guest core in this process has of its shaper: a region, and whatever comes with it.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(feature = "hosted")]
mod portable;

use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::task::{Context, Poll};

/// The memory that a guest shares with its shaper.
pub(crate) enum Region {
    #[cfg(feature = "hosted")]
    Heap(pacer_hosted::portable::Region),
    #[cfg(all(feature = "hosted", target_os = "linux"))]
    Memfd(pacer_hosted::Region),
    #[cfg(target_os = "linux")]
    Pci(crate::pci::Bar),
}

impl Deref for Region {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        match self {
            #[cfg(feature = "hosted")]
            Self::Heap(region) => region,
            #[cfg(all(feature = "hosted", target_os = "linux"))]
            Self::Memfd(region) => region,
            #[cfg(target_os = "linux")]
            Self::Pci(bar) => bar,
        }
    }
}

/// How a shaper wakes its guest.
pub(crate) trait Wake: Send {
    /// Ready once for all the wake-ups since it was last ready.
    fn poll(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;
}

/// How a guest wakes its shaper.
pub(crate) trait Doorbell: Send {
    fn ring(&self) -> io::Result<()>;
}

/// A shaper on threads of this process, which end when it is dropped.
#[cfg(feature = "hosted")]
pub(crate) trait OwnShaper: Send {
    fn status(&self) -> pacer_hosted::Status;
}

/// What comes with a region.
pub(crate) struct Link {
    /// Without one, the guest must poll.
    pub wake: Option<Box<dyn Wake>>,
    pub doorbell: Option<Box<dyn Doorbell>>,
    pub address: SocketAddr,
    /// It is kept running for as long as the guest.
    #[cfg(feature = "hosted")]
    pub shaper: Option<Box<dyn OwnShaper>>,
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

#[cfg(feature = "hosted")]
impl Uplink {
    /// To a new shaper on threads of this process, which dials.
    pub(crate) fn client(
        config: &pacer_config::ShaperConfig,
        fallback: Option<crate::Fallback>,
    ) -> io::Result<Self> {
        let carrier = fallback.map(pacer_hosted::carrier::Carrier::fall_back).transpose()?;
        #[cfg(target_os = "linux")]
        if !config.is_portable() {
            return Self::linux_client(config, carrier);
        }
        Self::portable_client(config, carrier)
    }
}
