//! IP traffic through a TUN device: the flags, and their part of `pacer status`.

mod connect;
mod serve;

use pacer_proxy::TunStatus;

pub(crate) use self::connect::{ConnectArgs, Tun};
pub(crate) use self::serve::{ServeArgs, serve};
use crate::status::TunReport;

impl From<TunStatus> for TunReport {
    fn from(TunStatus { device, addresses, packets }: TunStatus) -> Self {
        let packets = packets.into_iter().map(|(name, count)| (name.into(), count)).collect();
        Self { device, addresses, packets }
    }
}
