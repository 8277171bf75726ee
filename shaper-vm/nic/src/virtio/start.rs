//! Brings up a virtio-net device on PCI (virtio 1.2 §3.1 and §4.1).

use core::mem::ManuallyDrop;
use core::time::Duration;

use virtio_drivers::transport::pci::PciTransport;
use virtio_drivers::transport::{DeviceStatus, Transport};

use super::queue::Layout;
use super::{Control, Doorbell, Terms, Virtio};
use crate::memory::Mapping;
use crate::pci::Function;
use crate::{Error, MAX_MTU, Mac, Platform};

const FEATURE_MTU: u64 = 1 << 3;
const FEATURE_MAC: u64 = 1 << 5;
const FEATURE_STATUS: u64 = 1 << 16;
const FEATURE_CTRL_VQ: u64 = 1 << 17;
const FEATURE_MQ: u64 = 1 << 22;
const FEATURE_VERSION_1: u64 = 1 << 32;
/// A device behind an IOMMU, as every vDPA device is, requires it. The VM has no IOMMU of its own to program.
const FEATURE_ACCESS_PLATFORM: u64 = 1 << 33;
/// A real card wants the barriers that suit DMA. On x86-64 those are the ones that the queues use between processors.
const FEATURE_ORDER_PLATFORM: u64 = 1 << 36;
const FEATURES: u64 = FEATURE_MTU
    | FEATURE_MAC
    | FEATURE_STATUS
    | FEATURE_VERSION_1
    | FEATURE_ACCESS_PLATFORM
    | FEATURE_ORDER_PLATFORM;
/// Asked for only with several pairs of queues.
const MULTIQUEUE: u64 = FEATURE_CTRL_VQ | FEATURE_MQ;

const CONFIG_STATUS: usize = 6;
const CONFIG_MAX_PAIRS: usize = 8;
const CONFIG_MTU: usize = 10;
const LINK_UP: u16 = 1;

const STANDARD_MTU: usize = 1500;

/// A queue's notification register.
pub(crate) struct Notify {
    register: Mapping,
    queue: u16,
}

impl Doorbell for Notify {
    #[inline]
    fn ring(&mut self) {
        self.register.write(0, self.queue);
    }
}

/// A started device's transport.
pub(crate) struct Pci {
    /// Never dropped, since its drop waits on the device without a limit.
    transport: ManuallyDrop<PciTransport>,
    terms: Terms,
}

impl Control for Pci {
    type Doorbell = Notify;

    fn link_up(&mut self) -> bool {
        let status = || self.transport.read_config_space::<u16>(CONFIG_STATUS);
        self.terms.features & FEATURE_STATUS == 0 || status().is_ok_and(|status| status & LINK_UP != 0)
    }

    fn needs_reset(&mut self) -> bool {
        self.transport.get_status().contains(DeviceStatus::DEVICE_NEEDS_RESET)
    }

    fn reset(&mut self) {
        self.transport.set_status(DeviceStatus::empty());
    }

    fn renegotiate(&mut self) -> bool {
        if !self.transport.get_status().is_empty() {
            return false;
        }
        let is_same = negotiate(&mut self.transport, self.terms.pairs) == Ok(self.terms);
        if !is_same {
            self.reset();
        }
        is_same
    }

    fn start(&mut self, queues: impl Iterator<Item = Layout>) {
        for Layout { number, size, areas: [descriptors, available, used] } in queues {
            self.transport.queue_set(number, size.into(), descriptors, available, used);
        }
        self.transport.finish_init();
    }
}

pub(crate) fn start<P: Platform>(
    card: &Function<P>,
    fallback: Mac,
    pairs: u16,
) -> Result<Virtio<Pci>, Error> {
    card.enable();
    let mut transport = ManuallyDrop::new(card.virtio_transport()?);
    reset::<P>(&mut transport)?;
    let terms = negotiate(&mut transport, pairs)?;

    let mut mac = fallback;
    if terms.features & FEATURE_MAC != 0 {
        for (offset, byte) in mac.iter_mut().enumerate() {
            *byte = transport.read_config_space(offset).map_err(|_| SHORT_CONFIG)?;
        }
    }
    Virtio::new::<P>(Pci { transport, terms }, mac, terms, |pci, queue| {
        Ok((queue_size(&mut pci.transport, queue)?, Notify { register: doorbell(card, queue)?, queue }))
    })
}

