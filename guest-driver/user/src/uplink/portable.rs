//! The uplink to a portable shaper.

use std::io;
use std::task::{Context, Poll};

use pacer_config::ShaperConfig;
use pacer_hosted::carrier::Carrier;
use pacer_hosted::portable::{self, Alarm, Attachment, Shaper};

use super::{Doorbell, Link, OwnShaper, Region, Uplink, Wake};

impl Uplink {
    pub(super) fn portable_client(config: &ShaperConfig, carrier: Option<Carrier>) -> io::Result<Self> {
        let (shaper, Attachment { region, wake, doorbell, address }) =
            Shaper::start_client(&config.settings, config.tenant(), carrier)?;
        let link = Link {
            wake: Some(Box::new(wake)),
            doorbell: Some(Box::new(doorbell)),
            address,
            shaper: Some(Box::new(shaper)),
        };
        Ok(Self { region: Region::Heap(region), link })
    }
}

impl Wake for Alarm {
    fn poll(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Alarm::poll(self, cx).map(Ok)
    }
}

impl Doorbell for portable::Doorbell {
    fn ring(&self) -> io::Result<()> {
        portable::Doorbell::ring(self);
        Ok(())
    }
}

impl OwnShaper for Shaper {
    fn status(&self) -> pacer_hosted::Status {
        Shaper::status(self)
    }
}
