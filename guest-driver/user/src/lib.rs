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
//! let key = key::load("alice.key")?;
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

mod cadence;
mod client;
mod clock;
mod driver;
mod error;
mod journal;
mod kernel;
mod listener;
mod roster;
mod stream;

pub use pacer_abi::{Class, DialError, Key, Leak, Ledger, Name, Schedule, Traffic};
pub use pacer_config::{Config, FileError, ShaperConfig, key, table};
pub use pacer_core::{Counters, Record, Step, TunnelInfo};

pub use crate::client::{Client, TunnelState};
pub use crate::driver::Status;
pub use crate::listener::Listener;
pub use crate::stream::Stream;
