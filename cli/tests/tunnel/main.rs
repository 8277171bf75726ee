//! The `pacer` binary, end to end on loopback. No test needs root.

mod api;
mod command;
mod failures;
mod provider;
mod rig;
mod transfers;
