//! A TCP server that gives each connection a thread.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use socket2::SockRef;

use crate::process::TIMEOUT;
use crate::wire::Direction;

/// Binding this takes a free port on loopback.
pub const ANY_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// The payload of a full TCP segment on Ethernet.
const SEGMENT: usize = 1448;

/// Accepts connections until it is dropped.
pub struct Server {
    /// Where it listens.
    pub address: SocketAddr,
    listener: TcpListener,
}

impl Server {
    /// An error from `handle` only ends that connection: its client is the one to notice and report it.
    pub fn start(
        listener: TcpListener,
        handle: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (incoming, handle) = (listener.try_clone()?, Arc::new(handle));
        thread::spawn(move || {
            while let Ok((stream, _)) = incoming.accept() {
                let handle = Arc::clone(&handle);
                thread::spawn(move || prepare(stream).and_then(&*handle));
            }
        });
        Ok(Self { address: listener.local_addr()?, listener })
    }

    /// Sends back what it is sent.
    pub fn echo(listener: TcpListener) -> Result<Self> {
        Self::start(listener, |stream| io::copy(&mut &stream, &mut &stream).map(drop))
    }

    /// Joins each connection to a new one to `server`, and shows `watch` each segment with its client.
    pub fn relay(
        listener: TcpListener,
        server: SocketAddr,
        watch: impl Fn(Direction, SocketAddr, &[u8]) + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::start(listener, move |near| {
            let (client, far) = (near.peer_addr()?, prepare(TcpStream::connect(server)?)?);
            thread::scope(|scope| {
                scope.spawn(|| copy(&near, &far, |segment| watch(Direction::Up, client, segment)));
                copy(&far, &near, |segment| watch(Direction::Down, client, segment))
            })
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This makes the blocked `accept` fail.
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

/// Makes a stream send at once, and fail rather than hang.
pub fn prepare(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

fn copy(mut from: &TcpStream, mut to: &TcpStream, record: impl Fn(&[u8])) -> io::Result<()> {
    let mut segment = [0; SEGMENT];
    loop {
        let length = from.read(&mut segment)?;
        if length == 0 {
            return to.shutdown(Shutdown::Write);
        }
        record(&segment[..length]);
        to.write_all(&segment[..length])?;
    }
}
