//! Framing: one JSON object on each line.
//!
//! A serial line has no connections, so either side may start in the middle of the other's message.
//! Each message therefore begins with a newline as well, which ends whatever came before it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of the messages. Both sides must have the same.
pub const VERSION: u32 = 1;
/// The longest line, in bytes.
pub const MAX_LINE: usize = 64 * 1024;
/// The id of a reply that answers no request. Requests start at 1.
pub const UNASKED: u64 = 0;

/// A request or a reply, with the id that pairs them.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Message<T> {
    /// Chosen by the supervisor, and repeated in the reply.
    pub id: u64,
    /// What it says.
    pub body: T,
}

/// The bytes to send for one message.
///
/// # Panics
///
/// If `body` has no JSON form. Every message of this crate has one.
pub fn encode<T: Serialize>(id: u64, body: &T) -> Vec<u8> {
    #[derive(Serialize)]
    struct Line<'a, T> {
        version: u32,
        id: u64,
        body: &'a T,
    }
    let mut line = vec![b'\n'];
    serde_json::to_writer(&mut line, &Line { version: VERSION, id, body }).expect("a message is JSON");
    line.push(b'\n');
    line
}

/// Gathers bytes into messages, in bounded memory. A bad line does not affect the next.
#[derive(Debug, Default)]
pub struct Decoder {
    line: Vec<u8>,
    too_long: bool,
}

impl Decoder {
    /// Takes one byte, and returns a message if that was its last.
    pub fn push<T: DeserializeOwned>(&mut self, byte: u8) -> Option<Result<Message<T>, DecodeError>> {
        if byte != b'\n' {
            self.too_long |= self.line.len() == MAX_LINE;
            if !self.too_long {
                self.line.push(byte);
            }
            return None;
        }
        let line = std::mem::take(&mut self.line);
        if std::mem::take(&mut self.too_long) {
            return Some(Err(DecodeError::Noise));
        }
        (!line.trim_ascii().is_empty()).then(|| decode(&line))
    }
}

fn decode<T: DeserializeOwned>(line: &[u8]) -> Result<Message<T>, DecodeError> {
    /// The two fields that every version keeps.
    #[derive(Deserialize)]
    struct Head {
        version: u32,
        id: u64,
    }
    let Head { version, id } = serde_json::from_slice(line).map_err(|_| DecodeError::Noise)?;
    if version != VERSION {
        return Err(DecodeError::Version { id, version });
    }
    serde_json::from_slice(line).map_err(|error| DecodeError::Body { id, reason: error.to_string() })
}

/// A line that holds no usable message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// It is too long, or a fragment, or no message at all.
    #[error("a line on the control channel is not a message")]
    Noise,
    /// It comes from another version of Pacer.
    #[error(
        "the other end speaks version {version} of the control channel and this one {VERSION}; \
         use an image and a `pacer` of one release"
    )]
    Version {
        /// The message's id.
        id: u64,
        /// The sender's version.
        version: u32,
    },
    /// Its body is not understood.
    #[error("a control message is not understood: {reason}")]
    Body {
        /// The message's id.
        id: u64,
        /// What is wrong with it.
        reason: String,
    },
}

impl DecodeError {
    /// The id under which to refuse the line. Noise has none, and gets no answer.
    pub fn id(&self) -> Option<u64> {
        match *self {
            Self::Noise => None,
            Self::Version { id, .. } | Self::Body { id, .. } => Some(id),
        }
    }
}
