//! The shared-memory interface between a Pacer shaper and its guests.
