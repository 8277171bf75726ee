//! A delay line between two network devices, for kernels that have no netem.
//!
//! It copies whole Ethernet frames, so it treats TCP and UDP alike. A batch from segmentation offload crosses as
//! one frame, as it crosses a veth link.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::libc::{self, c_int};
use socket2::Socket;

/// A batch of 64 KiB, and its headers.
const LARGEST_FRAME: usize = 1 << 17;
/// So much that only a queueing discipline drops frames.
const SOCKET_BUFFER: c_int = 64 << 20;
/// How soon an idle line notices that it should stop.
const POLL: Duration = Duration::from_millis(50);

/// Dropping it stops its threads.
pub(crate) struct DelayLine {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<io::Result<()>>>,
}

impl DelayLine {
    /// What arrives at either [`tap`] leaves from the other, `delay` later.
    pub(crate) fn start([a, b]: [Socket; 2], delay: Duration) -> io::Result<Self> {
        let mut line = Self { stop: Arc::default(), threads: Vec::new() };
        for (from, to) in [(a.try_clone()?, b.try_clone()?), (b, a)] {
            let ((enter, leave), stop) = (mpsc::channel(), line.stop.clone());
            line.threads.push(thread::spawn(move || receive(from, delay, &enter, &stop)));
            line.threads.push(thread::spawn(move || deliver(&leave, &to)));
        }
        Ok(line)
    }
}

impl Drop for DelayLine {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        for error in self.threads.drain(..).filter_map(|thread| thread.join().ok()?.err()) {
            eprintln!("the delay line broke: {error}");
        }
    }
}

/// When it is due, and its bytes.
type Frame = (Instant, Vec<u8>);

fn receive(
    mut tap: Socket,
    delay: Duration,
    line: &mpsc::Sender<Frame>,
    stop: &AtomicBool,
) -> io::Result<()> {
    set_realtime_priority();
    let mut buffer = vec![0; LARGEST_FRAME];
    while !stop.load(Ordering::Relaxed) {
        match tap.read(&mut buffer) {
            Ok(length) => {
                line.send((Instant::now() + delay, buffer[..length].to_vec())).map_err(io::Error::other)?
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn deliver(line: &mpsc::Receiver<Frame>, tap: &Socket) -> io::Result<()> {
    set_realtime_priority();
    for (due, frame) in line {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        match tap.send(&frame) {
            // A full queue drops the frame, as a bottleneck should.
            Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// A packet socket on the device with this index, in the calling thread's namespace.
#[expect(unsafe_code)]
pub(crate) fn tap(device: c_int) -> io::Result<Socket> {
    let socket = Socket::new(libc::AF_PACKET.into(), libc::SOCK_RAW.into(), None)?;
    let check = |result| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    let length = |bytes: usize| libc::socklen_t::try_from(bytes).map_err(io::Error::other);
    for (level, name, value) in [
        // A header before each frame carries its offloads: the segment size, and the checksum still to be made.
        (libc::SOL_PACKET, libc::PACKET_VNET_HDR, 1),
        (libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, SOCKET_BUFFER),
        (libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, SOCKET_BUFFER),
    ] {
        let size = length(size_of_val(&value))?;
        // SAFETY: the pointer is to `size` bytes that outlive the call, which only reads them.
        check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size) })?;
    }
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET.try_into().map_err(io::Error::other)?,
        sll_protocol: u16::try_from(libc::ETH_P_ALL).map_err(io::Error::other)?.to_be(),
        sll_ifindex: device,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let size = length(size_of_val(&address))?;
    // SAFETY: the pointer is to `size` bytes that outlive the call, which only reads them.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size) })?;
    socket.set_read_timeout(Some(POLL))?;
    Ok(socket)
}

/// Gives this thread real-time priority where that is permitted, since a cable does not slow down when its hosts
/// are busy.
#[expect(unsafe_code)]
fn set_realtime_priority() {
    // SAFETY: the call only reads the parameter, which outlives it.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 }) };
}
