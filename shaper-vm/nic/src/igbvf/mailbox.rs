//! The mailbox to the physical function (PF), and the messages that Linux's `igb` takes through it.

use alloc::vec;
use alloc::vec::Vec;

use super::registers::{MAILBOX, MAILBOX_MEMORY, Registers};
use crate::Mac;

// The control register.
const REQUEST: u32 = 1 << 0;
const ACKNOWLEDGE: u32 = 1 << 1;
const VF_OWNS: u32 = 1 << 2;
const PF_WROTE: u32 = 1 << 4;
const PF_RESETTING: u32 = 1 << 6;
const PF_WAS_RESET: u32 = 1 << 7;

// A message's first word.
pub(super) const RESET: u32 = 1;
pub(super) const SET_MAC: u32 = 2;
pub(super) const SET_MULTICAST: u32 = 3;
pub(super) const SET_MAX_FRAME: u32 = 5;
const CLEAR_TO_SEND: u32 = 1 << 29;
const ACCEPTED: u32 = 1 << 31;

/// The start of a message from the PF.
#[derive(Clone, Copy)]
pub(super) struct Message([u32; 3]);

impl Message {
    pub(super) fn answers(self, request: u32) -> bool {
        self.0[0] & 0xffff == request & 0xffff
    }

    pub(super) fn accepted(self) -> bool {
        self.0[0] & ACCEPTED != 0
    }

    /// Whether the PF still counts this function as started. The answer to `RESET` does not say.
    pub(super) fn clear_to_send(self) -> bool {
        self.0[0] & CLEAR_TO_SEND != 0
    }

    pub(super) fn mac(self) -> Mac {
        let ([a, b, c, d], [e, f, ..]) = (self.0[1].to_le_bytes(), self.0[2].to_le_bytes());
        [a, b, c, d, e, f]
    }
}

pub(super) fn set_mac([a, b, c, d, e, f]: Mac) -> [u32; 3] {
    [SET_MAC, u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, 0, 0])]
}

/// The filter matches an address's last 12 bits. A message holds 30 of these hashes; a count above
/// that makes the PF pass all multicast.
pub(super) fn set_multicast(groups: &[Mac]) -> Vec<u32> {
    let count = u8::try_from(groups.len()).unwrap_or(u8::MAX);
    let hash = |group: &Mac| u32::from(group[5]) << 4 | u32::from(group[4]) >> 4;
    let mut message = vec![SET_MULTICAST | u32::from(count) << 16];
    message.extend(groups.chunks(2).take(15).map(|pair| hash(&pair[0]) | pair.get(1).map_or(0, hash) << 16));
    message
}

/// Reading the control register clears its events, so they are kept here until handled.
#[derive(Default)]
pub(super) struct Mailbox {
    events: u32,
}

impl Mailbox {
    pub(super) fn pf_is_resetting(&mut self, registers: &mut impl Registers) -> bool {
        self.control(registers) & PF_RESETTING != 0
    }

    /// Whether the PF has begun or ended a reset since the last call.
    pub(super) fn take_pf_reset(&mut self, registers: &mut impl Registers) -> bool {
        let reset = self.control(registers) & (PF_RESETTING | PF_WAS_RESET) != 0;
        self.events &= !PF_WAS_RESET;
        reset
    }

    /// Sends a message, overwriting any that is unread, unless the PF holds the mailbox.
    pub(super) fn try_send(&mut self, registers: &mut impl Registers, message: &[u32]) -> Option<()> {
        self.lock(registers)?;
        self.events &= !PF_WROTE;
        for (index, &word) in message.iter().enumerate() {
            registers.write(MAILBOX_MEMORY + 4 * index, word);
        }
        registers.write(MAILBOX, REQUEST);
        Some(())
    }

    pub(super) fn try_receive(&mut self, registers: &mut impl Registers) -> Option<Message> {
        if self.control(registers) & PF_WROTE == 0 {
            return None;
        }
        self.lock(registers)?;
        self.events &= !PF_WROTE;
        let words = core::array::from_fn(|index| registers.read(MAILBOX_MEMORY + 4 * index));
        registers.write(MAILBOX, ACKNOWLEDGE);
        Some(Message(words))
    }

    /// Sends a message and waits for its answer, ignoring the PF's pings.
    pub(super) fn request(&mut self, registers: &mut impl Registers, message: &[u32]) -> Option<Message> {
        registers.wait(|registers| self.try_send(registers, message))?;
        registers.wait(|registers| self.try_receive(registers).filter(|reply| reply.answers(message[0])))
    }

    /// The next write of the control register unlocks.
    fn lock(&mut self, registers: &mut impl Registers) -> Option<()> {
        registers.write(MAILBOX, VF_OWNS);
        (self.control(registers) & VF_OWNS != 0).then_some(())
    }

    fn control(&mut self, registers: &mut impl Registers) -> u32 {
        let value = registers.read(MAILBOX) | self.events;
        self.events = value & (PF_WROTE | PF_WAS_RESET);
        value
    }
}
