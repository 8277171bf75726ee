//! Flows that name their destination: `connect --socks` at one end, and `serve --allow` at the other.
//!
//! Whether a flow starts with a destination is never guessed from its bytes. A SOCKS client dials with a key
//! derived from its own, or with its credential and another service number, so the handshake settles it for the whole tunnel, and nothing that an application
//! writes into a plain tunnel can pass for a destination.
//!
//! ```text
//! up:    version (1)  port (2 bytes, big-endian)  length (1 byte)  host  the application's bytes
//! down:  status (1 byte: 0, or a refusal)  the destination's bytes
//! ```
//!
//! Each header is sent together with the bytes after it, and the client does not wait for the status: in an exchange
//! class, a header on its own would cost a whole exchange.

#[cfg(target_os = "linux")]
mod allow;
pub(crate) mod client;
mod destination;
mod http_connect;
pub(crate) mod pattern;
#[cfg(target_os = "linux")]
pub(crate) mod server;
mod status;

use pacer_user::{ClientKey, Credential, Holder, Key};
use ring::hmac;

#[cfg(target_os = "linux")]
pub use self::allow::{AllowList, AllowRule};
pub(crate) use self::destination::Destination;

/// The service of a tunnel whose flows name their destinations.
const DESTINATIONS: u8 = 1;

/// The key that the holder of `key` dials with to use SOCKS.
pub fn socks_key(key: &Key) -> Key {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key.0), b"pacer destinations");
    let mut derived = Key::default();
    derived.0.copy_from_slice(tag.as_ref());
    derived
}

/// The two keys that a server installs for one client: `key`, and then its [`socks_key`]. A server that allows no
/// destination needs both too, to tell a SOCKS client why it is refused.
pub fn listener_keys(key: &Key) -> [Key; 2] {
    [*key, socks_key(key)]
}

/// What the holder of `key`, of either kind, dials with to use SOCKS.
pub fn for_destinations(key: &ClientKey) -> ClientKey {
    match *key {
        ClientKey::Shared(key) => socks_key(&key).into(),
        ClientKey::Credential(credential) => Credential { service: DESTINATIONS, ..credential }.into(),
    }
}

/// Whether a tunnel was dialled [`for_destinations`]. With a shared key, that is the second of its [`listener_keys`].
pub(crate) fn names_destinations(holder: Holder) -> bool {
    match holder {
        Holder::Key(index) => index % 2 == 1,
        Holder::Credential { service, .. } => service == DESTINATIONS,
    }
}
