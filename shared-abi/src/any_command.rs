//! The records that version 2 adds to the ring of commands.

use core::net::SocketAddr;

use crate::message::{BODY_WORDS, Body, address, index, take};
use crate::{Class, ClassOptions, Command, Credential, Name, Policy, Revocation, ServerKey};

/// From the guest to the shaper, in any version. Like a [`Command`], each is a public input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AnyCommand {
    /// One that version 1 has.
    V1(Command),
    /// Gives the next configuration a policy.
    Policy(Policy),
    /// Like [`Command::Class`], for a class with options.
    Class(Class, ClassOptions),
    /// Adds a server key to the next configuration.
    ServerKey(ServerKey),
    /// Continues the next configuration's list of revocations.
    Revoke(Revocations),
    /// Like [`Command::Dial`], with a credential.
    Dial {
        /// The guest's number for it.
        dial: u32,
        /// The server's address.
        server: SocketAddr,
        /// The client's credential.
        credential: Credential,
        /// The class of the tunnel.
        class: Name,
    },
}

/// As many revocations as one record holds, or fewer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revocations {
    entries: [Revocation; Self::MAX],
    len: usize,
}

impl Revocations {
    /// How many one record holds.
    pub const MAX: usize = BODY_WORDS / Revocation::WORDS;

    /// The first of a list.
    pub fn new(list: &[Revocation]) -> Self {
        let mut first = Self { len: list.len().min(Self::MAX), ..Self::default() };
        first.entries.iter_mut().zip(list).for_each(|(to, from)| *to = *from);
        first
    }

    /// The entries.
    pub fn as_slice(&self) -> &[Revocation] {
        self.entries.get(..self.len).unwrap_or_default()
    }

    fn decode(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        let mut decoded = Self::default();
        while let Some(client) = words.next() {
            *decoded.entries.get_mut(decoded.len)? = Revocation::decode([client, words.next()?])?;
            decoded.len = decoded.len.wrapping_add(1);
        }
        Some(decoded)
    }
}

impl AnyCommand {
    /// Whether its record must be wiped once it is read.
    pub(crate) fn holds_key(&self) -> bool {
        matches!(
            self,
            Self::V1(Command::Key(_) | Command::Dial { .. }) | Self::ServerKey(_) | Self::Dial { .. }
        )
    }

    /// Writes the body and returns the kind.
    pub(crate) fn encode(&self, body: &mut Body) -> u32 {
        match self {
            Self::V1(command) => (command.encode(body), body),
            Self::Policy(policy) => (7, body.put(&policy.encode())),
            Self::Class(class, options) => (8, body.put(&class.encode()).put(&options.encode())),
            Self::ServerKey(key) => (9, body.put(&key.encode())),
            Self::Revoke(list) => {
                (10, list.as_slice().iter().fold(body, |body, entry| body.put(&entry.encode())))
            }
            &Self::Dial { dial, server, ref credential, class } => {
                (11, body.put(&[dial.into()]).address(server).put(&credential.encode()).put(&class.encode()))
            }
        }
        .0
    }

    pub(crate) fn decode(version: u32, kind: u32, words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        let command = match (version, kind) {
            (2.., 7) => Self::Policy(Policy::decode(take(words)?)?),
            (2.., 8) => {
                let (class, options) = (Class::decode(take(words)?)?, ClassOptions::decode(take(words)?)?);
                options.validate(&class).ok()?;
                Self::Class(class, options)
            }
            (2.., 9) => Self::ServerKey(ServerKey::decode(take(words)?)?),
            (2.., 10) => Self::Revoke(Revocations::decode(words)?),
            (2.., 11) => Self::Dial {
                dial: index(words)?,
                server: address(words)?,
                credential: Credential::decode(take(words)?)?,
                class: Name::decode(take(words)?)?,
            },
            _ => Self::V1(Command::decode(kind, words)?),
        };
        words.next().is_none().then_some(command)
    }
}

impl From<Command> for AnyCommand {
    fn from(command: Command) -> Self {
        Self::V1(command)
    }
}
