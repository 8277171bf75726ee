//! A virtual function of the Intel 82576 or I350, with a transmit queue for each transmitter and no offloads.
//!
//! One receive queue gets every frame, since the host leaves receive-side scaling off for a function.
//!
//! The function owns only its rings. Its address and filters belong to the host's driver for the
//! physical function (PF), and are asked for through a mailbox.

mod mailbox;
mod registers;
mod rings;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;
use core::time::Duration;

pub(crate) use registers::Bar;
pub(crate) use rings::TxRing;

use crate::pci::Function;
use crate::watchdog::Watchdog;
use crate::{ETHERNET_HEADER, Error, MAX_MTU, Mac, Nic, Platform, Reset, ResetCause, TxQueue};
use mailbox::Mailbox;
use registers::*;
use rings::RxRing;

/// The MTU with an Ethernet header, a VLAN tag and a CRC.
const MAX_FRAME: u16 = 9022;
const _: () = assert!(MAX_FRAME as usize == MAX_MTU + ETHERNET_HEADER + 4 + 4);

const NO_ANSWER: Error = Error::VirtualFunction(
    "the host's igb driver does not answer: bring its interface up (ip link set DEV up)",
);

/// A kind of function.
pub(crate) struct Model {
    pub(crate) id: (u16, u16),
    pub(crate) name: &'static str,
    queues: u16,
    too_few_queues: &'static str,
}

/// They also differ in the byte order of a stripped VLAN tag in a receive descriptor, which the driver never reads.
pub(crate) const MODELS: [Model; 2] = [
    Model {
        id: (0x8086, 0x10ca),
        name: "82576-vf",
        queues: 2,
        too_few_queues: "an 82576's has two transmit queues, and each transmitter needs its own: set `cpus` to 3",
    },
    Model {
        id: (0x8086, 0x1520),
        name: "i350-vf",
        queues: 1,
        too_few_queues: "an I350's has one transmit queue, and each transmitter needs its own: set `cpus` to 2",
    },
];

pub(crate) fn start<P: Platform>(
    card: &Function<P>,
    model: &Model,
    fallback: Mac,
    queues: u16,
) -> Result<IgbVf<Bar>, Error> {
    if queues > model.queues {
        return Err(Error::VirtualFunction(model.too_few_queues));
    }
    let bar = || Ok(Bar { mapping: card.map(0, 0, BAR_SIZE, 4)?, delay: P::delay });
    let (registers, for_queues) = (bar()?, (0..queues).map(|_| bar()).collect::<Result<_, _>>()?);
    card.enable();
    IgbVf::new::<P>(registers, for_queues, fallback)
}

pub(crate) struct IgbVf<R> {
    registers: R,
    mailbox: Mailbox,
    mac: Mac,
    tx: Vec<TxRing<R>>,
    rx: RxRing,
    /// False from a reset until this function has restarted.
    running: bool,
    /// Whether the PF has answered since the last attempt to restart.
    pf_answers: bool,
    watchdog: Watchdog,
    /// The message that sets the multicast filter.
    filter: Vec<u32>,
    filter_state: FilterState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FilterState {
    Unsent,
    Sent,
    Set,
}

impl<R: Registers> IgbVf<R> {
    /// `for_queues` has a handle on the registers for each transmit queue.
    fn new<P: Platform>(registers: R, for_queues: Vec<R>, fallback: Mac) -> Result<Self, Error> {
        let watchdog = Watchdog::new(for_queues.len());
        let tx =
            for_queues.into_iter().zip(0..).map(|(registers, number)| TxRing::new::<P>(registers, number));
        let mut nic = Self {
            registers,
            mailbox: Mailbox::default(),
            mac: fallback,
            tx: tx.collect::<Result<_, _>>()?,
            rx: RxRing::new::<P>()?,
            running: false,
            pf_answers: false,
            watchdog,
            filter: mailbox::set_multicast(&[]),
            filter_state: FilterState::Unsent,
        };
        // A ping from the PF can overwrite a message in either direction.
        nic.restart().or_else(|_| nic.restart()).or_else(|_| nic.restart())?;
        Ok(nic)
    }

    pub(crate) fn tx_queues(&mut self) -> &mut [TxRing<R>] {
        &mut self.tx
    }

    fn restart(&mut self) -> Result<(), Error> {
        self.reset()?;
        let reply = self.mailbox.request(&mut self.registers, &[mailbox::RESET]).ok_or(NO_ANSWER)?;
        if reply.accepted() && reply.mac() != [0; 6] {
            self.mac = reply.mac();
        } else {
            let refusal = "the host refused an address: assign one (ip link set DEV vf N mac ADDRESS)";
            self.request_accepted(&mailbox::set_mac(self.mac), refusal)?;
        }
        self.request_accepted(
            &[mailbox::SET_MAX_FRAME, MAX_FRAME.into()],
            "the host refused the frame size",
        )?;
        let filter = self.filter.clone();
        self.request_accepted(&filter, "the host refused the multicast filter")?;
        self.filter_state = FilterState::Set;
        self.tx.iter_mut().try_for_each(TxRing::start)?;
        self.rx.start(&mut self.registers)?;
        self.tx.iter_mut().for_each(|tx| tx.is_open = true);
        self.running = true;
        Ok(())
    }

