//! The TCP server behind every tenant. It checks each request, and answers as the script says.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Error, Result, ensure};
use pacer_rig::tcp::ANY_PORT;
use socket2::SockRef;

use super::script::{self, SEED_BYTES, Script};

pub(super) struct Origin {
    pub(super) address: SocketAddr,
    complaints: Receiver<Error>,
    stopping: Arc<AtomicBool>,
}

impl Origin {
    pub(super) fn start() -> Result<Self> {
        let listener = TcpListener::bind(ANY_PORT)?;
        SockRef::from(&listener).listen(4096)?;
        let (address, (complain, complaints)) = (listener.local_addr()?, mpsc::channel());
        let stopping = Arc::new(AtomicBool::new(false));
        let stop = Arc::clone(&stopping);
        thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !stop.load(Ordering::Relaxed)).flatten() {
                let complain = complain.clone();
                thread::spawn(move || answer(&stream).map_err(|error| complain.send(error)).is_ok());
            }
        });
        Ok(Self { address, complaints, stopping })
    }

    /// Fails if any request so far was wrong.
    pub(super) fn check(&self) -> Result<()> {
        self.complaints.try_recv().map_or(Ok(()), |error| Err(error.context("a request was damaged")))
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        // This only wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

/// A reset is no error here: the client sees it too, and the audit says whether it had a cause.
fn answer(mut stream: &TcpStream) -> Result<()> {
    let (mut seed, mut buffer, mut offset) = ([0; SEED_BYTES], [0; 4096], 0);
    while offset < SEED_BYTES {
        let Ok(count) = stream.read(&mut seed[offset..]) else { return Ok(()) };
        ensure!(count > 0, "a clean end after {offset} bytes");
        offset += count;
    }
    let Script { request, response } = Script::new(u64::from_le_bytes(seed));
    loop {
        // A write that fails uses up the reset, after which a read would look like a clean end.
        let respond = || { stream }.write_all(&response).and_then(|()| stream.shutdown(Shutdown::Write));
        if offset == request.len() && respond().is_err() {
            return Ok(());
        }
        let Ok(count) = stream.read(&mut buffer) else { return Ok(()) };
        script::check(&request, offset, &buffer[..count])?;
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
        let script = (0..).map(Script::new).find(|script| script.request.len() == SEED_BYTES).unwrap();
        let (origin, mut response) = (Origin::start()?, Vec::new());
        let mut stream = TcpStream::connect(origin.address)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(&script.request)?;
        stream.read_to_end(&mut response)?;
        assert_eq!(response, script.response);
        origin.check()
    }
}
