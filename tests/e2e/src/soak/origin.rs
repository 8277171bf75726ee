//! The TCP server behind every tenant. It checks each request, and answers with the response that its seed gives.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Error, Result, ensure};
use pacer_rig::tcp::ANY_PORT;
use socket2::SockRef;

use super::flow_data::{self, FlowData, SEED_BYTES};

pub(super) struct Origin {
    pub(super) address: SocketAddr,
    errors: Receiver<Error>,
    stopping: Arc<AtomicBool>,
}

impl Origin {
    pub(super) fn start() -> Result<Self> {
        let listener = TcpListener::bind(ANY_PORT)?;
        SockRef::from(&listener).listen(4096)?;
        let (address, (report, errors)) = (listener.local_addr()?, mpsc::channel());
        let stopping = Arc::new(AtomicBool::new(false));
        let stop = Arc::clone(&stopping);
        thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !stop.load(Ordering::Relaxed)).flatten() {
                let report = report.clone();
                thread::spawn(move || answer(&stream).map_err(|error| report.send(error)).is_ok());
            }
        });
        Ok(Self { address, errors, stopping })
    }

    /// Fails if any request so far was wrong.
    pub(super) fn check(&self) -> Result<()> {
        self.errors.try_recv().map_or(Ok(()), |error| Err(error.context("a request was damaged")))
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        // This only wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

/// A reset is no error here: the client sees it too, and the flow checker decides whether an outage explains it.
fn answer(mut stream: &TcpStream) -> Result<()> {
    let (mut seed, mut buffer, mut offset) = ([0; SEED_BYTES], [0; 4096], 0);
    while offset < SEED_BYTES {
        let Ok(count) = stream.read(&mut seed[offset..]) else { return Ok(()) };
        ensure!(count > 0, "a clean end after {offset} bytes");
        offset += count;
    }
    let FlowData { request, response } = FlowData::new(u64::from_le_bytes(seed));
    loop {
        // A write that fails uses up the reset, after which a read would look like a clean end.
        let respond = || { stream }.write_all(&response).and_then(|()| stream.shutdown(Shutdown::Write));
        if offset == request.len() && respond().is_err() {
            return Ok(());
        }
        let Ok(count) = stream.read(&mut buffer) else { return Ok(()) };
        flow_data::check(&request, offset, &buffer[..count])?;
        if count == 0 {
            return Ok(());
        }
        offset += count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pacer_rig::process::TIMEOUT;

    #[test]
    fn a_request_that_is_only_its_seed_is_answered() -> Result<()> {
        let data = (0..).map(FlowData::new).find(|data| data.request.len() == SEED_BYTES).unwrap();
        let (origin, mut response) = (Origin::start()?, Vec::new());
        let mut stream = TcpStream::connect(origin.address)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(&data.request)?;
        stream.read_to_end(&mut response)?;
        assert_eq!(response, data.response);
        origin.check()
    }
}
