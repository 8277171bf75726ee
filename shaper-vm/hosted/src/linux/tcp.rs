//! The TCP carrier's part in a release.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use pacer_abi::Nanos;
use pacer_carrier::Carrier;
use pacer_epoch::Staged;

/// A carrier, and what the hosted shaper needs to release through it.
pub(crate) struct Tcp {
    pub(crate) carrier: Carrier,
    decoy: Option<Decoy>,
}

impl Tcp {
    pub(crate) fn new(carrier: Carrier, primes: bool) -> Self {
        let decoy = primes.then(Decoy::new).transpose().unwrap_or_else(|error| {
            tracing::warn!(
                %error,
                "cannot prime the kernel's TCP path, so programs on the shaper's core can move its packets by \
                 microseconds: let it connect to itself at 127.0.0.1"
            );
            None
        });
        Self { carrier, decoy }
    }
}

/// A connection to itself over loopback, which brings TCP's send path into the caches as the primer does UDP's. That path
/// would otherwise be faster if the guest had just used it.
struct Decoy {
    writer: TcpStream,
    reader: TcpStream,
}

impl Decoy {
    fn new() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let writer = TcpStream::connect(listener.local_addr()?)?;
        let (reader, from) = listener.accept()?;
        if from != writer.local_addr()? {
            return Err(io::Error::other("another program connected first"));
        }
        writer.set_nodelay(true)?;
        writer.set_nonblocking(true)?;
        reader.set_nonblocking(true)?;
        Ok(Self { writer, reader })
    }

    /// An error only leaves the path cold.
    fn prime(&mut self) {
        let _ = self.writer.write(&[0]);
        // There is room for any bytes that loopback delivered late.
        let _ = self.reader.read(&mut [0; 64]);
    }
}

/// A batch that is staged for UDP and, if there is a carrier, for TCP.
pub(crate) struct BothCarriers<'a, U> {
    pub(crate) udp: U,
    pub(crate) tcp: Option<&'a mut Tcp>,
}

impl<U: Staged> Staged for BothCarriers<'_, U> {
    fn bytes(&self) -> usize {
        self.udp.bytes()
    }

    fn needs_priming(&self) -> bool {
        self.udp.needs_priming()
    }

    fn prime(&mut self) {
        if let Some(Tcp { carrier, decoy: Some(decoy) }) = &mut self.tcp
            && carrier.has_output()
        {
            decoy.prime();
        }
        self.udp.prime();
    }

    fn send_time(&self) -> Nanos {
        self.udp.send_time() + self.tcp.as_ref().map_or(0, |tcp| tcp.carrier.send_time())
    }

    fn set_boundary(&mut self, boundary: Nanos) {
        self.udp.set_boundary(boundary);
    }

    fn send(self) {
        self.udp.send();
        if let Some(tcp) = self.tcp {
            tcp.carrier.send();
        }
    }
}
