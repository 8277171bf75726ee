// SPDX-License-Identifier: MIT OR Apache-2.0

//! A device's node, `/dev/pacerN`.

use kernel::{
    prelude::*,
    str::CString,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

use crate::{abstractions::miscdevice::Registration, descriptor::Descriptor, device::Device};

/// A bit for each number in use.
static NUMBERS: Atomic<u64> = Atomic::new(0);

/// The N of a `/dev/pacerN`, held until it is dropped.
struct Number(u32);

impl Number {
    fn take() -> Result<Self> {
        let mut used = NUMBERS.load(Relaxed);
        loop {
            let lowest_free = used.trailing_ones();
            let bit = 1u64.checked_shl(lowest_free).ok_or(ENOSPC)?;
            match NUMBERS.cmpxchg(used, used | bit, Relaxed) {
                Ok(_) => return Ok(Self(lowest_free)),
                Err(now) => used = now,
            }
        }
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        NUMBERS.fetch_sub(1 << self.0, Relaxed);
    }
}

/// The fields drop in order, so a number is free only once its node is gone.
pub(crate) struct Node {
    _registration: Registration<Descriptor>,
    number: Number,
}

impl Node {
    pub(crate) fn register(parent: &kernel::device::Device, device: Arc<Device>) -> Result<Self> {
        let number = Number::take()?;
        let name = CString::try_from_fmt(fmt!("pacer{}", number.0))?;
        Ok(Self {
            _registration: Registration::new(parent, name, device)?,
            number,
        })
    }

    pub(crate) fn number(&self) -> u32 {
        self.number.0
    }
}

#[kunit_tests(pacer_node)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_distinct_and_the_lowest_free_is_reused() -> Result {
        let (first, second) = (Number::take()?, Number::take()?);
        let lowest = first.0;
        assert!(lowest < second.0);
        drop(first);
        assert_eq!(Number::take()?.0, lowest);
        Ok(())
    }

    #[test]
    fn numbers_run_out() -> Result {
        let mut taken = KVec::new();
        while let Ok(number) = Number::take() {
            taken.push(number, GFP_KERNEL)?;
        }
        assert_eq!(taken.last().map(|number| number.0), Some(63));
        Ok(())
    }
}
