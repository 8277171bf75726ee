//! How often cells are acknowledged.
//!
//! A note for each cell would double the packets of a slow steady class. So between shapers of version 2, one note covers
//! several cells that come in order, as with QUIC's acknowledgement frequency (draft-ietf-quic-ack-frequency). Both ends
//! derive the limits from the class, so nothing is negotiated. A cell that shows a loss is never held.

use pacer_vocabulary::{MILLIS, Nanos, Schedule};

use crate::Terms;

/// The cells that one note covers, unless they take longer than [`MAX_HOLD`].
pub(crate) const CELLS_PER_NOTE: u8 = 5;
const MAX_HOLD: Nanos = 200 * MILLIS;
/// A quicker class can fill a path, and held acknowledgements would cost it its share beside TCP.
const MIN_SPACING: Nanos = 2 * MILLIS;

const NOTES_PER_SHIFT: u64 = 16;

/// The longest that the acknowledgement of a client's cell, or else of a server's, waits for more cells. It is 0 where
/// acknowledgements are not held.
pub(crate) fn hold(terms: &Terms, is_from_client: bool) -> Nanos {
    let Schedule::Steady(class) = terms.class.schedule else { return 0 };
    let spacing = if is_from_client { class.up_spacing } else { class.spacing };
    if terms.version < 2 || spacing < MIN_SPACING {
        0
    } else {
        (Nanos::from(CELLS_PER_NOTE) * spacing).min(MAX_HOLD)
    }
}

/// How much sooner than `delay` the note with this number acknowledges a stream of cells. `seed` is public, and differs
/// between tunnels.
///
/// Each note starts the wait for the next, so tunnels that once fell into step would stay so, and their peer would have a
/// whole delay's acknowledgements to process in one epoch. An early note now and then moves them apart.
pub(crate) fn head_start(seed: u64, note: u64, delay: Nanos) -> Nanos {
    if note % NOTES_PER_SHIFT != NOTES_PER_SHIFT - 1 {
        return 0;
    }
    let mix = |z: u64| (z ^ z >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mix(mix(seed) ^ note) >> 56) * delay) >> 8
}
