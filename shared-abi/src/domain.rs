//! The words by which a shaper and the *gate* of a mitigation domain take turns, from version 2.
//!
//! A guest in a domain never sees its region. It has a copy, which the gate brings up to date while the guest is stopped. At a
//! boundary of the tenant's interval, data *crosses* only if the gate has finished with the last crossing. Each constant but
//! [`GATED`] is the index of a word.

use crate::layout::{CLOCK, Header, Lane, Memo, at};

/// In the header, written by the shaper at each crossing: the tenant's interval.
pub const INTERVAL: usize = CLOCK + 1;
/// The same, and last: the number of that crossing's boundary, from 1.
pub const CROSSED: usize = CLOCK + 2;
/// The same: the words of events written until then.
pub const EVENTS: usize = CLOCK + 3;
/// The same: `fault` as it was then.
pub const FAULT: usize = at!(Header, shaper.commands) + 1;
/// In the header, written by the gate: the last crossing after which its guest has had a whole interval.
pub const ANSWERED: usize = at!(Header, greeting.proof) + 1;
/// The same, and before that: the words of events that the guest has read. The shaper takes note of it at the next crossing.
pub const READ: usize = ANSWERED + 1;
/// In the header of the guest's copy, written by the gate: 1.
pub const IS_COPY: usize = FAULT + 1;
/// A gate sets this bit in the greeting's version. Any other guest's greeting clears it.
pub const GATED: u64 = 1 << 32;

/// In a lane, written by the shaper if there is a gate: `taken` as of the last crossing, or 0 if the lane was not in use.
pub const TAKEN: usize = at!(Lane, settled) + 1;
/// The same for `settled`.
pub const SETTLED: usize = TAKEN + 1;
/// The same in a mailbox, for `sent`.
pub const SENT: usize = at!(Memo, sent) + 1;
