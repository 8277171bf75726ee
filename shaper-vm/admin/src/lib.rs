//! The control channel between a shaper and its supervisor. Only the provider can reach it.
//!
//! The supervisor sends a [`Request`] and the shaper answers with a [`Reply`] that has the same id.
//! No key crosses the channel, and nothing that depends on a secret: guests install their keys
//! through their own regions.
//!
//! ```
//! use pacer_admin::{Decoder, Message, Request, encode};
//!
//! let line = encode(7, &Request::Hello);
//! let mut decoder = Decoder::default();
//! let heard: Vec<_> = line.iter().filter_map(|&byte| decoder.push(byte)).collect();
//! assert_eq!(heard, [Ok(Message { id: 7, body: Request::Hello })]);
//! ```

#![forbid(unsafe_code)]

mod address;
mod line;
mod message;
pub mod mirror;

pub use address::{Cidr, CidrError};
pub use line::{DecodeError, Decoder, MAX_LINE, Message, UNASKED, VERSION, encode};
pub use message::{MAX_REGIONS, Ready, Reply, Request, Settings, Status, Tenant, TenantStatus};
