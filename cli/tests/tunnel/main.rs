//! The `pacer` binary, end to end on loopback. No test needs root.

mod api;
mod command;
mod failures;
mod http;
mod provider;
mod record;
mod rig;
mod transfers;
