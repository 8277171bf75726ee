//! The `pacer` binary, end to end on loopback. No test needs root.

mod api;
mod command;
mod doctor;
mod failures;
mod http;
mod provider;
mod record;
mod reload;
mod rig;
mod socks;
mod stdio;
mod transfers;
