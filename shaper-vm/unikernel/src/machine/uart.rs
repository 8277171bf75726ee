//! The second serial port, a 16550, polled. Hermit has the first.

#![allow(unsafe_code, reason = "port I/O")]

use x86_64::instructions::port::Port;

const COM2: u16 = 0x2f8;

#[derive(Clone, Copy)]
enum Register {
    Data = 0,
    InterruptEnable = 1,
    FifoControl = 2,
    LineControl = 3,
    LineStatus = 5,
    Scratch = 7,
}

/// While set, the first two registers hold the divisor of the baud rate.
const DIVISOR_LATCH: u8 = 0x80;
const EIGHT_BITS: u8 = 0x03;
/// On, emptied, and 14 bytes deep.
const FIFOS: u8 = 0xc7;

const DATA_READY: u8 = 0x01;
const HAS_ROOM: u8 = 0x20;
const IDLE: u8 = 0x40;

pub(crate) struct Uart(());

impl Uart {
    /// Sets the port to 115,200 baud with no interrupts, if it is there.
    pub(crate) fn com2() -> Option<Self> {
        let mut uart = Self(());
        for (register, value) in [
            (Register::LineControl, DIVISOR_LATCH),
            (Register::Data, 1),
            (Register::InterruptEnable, 0),
            (Register::LineControl, EIGHT_BITS),
            (Register::InterruptEnable, 0),
            (Register::FifoControl, FIFOS),
            (Register::Scratch, 0x5a),
        ] {
            uart.set(register, value);
        }
        (uart.get(Register::Scratch) == 0x5a).then_some(uart)
    }

    pub(crate) fn read(&mut self) -> Option<u8> {
        self.is(DATA_READY).then(|| self.get(Register::Data))
    }

    /// Returns whether there was room.
    pub(crate) fn write(&mut self, byte: u8) -> bool {
        self.is(HAS_ROOM).then(|| self.set(Register::Data, byte)).is_some()
    }

    /// Whether all that was written has left.
    pub(crate) fn is_idle(&mut self) -> bool {
        self.is(IDLE)
    }

    fn is(&mut self, status: u8) -> bool {
        self.get(Register::LineStatus) & status != 0
    }

    fn get(&mut self, register: Register) -> u8 {
        // SAFETY: the port's registers have no effect on memory.
        unsafe { Port::new(COM2 + register as u16).read() }
    }

    fn set(&mut self, register: Register, value: u8) {
        // SAFETY: as in `get`.
        unsafe { Port::new(COM2 + register as u16).write(value) }
    }
}
