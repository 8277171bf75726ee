//! Shared by the property tests and the fuzz target.

use pacer_carrier::frame::{self, Deframer};

/// Reads `stream` in pieces of the sizes in `cuts`, over and over. Returns its datagrams, and whether it was refused.
///
/// Whatever the bytes, the deframer must hold less than a frame, and what it finds must be the start of the stream.
pub(crate) fn deframe(stream: &[u8], cuts: &[usize]) -> (Vec<Vec<u8>>, bool) {
    let (mut deframer, mut space) = (Deframer::default(), vec![0; frame::LONGEST]);
    let (mut rest, mut cuts, mut datagrams, mut is_refused) =
        (stream, cuts.iter().cycle(), Vec::new(), false);
    while !rest.is_empty() && !is_refused {
        let read = |space: &mut [u8]| {
            let count = cuts.next().map_or(rest.len(), |&cut| cut.clamp(1, rest.len())).min(space.len());
            space[..count].copy_from_slice(rest.split_off(..count).unwrap());
            Ok(count)
        };
        let mut found = Vec::new();
        is_refused = deframer.read(&mut space, read, |datagram| found.push(datagram)).is_err();
        datagrams.extend(found.into_iter().map(|datagram| space[datagram].to_vec()));
        assert!(deframer.held() < frame::LONGEST);
    }
    let framed = framed(&datagrams);
    assert!(stream.starts_with(&framed));
    assert!(is_refused || framed.len() + deframer.held() == stream.len());
    (datagrams, is_refused)
}

pub(crate) fn framed(datagrams: &[Vec<u8>]) -> Vec<u8> {
    let mut stream = Vec::new();
    datagrams.iter().for_each(|datagram| frame::append(&mut stream, datagram));
    stream
}
