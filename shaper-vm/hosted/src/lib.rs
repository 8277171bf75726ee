//! The Pacer shaper as a Linux process.
