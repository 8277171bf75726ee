//! Finds a card and starts its driver.
use crate::{Error, Mac, Nic, Platform};
/// A started card of any supported kind. It is `Send`.
pub struct Device(core::convert::Infallible);
/// Starts the first supported card. `random` makes an address for a card whose host assigns none.
pub fn probe<P: Platform>(_random: [u8; 6]) -> Result<Device, Error> {
    Err(Error::Unsupported { found: "none".into() })
}
impl Device {
    /// The kind of card, for logs.
    pub fn name(&self) -> &'static str {
        match self.0 {}
    }
}
impl Nic for Device {
    fn mac(&self) -> Mac {
        match self.0 {}
    }
    fn mtu(&self) -> usize {
        match self.0 {}
    }
    fn link_up(&mut self) -> bool {
        match self.0 {}
    }
    fn set_multicast(&mut self, _: &[Mac]) {}
    fn room(&mut self) -> usize {
        match self.0 {}
    }
    fn stage(&mut self, _: usize, _: impl FnOnce(&mut [u8])) -> bool {
        match self.0 {}
    }
    fn release(&mut self) {}
    fn receive(&mut self, _: usize, _: impl FnMut(&mut [u8])) -> usize {
        match self.0 {}
    }
}
