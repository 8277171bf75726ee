//! The uplinks that only Linux has: to its own hosted shaper, and through a PCI device.

use std::fs::File;
use std::io::{self, Write};
use std::task::{Context, Poll};

#[cfg(feature = "hosted")]
use {
    super::OwnShaper,
    pacer_config::ShaperConfig,
    pacer_hosted::{Attachment, Mapping, Shaper, bind_udp, carrier::Carrier},
    std::net::SocketAddr,
};

use super::{Doorbell, Link, Region, Uplink, Wake};
use crate::pci::Bar;
use crate::readiness::Signal;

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
        let (sockets, shaper) =
            (bind_udp(&[address])?, Shaper::start_with(config.settings.clone(), config.options.clone())?);
        let (_, attachment, region) = shaper.add_local_tenant(sockets, config.tenant())?;
        Self::new(region, attachment, Some(Box::new(shaper)))
    }

    pub(super) fn linux_client(config: &ShaperConfig, carrier: Option<Carrier>) -> io::Result<Self> {
        let (shaper, attachment, region) = Shaper::start_client(config.settings.clone(), config.tenant())?;
        carrier.map_or(Ok(()), |carrier| shaper.add_carrier(carrier))?;
        Self::new(region, attachment, Some(Box::new(shaper)))
    }

    fn new(
        region: pacer_hosted::Region,
        attachment: Attachment,
        shaper: Option<Box<dyn OwnShaper>>,
    ) -> io::Result<Self> {
        let Attachment { wake, doorbell, address, .. } = attachment;
        let wake = wake.map(Signal::new).transpose()?.map(|signal| Box::new(signal) as _);
        let doorbell = doorbell.map(|eventfd| Box::new(File::from(eventfd)) as _);
        Ok(Self { region: Region::Memfd(region), link: Link { wake, doorbell, address, shaper } })
    }
}

impl Wake for Signal {
    fn poll(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Signal::poll(self, cx)
    }
}

/// An eventfd.
impl Doorbell for File {
    fn ring(&self) -> io::Result<()> {
        Write::write_all(&mut &*self, &1u64.to_ne_bytes())
    }
}

#[cfg(feature = "hosted")]
impl OwnShaper for Shaper {
    fn status(&self) -> pacer_hosted::Status {
        Shaper::status(self)
    }
}
