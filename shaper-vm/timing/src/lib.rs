//! The cycle clock and the masked release of a batch.
