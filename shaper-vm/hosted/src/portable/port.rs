//! The shaper's UDP socket, and the thread that reads it.
//!
//! Acknowledgements are timed from a datagram's arrival. The epoch thread reads after work that depends on secrets, so the
//! time at which it reads must not stand in for that. Linux's kernel stamps each arrival. Here the *receiver* does, which
//! handles only ciphertext.

use std::io::{self, ErrorKind};
use std::mem::replace;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread;
use std::time::Duration;

use mio::net::UdpSocket;
use mio::{Events, Interest, Poll, Registry, Token};
use pacer_abi::Nanos;
use pacer_engine::{MAX_CELL_SIZE, PortChange};
use rtrb::{Consumer, Producer, RingBuffer};
use socket2::SockRef;

use super::clock::now;
use super::wakeup::Wakeup;
use crate::address::{canonical, in_family_of};
use crate::bind::any_udp_port;

/// The bytes in each of the socket's buffers, and in the queue to the epoch thread. By default macOS refuses twice this.
const BUFFER: usize = 4 << 20;
/// The datagrams in that queue.
const QUEUE: usize = 4096;
/// A byte more than any datagram of the protocol, so that a longer one cannot be cut to a valid length.
const LONGEST: usize = MAX_CELL_SIZE + 1;
/// The wait after an error that may last, as when the system has taken the network away.
const RETRY: Duration = Duration::from_millis(10);

struct Arrival {
    from: SocketAddr,
    len: usize,
    stamp: Nanos,
}

/// The epoch thread's end. Nothing here waits. Dropping it ends the receiver.
pub(super) struct Port {
    socket: Arc<UdpSocket>,
    address: SocketAddr,
    /// The socket that it has left, and may return to.
    kept: Option<(Arc<UdpSocket>, SocketAddr)>,
    registry: Registry,
    arrivals: Consumer<Arrival>,
    bytes: Consumer<u8>,
    datagram: Box<[u8]>,
    next_sockets: Sender<Arc<UdpSocket>>,
    /// Last, so that the receiver wakes to find the channel already closed.
    receiver: WakeOnDrop,
}

struct WakeOnDrop(Arc<mio::Waker>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        // This fails only for a broken poller, and the receiver does not wait on one of those.
        let _ = self.0.wake();
    }
}

impl Port {
    /// Binds a free port. The receiver calls `tune` as it starts, and raises `input` after each datagram.
    pub(super) fn open(input: Arc<Wakeup>, tune: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let poll = Poll::new()?;
        let (registry, waker) =
            (poll.registry().try_clone()?, Arc::new(mio::Waker::new(poll.registry(), Token(0))?));
        let (socket, address) = bind(&registry)?;
        let ((arrivals_in, arrivals), (bytes_in, bytes)) = (RingBuffer::new(QUEUE), RingBuffer::new(BUFFER));
        let (next_sockets, sockets) = mpsc::channel();
        let receiver = Receiver {
            poll,
            _waker: Arc::clone(&waker),
            socket: Arc::clone(&socket),
            sockets,
            arrivals: arrivals_in,
            bytes: bytes_in,
            input,
        };
        thread::Builder::new().name("pacer-receiver".into()).spawn(move || {
            tune();
            receiver.run();
        })?;
        let datagram = vec![0; LONGEST].into();
        Ok(Self {
            socket,
            address,
            kept: None,
            registry,
            arrivals,
            bytes,
            datagram,
            next_sockets,
            receiver: WakeOnDrop(waker),
        })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Moves to a socket with another port.
    pub(super) fn change(&mut self, change: PortChange) -> io::Result<()> {
        let (socket, address) = match change {
            PortChange::Leave | PortChange::Replace => bind(&self.registry)?,
            PortChange::Return => self.kept.take().ok_or(ErrorKind::NotFound)?,
        };
        self.next_sockets.send(Arc::clone(&socket)).map_err(|_| ErrorKind::BrokenPipe)?;
        let old = (replace(&mut self.socket, socket), replace(&mut self.address, address));
        if change == PortChange::Leave {
            self.kept = Some(old);
        }
        self.receiver.0.wake()
    }

    /// The socket is not connected, so each datagram takes the route that the machine has now.
    pub(super) fn send(&self, datagram: &[u8], to: SocketAddr) -> io::Result<()> {
        // Not through mio, which on Windows would take the receiver's lock if the buffer were full.
        let to = in_family_of(self.address, canonical(to));
        SockRef::from(&*self.socket).send_to(datagram, &to.into()).map(drop)
    }

    /// The oldest datagram that is still queued, with its sender and the time of its arrival.
    pub(super) fn receive(&mut self) -> Option<(SocketAddr, &mut [u8], Nanos)> {
        let Arrival { from, len, stamp } = self.arrivals.pop().ok()?;
        let datagram = &mut self.datagram[..len];
        self.bytes.pop_entire_slice(datagram).expect("a datagram's bytes are queued before its arrival");
        Some((from, datagram, stamp))
    }
}

fn bind(registry: &Registry) -> io::Result<(Arc<UdpSocket>, SocketAddr)> {
    let socket = any_udp_port()?;
    socket.set_nonblocking(true)?;
    // A system that refuses keeps its default, and loses more of a burst.
    let _ = (
        SockRef::from(&socket).set_recv_buffer_size(BUFFER),
        SockRef::from(&socket).set_send_buffer_size(BUFFER),
    );
    let (address, mut socket) = (socket.local_addr()?, UdpSocket::from_std(socket));
    registry.register(&mut socket, Token(1), Interest::READABLE)?;
    Ok((Arc::new(socket), address))
}

struct Receiver {
    poll: Poll,
    /// A wake-up is lost if its waker is closed before the poll.
    _waker: Arc<mio::Waker>,
    socket: Arc<UdpSocket>,
    sockets: mpsc::Receiver<Arc<UdpSocket>>,
    arrivals: Producer<Arrival>,
    bytes: Producer<u8>,
    input: Arc<Wakeup>,
}

impl Receiver {
    fn run(mut self) {
        let (mut events, mut buffer) = (Events::with_capacity(2), vec![0; LONGEST]);
        loop {
            match self.sockets.try_recv() {
                Ok(socket) => self.socket = socket,
                Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) => match self.socket.recv_from(&mut buffer) {
                    Ok((len, from)) => self.queue(&buffer[..len], canonical(from), now()),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => self.wait(&mut events, None),
                    Err(error) if is_about_one_datagram(&error) => {}
                    // If it does last, the engine finds the server silent and asks for another socket.
                    Err(_) => self.wait(&mut events, Some(RETRY)),
                },
            }
        }
    }

