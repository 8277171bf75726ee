//! The usual rules that pad each size by itself, which clustering is compared with.

/// A rule.
#[derive(Clone, Copy, Debug)]
pub enum Rounding {
    /// Up to a power of two.
    PowerOfTwo,
    /// Up to a multiple of 100 cells that each carry this many bytes.
    HundredCells(u64),
    /// Padmé (Nikitin et al., PoPETs 2019): as a float, the size has a mantissa no longer than its exponent.
    Padme,
}

impl Rounding {
    /// Every rule, for cells that carry `capacity` bytes.
    pub fn all(capacity: u64) -> [Self; 3] {
        [Self::PowerOfTwo, Self::HundredCells(capacity), Self::Padme]
    }

    /// What a report calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::PowerOfTwo => "powers of two",
            Self::HundredCells(_) => "multiples of 100 cells",
            Self::Padme => "Padmé",
        }
    }

    /// The padded size.
    pub fn pad(self, size: u64) -> u64 {
        match self {
            Self::PowerOfTwo => size.next_power_of_two(),
            Self::HundredCells(capacity) => size.max(1).next_multiple_of(100 * capacity),
            Self::Padme if size < 2 => size,
            Self::Padme => size.next_multiple_of(1 << (size.ilog2() - size.ilog2().ilog2() - 1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padme_keeps_the_top_bits() {
        assert_eq!(
            [0, 1, 2, 7, 9, 1000, 1025, 1_000_000].map(|size| Rounding::Padme.pad(size)),
            [0, 1, 2, 7, 10, 1024, 1088, 1_015_808]
        );
    }
}
