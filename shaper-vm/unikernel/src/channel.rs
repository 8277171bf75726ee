//! The control channel on the second serial port. Only [`Channel::drain`] waits.

use std::collections::VecDeque;

use pacer_abi::{MILLIS, Nanos};
use pacer_admin::{DecodeError, Decoder, Message, Reply, Request, encode};

use crate::machine::{Uart, hermit};

/// Bytes moved in one call, so that a busy line cannot hold up key agreement.
const BURST: usize = 256;

/// How long a fatal error waits for a supervisor that is not reading.
const DRAIN_TIMEOUT: Nanos = 500 * MILLIS;

pub(crate) struct Channel {
    uart: Uart,
    decoder: Decoder,
    /// At most one reply, because nothing is read until it has gone.
    unsent: VecDeque<u8>,
    active: bool,
}

impl Channel {
    pub(crate) fn new(uart: Uart) -> Self {
        Self { uart, decoder: Decoder::default(), unsent: VecDeque::new(), active: false }
    }

    pub(crate) fn send(&mut self, id: u64, reply: &Reply) {
        self.unsent.extend(encode(id, reply));
        self.active = true;
    }

    /// Sends some of the last reply or, when that has gone, reads some of the next request.
    pub(crate) fn poll(&mut self) -> Option<Result<Message<Request>, DecodeError>> {
        if !self.unsent.is_empty() {
            self.write();
            return None;
        }
        for _ in 0..BURST {
            let byte = self.uart.read()?;
            self.active = true;
            if let Some(line) = self.decoder.push(byte) {
                return Some(line);
            }
        }
        None
    }

    /// Whether bytes have moved since the last call.
    pub(crate) fn was_active(&mut self) -> bool {
        std::mem::take(&mut self.active)
    }

    /// Sends what is left, before the VM exits.
    pub(crate) fn drain(&mut self) {
        for _ in 0..DRAIN_TIMEOUT / MILLIS {
            self.write();
            if self.unsent.is_empty() && self.uart.is_idle() {
                return;
            }
            hermit::sleep(MILLIS);
        }
    }

    fn write(&mut self) {
        for _ in 0..BURST {
            if !self.unsent.front().is_some_and(|&byte| self.uart.write(byte)) {
                return;
            }
            self.unsent.pop_front();
            self.active = true;
        }
    }
}
