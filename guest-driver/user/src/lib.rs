//! Listen, connect and give traffic indicators through Pacer, from tokio.
//!
//! A [`Listener`] accepts flows and a [`Client`] opens them. Each flow is a [`Stream`], which reads
//! and writes like a TCP connection while the packets that carry it keep to a public schedule.
//!
//! ```no_run
//! use pacer_user::{Client, Name, ShaperConfig, key};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # async fn fetch() -> std::io::Result<()> {
//! let key = key::load_client("alice.key")?;
//! let server = ([127, 0, 0, 1], 7443).into();
//! let client = Client::dial(server, key, Name::DEFAULT, &ShaperConfig::client())?;
//!
//! let mut stream = client.connect()?;
//! stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
//! let mut response = Vec::new();
//! stream.read_to_end(&mut response).await?;
//! # Ok(())
//! # }
//! ```
//!
//! Each listener and client spawns one task, which hands cells to the shaper before their slots.
//! Blocking that task's thread never changes the wire, but it can make a response late, and a late
//! response is reset. Tunnels, overruns and failures are logged through `tracing`.
//!
//! Keys are wiped where Pacer keeps them. The copies that parsing a file leaves on the heap are wiped only by an
//! allocator that clears what is freed, such as the crate `zeroizing-alloc`.
//!
//! Without the default feature `hosted` no shaper is linked, and listeners and clients use the device of a guest VM.
//!
//! On Windows and macOS there are only clients, each with a shaper in its process.

#![cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "listeners and devices need Linux"))]

#[cfg(target_os = "linux")]
mod class_table;
mod client;
#[cfg_attr(not(target_os = "linux"), path = "portable/clock.rs")]
mod clock;
#[cfg(target_os = "linux")]
mod device;
mod dial;
mod dial_log;
mod driver;
mod error;
#[cfg_attr(not(target_os = "linux"), path = "portable/kernel.rs")]
mod kernel;
#[cfg(target_os = "linux")]
mod listener;
mod names;
mod notices;
#[cfg(target_os = "linux")]
mod pci;
mod poll_interval;
mod race;
#[cfg(target_os = "linux")]
mod readiness;
mod refusals;
mod splice;
mod status;
mod stream;
mod uplink;

pub use pacer_abi::{
    Baseline, Claims, Class, ClassOptions, ClientKey, ClientName, Congestion, Credential, Denial, DialError,
    Holder, Key, Leak, Ledger, Limit, Name, Phase, Phases, Policy, Refusal, Refusals, Schedule, ServerKey,
    Traffic,
};
pub use pacer_config::{ClassSet, FileError, Keyring, RevocationList, key, load_classes, table};
#[cfg(feature = "hosted")]
pub use pacer_config::{Config, ShaperConfig};
pub use pacer_core::{Counters, Record, Step, TunnelInfo};
#[cfg(feature = "hosted")]
pub use pacer_hosted::carrier::Fallback;

pub use crate::client::Client;
#[cfg(target_os = "linux")]
pub use crate::device::{Examination, Route, examine};
#[cfg(target_os = "linux")]
pub use crate::listener::Listener;
pub use crate::names::Caller;
pub use crate::race::ATTEMPT_DELAY;
pub use crate::status::{Status, TunnelState};
pub use crate::stream::Stream;