    fn wait(&mut self, events: &mut Events, limit: Option<Duration>) {
        if self.poll.poll(events, limit).is_err_and(|error| error.kind() != ErrorKind::Interrupted) {
            thread::sleep(RETRY);
        }
    }

    /// A full queue drops the datagram, as a full socket would.
    fn queue(&mut self, datagram: &[u8], from: SocketAddr, stamp: Nanos) {
        if !self.arrivals.is_full()
            && self.bytes.push_entire_slice(datagram).is_ok()
            && self.arrivals.push(Arrival { from, len: datagram.len(), stamp }).is_ok()
        {
            self.input.raise();
        }
    }
}

/// Windows fails a read for a datagram that is too long, and for each ICMP error that an earlier send drew. Anyone can
/// cause those, so they must neither end the tunnel nor delay the next read.
fn is_about_one_datagram(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::CONNRESET | Errno::NETRESET | Errno::MSGSIZE))
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use super::*;

    fn open() -> (Port, Arc<Wakeup>) {
        let input = Arc::new(Wakeup::new().unwrap());
        (Port::open(Arc::clone(&input), || {}).unwrap(), input)
    }

    fn next(port: &mut Port, input: &Wakeup) -> (SocketAddr, Vec<u8>, Nanos) {
        loop {
            input.take();
            match port.receive() {
                Some((from, datagram, stamp)) => return (from, datagram.to_vec(), stamp),
                None => input.wait_until(Nanos::MAX),
            }
        }
    }

    #[test]
    fn datagrams_of_both_families_and_every_size_cross_before_and_after_a_change_of_port() {
        let (mut port, input) = open();
        for ip in [Ipv4Addr::LOCALHOST.into(), std::net::IpAddr::from(Ipv6Addr::LOCALHOST)] {
            let peer = std::net::UdpSocket::bind((ip, 0)).unwrap();
            for len in [0, 40, 1232, MAX_CELL_SIZE] {
                let sent: Vec<u8> = (0..=250).cycle().take(len).collect();
                port.send(&sent, peer.local_addr().unwrap()).unwrap();
                let mut buffer = [0; LONGEST];
                let (len, from) = peer.recv_from(&mut buffer).unwrap();
                assert_eq!(from.port(), port.address().port());
                peer.send_to(&buffer[..len], from).unwrap();
                let (from, echo, _) = next(&mut port, &input);
                assert_eq!((from, echo), (peer.local_addr().unwrap(), sent));
            }
            let old = port.address();
            port.change(PortChange::Replace).unwrap();
            assert_ne!(port.address(), old);
        }
    }

    #[test]
    fn a_port_that_was_left_is_read_again_on_return() {
        let ((mut port, input), peer) = (open(), std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
        let first = port.address().port();
        for change in [PortChange::Leave, PortChange::Replace, PortChange::Return] {
            port.change(change).unwrap();
            assert_eq!(port.address().port() == first, change == PortChange::Return);
        }
        peer.send_to(b"cell", (Ipv4Addr::LOCALHOST, first)).unwrap();
        assert_eq!(next(&mut port, &input).1, b"cell");
    }

    #[test]
    fn a_stamp_gives_the_arrival_and_not_the_reading() {
        let ((mut port, input), peer) = (open(), std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
        let sent = now();
        peer.send_to(b"cell", (Ipv4Addr::LOCALHOST, port.address().port())).unwrap();
        input.wait_until(Nanos::MAX);
        let before_reading = now();
        assert!((sent..=before_reading).contains(&next(&mut port, &input).2));
    }
}
