//! Linux's TUN device.

use std::convert::Infallible;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result};
use ring::digest;
use rustix::net::{self, AddressFamily, SocketType, netdevice};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::coop;
use tracing::warn;

use super::counters::{Counters, Fate};
use super::packet::Header;
use super::wire::{DeviceId, MTU};

const NODE: &str = "/dev/net/tun";

/// A network device's name, which is safe as a word of a command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceName(String);

impl FromStr for DeviceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_valid = text.len() < libc::IFNAMSIZ
            && text.starts_with(|first: char| first.is_ascii_alphabetic())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let expected = "a device's name is 1 to 15 letters, digits, `-` or `_`, and begins with a letter";
        is_valid.then(|| Self(text.into())).ok_or(expected)
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub(super) struct Device {
    file: AsyncFd<File>,
    pub(super) name: DeviceName,
    /// Whether it was there before. Its addresses and routes are then its maker's business, and it outlasts this process.
    pub(super) existed: bool,
}

/// Why a process cannot have a TUN device.
#[derive(Debug, thiserror::Error)]
#[error("{problem}; {fix}")]
pub struct DeviceError {
    /// What failed.
    pub problem: String,
    /// What the user can do.
    pub fix: String,
    /// Whether another process has the device.
    pub is_busy: bool,
}

/// Fails unless this process could make the device, or attach to it. Nothing is left behind.
pub fn check_tun_device(name: &DeviceName) -> Result<(), DeviceError> {
    open_file(name).map(drop)
}

/// Makes the device, unless it exists.
fn open_file(name: &DeviceName) -> Result<File, DeviceError> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(NODE);
    let file = file.map_err(|error| DeviceError {
        problem: format!("cannot open {NODE}: {error}"),
        fix: "load the module `tun`, and give that file mode 666. A container must be given the file, and a systemd \
              unit needs PrivateDevices=no"
            .into(),
        is_busy: false,
    })?;
    attach(&file, name).map(|()| file).map_err(|error| DeviceError {
        problem: format!("cannot have the TUN device {name}: {error}"),
        fix: match error.kind() {
            ErrorKind::PermissionDenied => format!(
                "run as root or with CAP_NET_ADMIN, or have root make it: ip tuntap add dev {name} mode tun user {}",
                rustix::process::geteuid().as_raw()
            ),
            ErrorKind::ResourceBusy => "stop the process that has it, or give another --tun-name".into(),
            _ => "if a device of another kind has that name, give another --tun-name".into(),
        },
        is_busy: error.kind() == ErrorKind::ResourceBusy,
    })
}

impl Device {
    pub(super) fn open(name: &DeviceName) -> Result<Self> {
        let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
        let existed = netdevice::name_to_index(socket, &name.0).is_ok();
        let file = open_file(name)?;
        // SAFETY: a `File` keeps one descriptor open until it is dropped, and this one is only lent by shared reference.
        #[expect(unsafe_code)]
        let file = unsafe { AsyncFd::register_with_interest(file, Interest::READABLE | Interest::ERROR) }?;
        Ok(Self { file, name: name.clone(), existed })
    }

    /// The same for this name in this network namespace until the machine restarts, and for no other device.
    pub(super) fn id(&self) -> Result<DeviceId> {
        let identity = || {
            let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
            io::Result::Ok(format!("{boot} {} {}", fs::metadata("/proc/self/ns/net")?.ino(), self.name))
        };
        let hash = digest::digest(&digest::SHA256, identity().context("--tun needs /proc")?.as_bytes());
        Ok(std::array::from_fn(|index| hash.as_ref()[index]))
    }

    /// Whether it can have an IPv6 address.
    pub(super) fn has_ipv6(&self) -> bool {
        let setting = Path::new("/proc/sys/net/ipv6/conf").join(&self.name.0).join("disable_ipv6");
        fs::read_to_string(setting).is_ok_and(|value| value.trim() == "0")
    }

    /// For a device that [`existed`](Self::existed). Each address comes with what follows it in `ip address add`.
    pub(super) fn warn_unless_it_has(&self, addresses: impl Iterator<Item = (IpAddr, String)>) {
        let name = &self.name;
        for (address, rest) in addresses.filter(|&(address, _)| UdpSocket::bind((address, 0)).is_err()) {
            warn!(
                "{name} was made beforehand, and lacks {address}. As root: ip address add {address}{rest} dev {name} && \
                 ip link set dev {name} up"
            );
        }
    }

    /// Passes on each packet that the host sends, and counts those that `forward` drops. Fails if the device is deleted.
    pub(super) async fn read_packets(
        &self,
        counters: &Counters,
        mut forward: impl FnMut(&Header, &[u8]) -> Result<(), Fate>,
    ) -> io::Result<Infallible> {
        // The kernel cuts a longer packet short, which then does not parse.
        let mut buffer = [0; MTU];
        loop {
            let read =
                self.file.async_io(Interest::READABLE | Interest::ERROR, |mut file| file.read(&mut buffer));
            let length = coop::cooperative(read).await.map_err(|error| {
                io::Error::new(error.kind(), format!("lost the TUN device {}: {error}", self.name))
            })?;
            let packet = &buffer[..length.min(MTU)];
            if let Err(fate) =
                Header::parse(packet).ok_or(Fate::Malformed).and_then(|header| forward(&header, packet))
            {
                counters.add(fate, 1);
            }
        }
    }

    /// Gives the host a packet, if it parses and passes `check`. That never waits.
    pub(super) fn deliver(&self, packet: &[u8], check: impl FnOnce(&Header) -> Result<(), Fate>) -> Fate {
        match Header::parse(packet).ok_or(Fate::Malformed).and_then(|header| check(&header)) {
            Ok(()) => self.file.get_ref().write(packet).map_or(Fate::Down, |_| Fate::Received),
            Err(fate) => fate,
        }
    }
}

/// Makes `file` the device of that name, for bare IP packets.
#[expect(unsafe_code, reason = "an ioctl")]
fn attach(file: &File, name: &DeviceName) -> io::Result<()> {
    let mut letters = name.0.bytes().map(|byte| libc::c_char::from_ne_bytes([byte]));
    let mut request = libc::ifreq {
        ifr_name: std::array::from_fn(|_| letters.next().unwrap_or(0)),
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_flags: (libc::IFF_TUN | libc::IFF_NO_PI).try_into().map_err(io::Error::other)?,
        },
    };
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, and this one lives throughout the call.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_one_plain_word() {
        assert!("pacer-connect_1".parse::<DeviceName>().is_ok());
        for text in ["", "-force", "a b", "a\nlink", "../all", "tun%d", "sixteen-letters1"] {
            assert!(text.parse::<DeviceName>().is_err(), "{text}");
        }
    }
}