const SHORT_CONFIG: Error = Error::Virtio("the device's configuration lacks a field that it offers");

fn reset<P: Platform>(transport: &mut PciTransport) -> Result<(), Error> {
    transport.set_status(DeviceStatus::empty());
    for _ in 0..1000 {
        if transport.get_status().is_empty() {
            return Ok(());
        }
        P::delay(Duration::from_millis(1));
    }
    Err(Error::Virtio("the device did not reset within a second"))
}

fn negotiate(transport: &mut PciTransport, pairs: u16) -> Result<Terms, Error> {
    let found = DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER;
    transport.set_status(found);
    let mut features = transport.read_device_features() & (FEATURES | if pairs > 1 { MULTIQUEUE } else { 0 });
    if features & FEATURE_VERSION_1 == 0 {
        return Err(Error::Virtio("the device is legacy only: set disable-modern=off"));
    }
    let mut max_pairs = 1;
    if features & MULTIQUEUE == MULTIQUEUE {
        max_pairs = transport.read_config_space(CONFIG_MAX_PAIRS).map_err(|_| SHORT_CONFIG)?;
    }
    if max_pairs < pairs {
        return Err(Error::Virtio(
            "the device has fewer pairs of queues than the VM has transmitters: lower `cpus`, or give it more \
             (max_vqp for vDPA, and otherwise queues=N and mq=on)",
        ));
    }
    if max_pairs.checked_mul(2).is_none() {
        return Err(Error::Virtio("the device claims more queues than can be numbered"));
    }
    let mut mtu = STANDARD_MTU;
    if features & FEATURE_MTU != 0 {
        mtu = transport.read_config_space::<u16>(CONFIG_MTU).map_err(|_| SHORT_CONFIG)?.into();
    }
    if mtu > MAX_MTU {
        // Accepting the feature would promise receive buffers of the device's size.
        features &= !FEATURE_MTU;
        mtu = MAX_MTU;
    }
    transport.write_driver_features(features);
    transport.set_status(found | DeviceStatus::FEATURES_OK);
    if !transport.get_status().contains(DeviceStatus::FEATURES_OK) {
        return Err(Error::Virtio("the device refused the features that it offered"));
    }
    Ok(Terms { features, mtu, pairs, max_pairs })
}

fn queue_size(transport: &mut PciTransport, queue: u16) -> Result<u16, Error> {
    let most = transport.max_queue_size(queue).min(u16::MAX.into());
    most.checked_ilog2().map(|bits| 1 << bits).ok_or(Error::Virtio("the device lacks a queue"))
}

/// Maps a queue's notification register (§4.1.4.4). The transport's own `notify` looks it up on each
/// call, which would add two VM exits to every release, and panics if the device misplaces it.
fn doorbell<P: Platform>(card: &Function<P>, queue: u16) -> Result<Mapping, Error> {
    const COMMON: u8 = 1;
    const NOTIFY: u8 = 2;
    const QUEUE_SELECT: usize = 0x16;
    const QUEUE_NOTIFY_OFFSET: usize = 0x1e;

    // A capability's BAR, its offset there, and the word that only a notification capability has.
    let locate = |kind| {
        let at = card.virtio_capability(kind).ok_or(Error::Virtio("the device lacks a PCI capability"))?;
        let word = |offset| P::read_config(card.at, at + offset);
        Ok::<_, Error>((word(4).to_le_bytes()[0], u64::from(word(8)), u64::from(word(16))))
    };
    let (bar, offset, _) = locate(COMMON)?;
    let mut common = card.map(bar, offset, QUEUE_NOTIFY_OFFSET + 2, 2)?;
    common.write(QUEUE_SELECT, queue);
    let position = u64::from(common.read::<u16>(QUEUE_NOTIFY_OFFSET));
    let (bar, offset, multiplier) = locate(NOTIFY)?;
    card.map(bar, offset + position * multiplier, 2, 2)
}
