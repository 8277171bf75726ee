//! Flows that name their destination: `connect --socks` at one end, and `serve --allow` at the other.
//!
//! Whether a flow starts with a destination is never guessed from its bytes. A SOCKS client dials with a key
//! derived from its own, so the handshake settles it for the whole tunnel, and nothing that an application
//! writes into a plain tunnel can pass for a destination.
//!
//! ```text
//! up:    version (1)  port (2 bytes, big-endian)  length (1 byte)  host  the application's bytes
//! down:  status (1 byte: 0, or a refusal)  the destination's bytes
//! ```
//!
//! Neither travels alone or waits for the other, since in an exchange class that would cost an exchange.

pub(crate) mod allow;
mod destination;
pub(crate) mod server;
pub(crate) mod socks;

use std::fmt;

use pacer_user::Key;
use ring::hmac;

/// The key of the tunnels in which the holder of `key` names destinations.
pub(crate) fn key(key: &Key) -> Key {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key.0), b"pacer destinations");
    let mut derived = Key::default();
    derived.0.copy_from_slice(tag.as_ref());
    derived
}

/// The status ahead of a destination's bytes.
const ACCEPTED: u8 = 0;

/// Any other status, which is all that its stream holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Refusal(u8);

impl Refusal {
    const VERSION: Self = Self(1);
    const MALFORMED: Self = Self(2);
    const NO_LIST: Self = Self(3);
    const NOT_ALLOWED: Self = Self(4);
    const UNRESOLVED: Self = Self(5);
    const UNREACHABLE: Self = Self(6);
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::VERSION => "the two ends name destinations differently; run the same Pacer at both",
            Self::MALFORMED => "the destination is not a host and a port",
            Self::NO_LIST => "`pacer serve` has no --allow; give it one, or connect without --socks",
            Self::NOT_ALLOWED => "no --allow of `pacer serve` covers it",
            Self::UNRESOLVED => "the server cannot resolve the name",
            Self::UNREACHABLE => "the server cannot connect to it",
            Self(code) => return write!(f, "reason {code}, which takes a newer Pacer to explain"),
        })
    }
}

impl std::error::Error for Refusal {}
