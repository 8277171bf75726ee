//! A tunnel's mailbox: the latest *memo*, a few words that the guest wants its peer to see.
//!
//! The shaper copies the memo into notes and dummies, which are sent anyway. The mailbox is a sequence lock
//! whose reader never retries: a memo that is being rewritten is simply left out of that packet.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::word::{Word, copy_in, copy_out, join, split};

/// The words of a mailbox that the guest writes.
#[derive(Debug)]
pub struct Mailbox<'a, W> {
    /// The tunnel's serial in the high half and the memo's edition in the low half; 0 when there is no memo.
    pub edition: &'a W,
    /// The memo.
    pub text: &'a [W],
}

impl<W: Word> Mailbox<'_, W> {
    /// Withdraws the memo.
    pub fn clear(&self) {
        self.edition.store(0, Relaxed);
    }

    /// Replaces the memo. `edition` differs from those before it.
    pub fn post(&self, serial: u32, edition: u32, text: &[[u8; 8]]) {
        self.clear();
        W::fence(Release);
        copy_in(self.text, text);
        self.edition.store(join(serial, edition), Release);
    }

    /// Copies the memo out and returns its edition, unless that is `except`. On `None`, `text` is garbage.
    #[inline]
    pub fn read(&self, serial: u32, except: Option<u32>, text: &mut [[u8; 8]]) -> Option<u32> {
        let before = self.edition.load(Acquire);
        let (tag, edition) = split(before);
        if tag != serial || except == Some(edition) {
            return None;
        }
        copy_out(self.text, text);
        W::fence(Acquire);
        (self.edition.load(Relaxed) == before).then_some(edition)
    }
}
