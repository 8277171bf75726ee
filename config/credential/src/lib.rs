//! How a server key derives its credentials. Whoever issues them and the shaper that checks them both use this.
//!
//! A credential's secret is a MAC of its claims. So a server keeps no list of clients, and nobody who lacks the server
//! key can change a name or an expiry. The key for that MAC does not follow from the X25519 key, so breaking
//! X25519 gives no credential.

#![no_std]
#![forbid(unsafe_code)]

use curve25519_dalek::MontgomeryPoint;
use pacer_abi::{Claims, ClientName, Credential, Key, ServerKey};
use ring::{digest, hmac};

/// HMAC-SHA-256 of the parts, joined.
pub fn mac(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    parts.iter().for_each(|part| context.update(part));
    first(context.sign().as_ref())
}

/// The start of a message's SHA-256.
///
/// # Panics
///
/// If `N` is over 32.
pub fn digest<const N: usize>(message: &[u8]) -> [u8; N] {
    first(digest::digest(&digest::SHA256, message).as_ref())
}

fn first<const N: usize>(hash: &[u8]) -> [u8; N] {
    *hash.first_chunk().expect("SHA-256 has 32 bytes")
}

/// The server key that has this secret.
pub fn server_key(secret: Key) -> ServerKey {
    ServerKey { secret, public: MontgomeryPoint::mul_base_clamped(private_key(&secret.0)).to_bytes() }
}

/// The X25519 private key of the server key that has this secret.
pub fn private_key(server_secret: &[u8; 32]) -> [u8; 32] {
    mac(server_secret, &[b"pacer static key"])
}

/// The secret of the credential with these claims.
pub fn client_secret(server_secret: &[u8; 32], claims: &Claims) -> [u8; 32] {
    let (issued, expires) = (claims.issued.to_le_bytes(), claims.expires.to_le_bytes());
    mac(server_secret, &[b"pacer credential", &claims.name.to_bytes(), &issued, &expires])
}

/// Makes a credential. The same claims always give the same one.
pub fn issue(key: &ServerKey, claims: Claims) -> Credential {
    Credential { server: key.public, claims, secret: Key(client_secret(&key.secret.0, &claims)), service: 0 }
}

/// The number by which a client is revoked, and has its shares. Letter case makes no difference to it.
pub fn client_id(name: &ClientName) -> u64 {
    u64::from_le_bytes(digest(&name.to_bytes().map(|byte| byte.to_ascii_lowercase())))
}
