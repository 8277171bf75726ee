//! Socket options and reading, which differ between systems.

use std::io;
use std::time::Duration;

use mio::net::TcpStream;
use socket2::SockRef;

pub(crate) use self::system::Reader;

/// Has each batch leave at once, and keeps the kernel's queue short.
pub(crate) fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    system::configure(&SockRef::from(stream))
}

/// Asks for BBR on a listener's connections. CUBIC takes random loss for congestion, and at 1% carries a tenth as much.
#[cfg(target_os = "linux")]
pub(crate) fn ask_for_bbr(listener: &std::net::TcpListener) {
    if let Err(error) = SockRef::from(listener).set_tcp_congestion(b"bbr") {
        tracing::warn!(
            %error,
            "TCP may not use BBR, so it will be slow where packets are lost: load the module tcp_bbr, and add bbr to the \
             sysctl net.ipv4.tcp_allowed_congestion_control"
        );
    }
}

/// Has the kernel forget the connection as soon as it is closed.
pub(crate) fn reset_on_close(stream: &TcpStream) {
    // If this fails, the connection has ended already.
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

#[cfg(target_os = "linux")]
mod system {
    use std::io::{self, IoSliceMut};
    use std::os::fd::AsRawFd;
    use std::time::{Duration, SystemTime};

    use mio::net::TcpStream;
    use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
    use nix::sys::time::TimeSpec;
    use socket2::Socket;

    /// The bytes that may wait in the kernel for TCP's window. Those in flight do not count.
    const UNSENT: u32 = 64 << 10;

    pub(super) fn configure(socket: &Socket) -> io::Result<()> {
        socket.set_tcp_notsent_lowat(UNSENT)?;
        Ok(setsockopt(socket, sockopt::ReceiveTimestampns, &true)?)
    }

    /// Reads with the kernel's times of arrival, which do not depend on when the shaper got its processor.
    pub(crate) struct Reader {
        control: Vec<u8>,
    }

    impl Reader {
        pub(crate) fn new() -> Self {
            Self { control: nix::cmsg_space!(TimeSpec) }
        }

        /// Returns the number of bytes, and how long ago the last of them arrived.
        pub(crate) fn read(&mut self, stream: &TcpStream, space: &mut [u8]) -> io::Result<(usize, Duration)> {
            stream.try_io(|| {
                let (space, control) = (&mut [IoSliceMut::new(space)], Some(&mut self.control[..]));
                let message = recvmsg::<()>(stream.as_raw_fd(), space, control, MsgFlags::empty())?;
                let age = message.cmsgs()?.find_map(|control| match control {
                    ControlMessageOwned::ScmTimestampns(at) => {
                        (SystemTime::UNIX_EPOCH + Duration::from(at)).elapsed().ok()
                    }
                    _ => None,
                });
                Ok((message.bytes, age.unwrap_or_default()))
            })
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::io::{self, Read};
    use std::time::Duration;

    use mio::net::TcpStream;
    use socket2::Socket;

    /// The bytes that may be in flight or wait in the kernel: 20 Mbit/s for 100 ms.
    const SEND_BUFFER: usize = 256 << 10;

    pub(super) fn configure(socket: &Socket) -> io::Result<()> {
        socket.set_send_buffer_size(SEND_BUFFER)
    }

    /// Takes bytes to have arrived when they are read.
    pub(crate) struct Reader;

    impl Reader {
        pub(crate) fn new() -> Self {
            Self
        }

        /// Returns the number of bytes, and how long ago the last of them arrived.
        pub(crate) fn read(
            &mut self,
            mut stream: &TcpStream,
            space: &mut [u8],
        ) -> io::Result<(usize, Duration)> {
            Ok((stream.read(space)?, Duration::ZERO))
        }
    }
}
