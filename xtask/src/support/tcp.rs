//! A TCP server that gives each connection a thread.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use socket2::SockRef;

use super::process::PATIENCE;

/// Accepts connections until it is dropped.
pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    listener: TcpListener,
}

impl Server {
    /// An error from `handle` only ends that connection: its client is the one to notice and report it.
    pub(crate) fn start(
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
}

impl Drop for Server {
    fn drop(&mut self) {
        // This makes the blocked `accept` fail.
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

/// Makes a stream send at once, and fail rather than hang.
pub(crate) fn prepare(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}
