//! Credentials: a server with a key of its own admits clients that it has no list of.
//!
//! These are only the values that cross the region. The crate `pacer-credential` derives them.

use core::fmt;

use crate::class::{pack, unpack};
use crate::message::take;
use crate::uapi::Plain;
use crate::word::{concat, join, split};
use crate::{Key, text, uapi};

/// The most server keys that a guest may install. A second one lets a server change keys without an outage.
pub const MAX_SERVER_KEYS: usize = 4;
/// The most revocations that a guest may install.
pub const MAX_REVOCATIONS: usize = 16_384;

/// A client's name: 1 to 64 ASCII letters, digits and `.`, `_`, `-`, `@` or `+`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientName([u8; 64]);

impl ClientName {
    /// Checks a name.
    pub fn new(name: &str) -> Option<Self> {
        Self::from_bytes(text::pad(name)?)
    }

    /// Checks a name that is padded with zeros.
    pub fn from_bytes(bytes: [u8; 64]) -> Option<Self> {
        text::is_name(&bytes, b"._-@+").then_some(Self(bytes))
    }

    /// The name, padded with zeros.
    pub fn to_bytes(self) -> [u8; 64] {
        self.0
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        text::unpad(&self.0)
    }

    fn encode(self) -> [u64; 8] {
        self.0.to_words()
    }

    fn decode(words: [u64; 8]) -> Option<Self> {
        Self::from_bytes(Plain::from_words(words))
    }
}

impl fmt::Display for ClientName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for ClientName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

/// A server's own key, from which it issues credentials.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServerKey {
    /// What the file holds.
    pub secret: Key,
    /// The X25519 public key that follows from it. The guest supplies it, since computing it would hold up an epoch.
    pub public: [u8; 32],
}

impl ServerKey {
    /// Its length in words.
    pub const WORDS: usize = 8;

    /// Its fields in order.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        concat(pack(self.secret.0).into_iter().chain(pack(self.public)))
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(words: [u64; Self::WORDS]) -> Option<Self> {
        let words = &mut words.into_iter();
        Some(Self { secret: Key(unpack(take(words)?)), public: unpack(take(words)?) })
    }
}

/// What a server vouches for in a credential. Times are in seconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claims {
    /// Whose it is.
    pub name: ClientName,
    /// When it was made.
    pub issued: u64,
    /// From when on it is refused, or [`NEVER`](Self::NEVER).
    pub expires: u64,
}

impl Claims {
    /// The expiry of a credential that has none.
    pub const NEVER: u64 = u64::MAX;
}

/// What a client needs to dial a server that has a [`ServerKey`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credential {
    /// The server's public key.
    pub server: [u8; 32],
    /// The client's name and the expiry.
    pub claims: Claims,
    /// What the server key derives from the claims.
    pub secret: Key,
    /// The client's choice for one tunnel, which the server's application gets in its [`Holder`]. It is 0 in a file.
    pub service: u8,
}

impl Credential {
    /// Its length in words.
    pub const WORDS: usize = 19;

    /// Its fields in order.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        let Claims { name, issued, expires } = self.claims;
        let claims = name.encode().into_iter().chain([issued, expires]);
        concat(
            pack(self.server)
                .into_iter()
                .chain(claims)
                .chain(pack(self.secret.0))
                .chain([self.service.into()]),
        )
    }

    /// The inverse of [`encode`](Self::encode), if the words are valid.
    pub fn decode(words: [u64; Self::WORDS]) -> Option<Self> {
        let words = &mut words.into_iter();
        Some(Self {
            server: unpack(take(words)?),
            claims: Claims {
                name: ClientName::decode(take(words)?)?,
                issued: words.next()?,
                expires: words.next()?,
            },
            secret: Key(unpack(take(words)?)),
            service: words.next()?.try_into().ok()?,
        })
    }
}

/// What a client dials with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKey {
    /// A key that the server holds too.
    Shared(Key),
    /// A credential that the server has issued.
    Credential(Credential),
}

impl ClientKey {
    /// Overwrites this copy's secret with zeros.
    pub fn wipe(&mut self) {
        let (Self::Shared(secret) | Self::Credential(Credential { secret, .. })) = self;
        secret.wipe();
    }
}

impl Default for ClientKey {
    fn default() -> Self {
        Self::Shared(Key::default())
    }
}

impl From<Key> for ClientKey {
    fn from(key: Key) -> Self {
        Self::Shared(key)
    }
}

impl From<Credential> for ClientKey {
    fn from(credential: Credential) -> Self {
        Self::Credential(credential)
    }
}

/// Refuses some of one client's credentials. A list of them is in ascending order of `client`, without repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revocation {
    /// A digest of the client's name.
    pub client: u64,
    /// Those issued before this time are refused.
    pub before: u64,
}

impl Revocation {
    /// Its length in words.
    pub const WORDS: usize = 2;

    /// Its fields in order.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        [self.client, self.before]
    }

    /// The inverse of [`encode`](Self::encode), unless it would refuse nothing.
    pub fn decode([client, before]: [u64; Self::WORDS]) -> Option<Self> {
        (before > 0).then_some(Self { client, before })
    }

    /// Whether a list is in order, and each entry is valid.
    pub fn is_list(list: &[Self]) -> bool {
        list.is_sorted_by(|a, b| a.client < b.client) && list.iter().all(|entry| entry.before > 0)
    }

    /// Whether a list refuses this client's credential of this time.
    pub fn covers(list: &[Self], client: u64, issued: u64) -> bool {
        let entry = list.binary_search_by_key(&client, |entry| entry.client).ok().and_then(|at| list.get(at));
        entry.is_some_and(|entry| issued < entry.before)
    }
}

/// The client at the other end of an inward tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// It has the shared key with this index.
    Key(u32),
    /// It has a credential.
    Credential {
        /// The name in that.
        name: ClientName,
        /// As in [`Credential::service`].
        service: u8,
    },
}

impl Holder {
    /// Its length in words.
    pub const WORDS: usize = 9;

    /// A `HOLDER_` kind and a number in one word, and then the name. `None` is all 0.
    pub fn encode(holder: Option<Self>) -> [u64; Self::WORDS] {
        let (kind, number, name) = match holder {
            None => (0, 0, [0; 8]),
            Some(Self::Key(index)) => (uapi::HOLDER_KEY, index, [0; 8]),
            Some(Self::Credential { name, service }) => {
                (uapi::HOLDER_CREDENTIAL, service.into(), name.encode())
            }
        };
        concat([join(number, 0) | kind].into_iter().chain(name))
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode([first, name @ ..]: [u64; Self::WORDS]) -> Option<Self> {
        let (number, kind) = split(first);
        match kind.into() {
            uapi::HOLDER_KEY => Some(Self::Key(number)),
            uapi::HOLDER_CREDENTIAL => {
                Some(Self::Credential { name: ClientName::decode(name)?, service: number.try_into().ok()? })
            }
            _ => None,
        }
    }
}

crate::coded! {
    /// Why a dial with a credential is [`Forbidden`](crate::DialError::Forbidden).
    #[non_exhaustive]
    Denial {
        Expired = 1 => "the credential has expired",
        Revoked = 2 => "the credential has been revoked",
        OldShaper = 3 => "the provider's shaper is too old for credentials",
    }
}
