//! The `pacer` binary, end to end on loopback. No test needs root.

mod admin;
mod api;
mod command;
mod credentials;
mod doctor;
mod drain;
mod failures;
mod hold;
mod host;
mod http;
mod identity;
mod launch;
mod limits;
mod presets;
mod provider;
mod record;
mod reload;
mod rig;
mod routes;
mod socks;
mod stdio;
mod tcp;
mod transfers;
mod tune;
mod unix;
mod usage;
