//! Datagrams in a byte stream. Each follows its length, in two bytes of network order, as in RFC 4571.

use std::io;
use std::ops::{Range, RangeInclusive};

use pacer_engine::MAX_CELL_SIZE;

/// The bytes before each datagram.
pub const PREFIX: usize = 2;

/// The lengths that a datagram may have. Any other means that the peer is no Pacer.
pub const LENGTHS: RangeInclusive<usize> = 32..=MAX_CELL_SIZE;

/// The most bytes in a frame.
pub const LONGEST: usize = PREFIX + *LENGTHS.end();

/// Appends a datagram's frame to `stream`.
///
/// # Panics
///
/// If its length is not one of [`LENGTHS`].
pub fn append(stream: &mut Vec<u8>, datagram: &[u8]) {
    let length = u16::try_from(datagram.len()).ok().filter(|_| LENGTHS.contains(&datagram.len()));
    stream.extend(length.expect("the engine makes no datagram of this length").to_be_bytes());
    stream.extend(datagram);
}

/// Finds the datagrams of one stream, however its reads cut it. Between reads it holds less than one frame.
#[derive(Debug, Default)]
pub struct Deframer {
    partial: Vec<u8>,
}

impl Deframer {
    /// The bytes that it holds of a frame which is not yet whole.
    pub fn held(&self) -> usize {
        self.partial.len()
    }

    /// Has `read` put more of the stream into `space`, which must be longer than [`held`](Self::held), and tells `found`
    /// where in it each whole datagram lies. The end of the stream is an error, and so is a bad length.
    pub fn read(
        &mut self,
        space: &mut [u8],
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
        mut found: impl FnMut(Range<usize>),
    ) -> io::Result<()> {
        let (front, rest) = space.split_at_mut(self.held());
        let end = match read(rest)? {
            0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed it")),
            count => front.len() + count,
        };
        front.copy_from_slice(&self.partial);
        self.partial.clear();

        let mut start = 0;
        while let Some(&prefix) = space[start..end].first_chunk() {
            let length = usize::from(u16::from_be_bytes(prefix));
            if !LENGTHS.contains(&length) {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "the other end is not Pacer"));
            }
            let datagram = start + PREFIX..start + PREFIX + length;
            if datagram.end > end {
                break;
            }
            start = datagram.end;
            found(datagram);
        }
        self.partial.extend(&space[start..end]);
        Ok(())
    }
}
