//! What a guest needs in order to join a shaper, and how it crosses to another process.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

/// A message is this tag, whose last byte is the version, then the address as text, padded with spaces.
const TAG: &str = "pacer-attach-1";
const MESSAGE_SIZE: usize = 80;
const DESCRIPTOR_SPACE: usize = rustix::cmsg_space!(ScmRights(3));

/// The descriptors that a guest holds.
#[derive(Debug)]
pub struct Attachment {
    /// The region, for [`Mapping::new`](crate::Mapping::new).
    pub region: OwnedFd,
    /// Becomes readable each time the shaper has news. It cannot be read: watch it for edges, as
    /// tokio does, or call [`Self::wait`]. The shaping VM has no way to wake a guest, which must poll.
    pub wake: Option<OwnedFd>,
    /// An eventfd that tells the shaper of new commands; see [`Self::ring`]. Only outward tenants
    /// have one, since a server's guest must have no say in when its shaper runs.
    pub doorbell: Option<OwnedFd>,
    /// The address that the tenant's socket is bound to.
    pub address: SocketAddr,
}

impl Attachment {
    /// A region that no shaper serves, for a guest to hold while it has none.
    pub fn vacant(address: SocketAddr) -> io::Result<Self> {
        let region =
            crate::linux::region::sealed_region(size_of::<pacer_abi::layout::Header>() / size_of::<u64>())?;
        Ok(Self { region, wake: None, doorbell: None, address })
    }

    /// Waits for news from the shaper, and says whether any came within `timeout`.
    pub fn wait(&self, timeout: Duration) -> io::Result<bool> {
        let wake = self.wake.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let timeout = Timespec::try_from(timeout).ok();
        match epoll::wait(wake, &mut [MaybeUninit::uninit()], timeout.as_ref()) {
            Ok((events, _)) => Ok(!events.is_empty()),
            Err(Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Rings the doorbell, if there is one.
    pub fn ring(&self) -> io::Result<()> {
        if let Some(doorbell) = &self.doorbell {
            rustix::io::write(doorbell, &1_u64.to_ne_bytes())?;
        }
        Ok(())
    }

    /// Passes copies of the descriptors to the process at the other end of `stream`, and first
    /// [protects](crate::protect_region) the region if it can.
    pub fn send(&self, stream: impl AsFd) -> io::Result<()> {
        // A shaper for strangers asks `check_region_protection`.
        let _ = crate::protect_region(&self.region, true);
        let message = format!("{:MESSAGE_SIZE$}", format!("{TAG} {}", self.address));
        let mut fds = vec![self.region.as_fd()];
        fds.extend(self.wake.iter().chain(&self.doorbell).map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let data = [IoSlice::new(message.as_bytes())];
        match retry_on_intr(|| sendmsg(&stream, &data, &mut control, SendFlags::NOSIGNAL))? {
            MESSAGE_SIZE => Ok(()),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }

    /// Takes what [`Self::send`] sent, and no byte more.
    pub fn receive(mut stream: &UnixStream) -> io::Result<Self> {
        let mut message = [0; MESSAGE_SIZE];
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            recvmsg(stream, &mut [IoSliceMut::new(&mut message)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        if received.bytes == 0 {
            let message = "the shaper hung up before it attached this guest: see its log";
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        stream.read_exact(&mut message[received.bytes..])?;

        let mut fds = control
            .drain()
            .filter_map(|message| match message {
                RecvAncillaryMessage::ScmRights(fds) => Some(fds),
                _ => None,
            })
            .flatten();
        let address = str::from_utf8(&message)
            .ok()
            .and_then(|text| text.strip_prefix(TAG)?.strip_prefix(' ')?.trim_end().parse().ok());
        match (address, fds.next()) {
            (Some(address), Some(region)) => {
                Ok(Self { region, wake: fds.next(), doorbell: fds.next(), address })
            }
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "not a shaper's attachment: check the socket's path, and that both ends are one version",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::linux::notifier::Notifier;
    use crate::{Mapping, sealed_region};

    #[test]
    fn descriptors_cross_a_socket_and_still_work() {
        let (near, far) = UnixStream::pair().unwrap();
        let longest = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff%4294967295]:65535";
        for (address, outward) in [("127.0.0.1:1", false), (longest, true)] {
            let (wake, bell) = (Notifier::new().unwrap(), Notifier::new().unwrap());
            let sent = Attachment {
                region: sealed_region(16).unwrap(),
                wake: Some(wake.watcher().unwrap()),
                doorbell: outward.then(|| bell.as_fd().try_clone_to_owned().unwrap()),
                address: address.parse().unwrap(),
            };
            sent.send(&near).unwrap();
            let got = Attachment::receive(&far).unwrap();
            assert_eq!(got.address, sent.address);
            assert_eq!(Mapping::new(&got.region).unwrap().len(), 16);

            wake.notify();
            assert!(got.wait(Duration::ZERO).unwrap());
            assert!(!got.wait(Duration::ZERO).unwrap());
            got.ring().unwrap();
            assert_eq!(rustix::io::read(&bell, &mut [0; 8]).is_ok(), outward);
        }
    }

    #[test]
    fn anything_else_is_an_error() {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&[0xff; MESSAGE_SIZE]).unwrap();
        drop(near);
        assert_eq!(Attachment::receive(&far).unwrap_err().kind(), io::ErrorKind::InvalidData);
        assert_eq!(Attachment::receive(&far).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
