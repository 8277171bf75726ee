//! The byte with which a server accepts or refuses a destination.

use std::fmt;

/// The status ahead of a destination's bytes.
pub(super) const ACCEPTED: u8 = 0;

/// Any other status. No bytes follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Refusal(pub(super) u8);

impl Refusal {
    pub(super) const VERSION: Self = Self(1);
    pub(super) const MALFORMED: Self = Self(2);
    pub(super) const NO_LIST: Self = Self(3);
    pub(super) const NOT_ALLOWED: Self = Self(4);
    pub(super) const UNRESOLVED: Self = Self(5);
    pub(super) const UNREACHABLE: Self = Self(6);
    pub(super) const PRIVATE: Self = Self(16);
    pub(super) const UNIDENTIFIED: Self = Self(17);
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
            Self::PRIVATE => {
                "its address is private or the server's own, and takes an --allow with that address or its network"
            }
            Self::UNIDENTIFIED => {
                "it is a back end that believes what it is told of a client, and this flow would not be identified"
            }
            Self(code) => return write!(f, "reason {code}, which takes a newer Pacer to explain"),
        })
    }
}

impl std::error::Error for Refusal {}