    fn reset(&mut self) -> Result<(), Error> {
        let Self { registers, mailbox, tx, .. } = self;
        registers.write(CTRL, CTRL_RESET);
        registers.wait(|registers| (!mailbox.pf_is_resetting(registers)).then_some(())).ok_or(NO_ANSWER)?;
        registers.write(EIMC, ALL_VECTORS);
        registers.write(RX + DCTL, 0);
        tx.iter_mut().for_each(TxRing::stop);
        // DMA in flight ends, and the PF sees the reset before the next message.
        registers.delay(Duration::from_millis(10));
        mailbox.take_pf_reset(registers);
        Ok(())
    }

    /// Keeps the card from sending what it still holds. Unlike a restart, this does not block, and needs no PF.
    fn stop(&mut self, cause: ResetCause) {
        if core::mem::take(&mut self.running) {
            self.tx.iter_mut().for_each(TxRing::stop);
            self.registers.write(RX + DCTL, 0);
            self.registers.write(CTRL, CTRL_RESET);
            self.watchdog.record_reset(cause, self.tx.iter_mut().map(TxRing::clear).sum());
        }
    }

    /// Returns whether there is a link. The card sends nothing without one, so it is stopped if it holds frames.
    fn check_link(&mut self) -> bool {
        let status = self.registers.read(STATUS);
        // A card that is gone reads as all ones.
        let is_present = status != u32::MAX;
        if is_present {
            self.read_mailbox();
        }
        let is_up = is_present && status & STATUS_LINK_UP != 0;
        if !is_up && self.tx.iter_mut().any(|tx| tx.oldest_held().is_some()) {
            self.stop(ResetCause::LinkLost);
        }
        is_up
    }

    /// Asks the PF for a sign of life, and does not wait for it. A restart would wait a second for a PF that is down.
    fn is_pf_ready(&mut self) -> bool {
        if !self.pf_answers && !self.mailbox.pf_is_resetting(&mut self.registers) {
            self.mailbox.try_send(&mut self.registers, &[mailbox::RESET]);
            self.read_mailbox();
        }
        core::mem::take(&mut self.pf_answers)
    }

    fn poll(&mut self, limit: usize, keep: impl FnMut(usize) -> bool, take: impl FnMut(&mut [u8])) -> usize {
        if self.running && self.filter_state == FilterState::Unsent {
            self.send_filter();
        }
        self.tx[0].reclaim();
        if self.running { self.rx.poll(&mut self.registers, limit, keep, take) } else { 0 }
    }

    fn request_accepted(&mut self, message: &[u32], refusal: &'static str) -> Result<(), Error> {
        let reply = self.mailbox.request(&mut self.registers, message).ok_or(NO_ANSWER)?;
        if reply.accepted() { Ok(()) } else { Err(Error::VirtualFunction(refusal)) }
    }

    fn read_mailbox(&mut self) {
        if self.mailbox.take_pf_reset(&mut self.registers) {
            self.stop(ResetCause::Host);
        }
        if let Some(message) = self.mailbox.try_receive(&mut self.registers) {
            self.pf_answers |= !self.running && message.answers(mailbox::RESET);
            if !message.clear_to_send() {
                self.stop(ResetCause::Host);
            }
            if self.filter_state == FilterState::Sent && message.answers(mailbox::SET_MULTICAST) {
                self.filter_state = FilterState::Set;
            }
        }
    }

    fn send_filter(&mut self) {
        self.read_mailbox();
        if self.running && self.mailbox.try_send(&mut self.registers, &self.filter).is_some() {
            self.filter_state = FilterState::Sent;
        }
    }
}

impl<R: Registers> Nic for IgbVf<R> {
    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        MAX_MTU
    }

    fn link_up(&mut self) -> bool {
        if !self.check_link() {
            return false;
        }
        if !self.running {
            return self.is_pf_ready() && self.restart().is_ok();
        }
        if self.filter_state != FilterState::Set {
            self.send_filter();
        }
        self.running
    }

    fn watch(&mut self, now: u64) -> Option<Reset> {
        let progress = self.watchdog.check(self.tx.iter_mut().map(TxRing::oldest_held), now);
        if progress.is_hang(|| self.check_link()) {
            self.stop(ResetCause::Hung);
        }
        self.watchdog.take_reset()
    }

    fn set_multicast(&mut self, groups: &[Mac]) {
        self.filter = mailbox::set_multicast(groups);
        self.filter_state = FilterState::Unsent;
        self.send_filter();
    }

    fn room(&mut self) -> usize {
        self.tx[0].room()
    }

    fn stage(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.tx[0].stage(len, fill)
    }

    #[inline]
    fn release(&mut self) {
        self.tx[0].release();
    }

    fn receive(&mut self, limit: usize, take: impl FnMut(&mut [u8])) -> usize {
        self.poll(limit, |_| true, take)
    }

    fn is_backlogged(&self) -> bool {
        self.running && self.rx.is_backlogged()
    }

    fn peek(&self, see: impl FnMut(&[u8])) {
        self.rx.peek(see);
    }

    fn receive_chosen(&mut self, count: usize, keep: impl FnMut(usize) -> bool, take: impl FnMut(&mut [u8])) {
        self.poll(count, keep, take);
    }
}
