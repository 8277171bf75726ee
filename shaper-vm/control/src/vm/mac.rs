//! The VM's Ethernet address, where its NIC has none from the host.

use std::fmt;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ring::hmac;

use crate::config::Network;

/// What tells this host from others. The first that is not empty counts.
const HOST_IDS: [&str; 2] = ["/etc/machine-id", "/proc/sys/kernel/hostname"];

/// An Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mac(pub(super) [u8; 6]);

impl Mac {
    /// The same at each start. No two VMs that run at once on a host have the same `run_dir`, and containers that
    /// share a machine ID and a layout can still be told apart by their devices' names.
    pub(super) fn of_vm(run_dir: &Path, network: &Network) -> Self {
        let mut ids = HOST_IDS.iter().filter_map(|file| fs::read(file).ok());
        let host_id = ids.find(|id| !id.trim_ascii().is_empty()).unwrap_or_default();
        // However it is spelt. `pacer shaper libvirt` may run before it exists.
        let run_dir = fs::canonicalize(run_dir).unwrap_or_else(|_| run_dir.components().collect());
        Self::derive(host_id.trim_ascii(), &run_dir, network)
    }

    /// The host's ID is the key of a hash, because machine-id(5) forbids showing it on a network.
    fn derive(host_id: &[u8], run_dir: &Path, network: &Network) -> Self {
        let device = match network {
            Network::Tap(device) | Network::Vfio(device) => device,
            Network::User | Network::None => "",
        };
        let input = [b"pacer mac", run_dir.as_os_str().as_bytes(), device.as_bytes()].join(&0);
        let hash = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, host_id), &input);
        let mut mac: [u8; 6] = std::array::from_fn(|index| hash.as_ref()[index]);
        mac[0] = mac[0] & !1 | 2; // Unicast, locally administered.
        Self(mac)
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mac(host_id: &str, run_dir: &str, tap: &str) -> Mac {
        Mac::derive(host_id.as_bytes(), run_dir.as_ref(), &Network::Tap(tap.into()))
    }

    #[test]
    fn the_spelling_of_the_directory_does_not_count() {
        let of = |run_dir: &str| Mac::of_vm(run_dir.as_ref(), &Network::User);
        assert_eq!([of("/proc/"), of("//proc/sys/..")], [of("/proc"); 2]);
        assert_eq!(of("/absent//run/"), of("/absent/run"));
    }

    /// Neighbours and switches know a VM by its address, so an upgrade must not change it.
    #[test]
    fn the_address_is_fixed_by_the_host_the_directory_and_the_device() {
        let first = mac("a", "/run/pacer", "tap0");
        assert_eq!(first.to_string(), "0e:50:7c:6e:39:e1");
        for other in [mac("b", "/run/pacer", "tap0"), mac("a", "/run/b", "tap0"), mac("a", "/run/pacer", "b")]
        {
            assert!(other != first && other.0[0] & 3 == 2, "{other}");
        }
    }
}
