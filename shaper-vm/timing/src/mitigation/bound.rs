//! Bounds on what mitigated timing reveals, and how they compose.

/// Binary places in a [`Bits`].
const PLACES: u32 = 16;

/// An upper bound on a leak: the logarithm of how many timings an observer can tell apart. It rounds up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bits(u64);

impl Bits {
    /// N·log(M + 1): each of N epochs ends at one of M requests, or never.
    pub fn of_epochs(epochs: u64, requests: u64) -> Self {
        Self(log2(u128::from(requests) + 1).saturating_mul(epochs))
    }

    /// Mitigators side by side leak no more than their sum.
    pub fn parallel(parts: impl IntoIterator<Item = Self>) -> Self {
        Self(parts.into_iter().fold(0, |sum, part| sum.saturating_add(part.0)))
    }

    /// A chain leaks no more of its first stage's secrets than that stage does, if each later stage sees only
    /// the output of the one before. A later stage's own secrets count in [`parallel`](Self::parallel).
    pub fn sequential(stages: impl IntoIterator<Item = Self>) -> Self {
        stages.into_iter().next().unwrap_or_default()
    }

    /// In whole bits, for the ledger.
    pub fn ceil(self) -> u64 {
        self.0.div_ceil(1 << PLACES)
    }
}

impl From<Bits> for f64 {
    fn from(bits: Bits) -> Self {
        bits.0 as f64 / f64::from(1u32 << PLACES)
    }
}

/// The logarithm of 1 to 2⁶⁴, rounded up. Each squaring of the mantissa yields one binary place.
fn log2(n: u128) -> u64 {
    const ONE: u128 = 1 << 62;
    let (mut log, mut mantissa) = (u64::from(n.ilog2()), (n * ONE).div_ceil(1 << n.ilog2()));
    for _ in 0..PLACES {
        mantissa = (mantissa * mantissa).div_ceil(ONE);
        log *= 2;
        if mantissa >= 2 * ONE {
            (log, mantissa) = (log + 1, mantissa.div_ceil(2));
        }
    }
    log + u64::from(mantissa > ONE)
}
