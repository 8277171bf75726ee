//! What one flow carries. Its first bytes are a seed, from which both ends know all the rest.

use anyhow::{Result, bail, ensure};
use fastrand::Rng;

/// The classes of an honest tenant. They are slow, so that a busy machine makes no response late.
pub(super) const CLASSES: &str = r#"
[class.default]
request_delay = "100ms"
request_cells = 2
delay = "1s"
spacing = "20ms"
cells = 6
overrun = "extend"
leak_budget = 1000000000

[class.stream]
steady = true
spacing = "50ms"
up_spacing = "200ms"
lease = "1s"
"#;

pub(super) const SEED_BYTES: usize = size_of::<u64>();

pub(super) struct FlowData {
    pub(super) request: Vec<u8>,
    pub(super) response: Vec<u8>,
}

impl FlowData {
    /// Some responses outgrow their exchange or their lease, which then has to be extended.
    pub(super) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let most = if rng.u8(..8) == 0 { 30_000 } else { 6000 };
        let (mut request, mut response) = (vec![0; rng.usize(SEED_BYTES..2000)], vec![0; rng.usize(1..most)]);
        rng.fill(&mut request);
        rng.fill(&mut response);
        request[..SEED_BYTES].copy_from_slice(&seed.to_le_bytes());
        Self { request, response }
    }
}

/// Checks the result of one read at `offset`, where no bytes mean a clean end.
pub(super) fn check(expected: &[u8], offset: usize, read: &[u8]) -> Result<()> {
    let whole = expected.len();
    ensure!(!read.is_empty() || offset == whole, "a clean end after {offset} of {whole} bytes");
    match (offset..).zip(read).find(|&(at, byte)| expected.get(at) != Some(byte)) {
        Some((at, _)) => bail!("a wrong byte at {at} of {whole}"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_and_nothing_else_passes() {
        let verdict = |offset, read: &[u8]| check(b"abc", offset, read).map_err(|error| error.to_string());
        assert_eq!(verdict(1, b"bc"), Ok(()));
        assert_eq!(verdict(3, b""), Ok(()));
        assert_eq!(verdict(2, b""), Err("a clean end after 2 of 3 bytes".into()));
        assert_eq!(verdict(1, b"bx"), Err("a wrong byte at 2 of 3".into()));
        assert_eq!(verdict(2, b"cd"), Err("a wrong byte at 3 of 3".into()));
    }
}
