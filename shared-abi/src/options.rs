//! What version 2 adds to a class: phases, a cell size of its own, and how often a resting server looks for data.

use crate::class::{MAX_CELLS, is_spacing};
use crate::word::concat;
use crate::{Class, ClassError, MILLIS, Nanos, Schedule};

/// A run of slots with a spacing of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase {
    /// How many slots it has.
    pub cells: u32,
    /// From each of them to the slot that follows.
    pub spacing: Nanos,
}

/// The phases with which one direction of a lease or an exchange begins. The class's own spacing holds after the last.
///
/// They count slots and not time, so a slow path stretches a quick phase and does not waste it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Phases([u64; Self::MAX]);

impl Phases {
    /// The most phases.
    pub const MAX: usize = 4;
    /// No phase.
    pub const NONE: Self = Self([0; Self::MAX]);
    const WORDS: usize = 2 * Self::MAX;
    /// Every exchange has a copy, so a phase is packed into one word, with its cells above this many bits of spacing.
    const SPACING_BITS: u32 = 36;

    /// Checks a list of phases.
    pub fn new(phases: impl IntoIterator<Item = Phase>) -> Result<Self, ClassError> {
        let mut packed = Self::NONE;
        for (index, Phase { cells, spacing }) in phases.into_iter().enumerate() {
            let word = packed.0.get_mut(index).ok_or(ClassError("there may be at most 4 phases"))?;
            if !(1..=MAX_CELLS).contains(&cells) {
                return Err(ClassError("a phase's cells must be from 1 to 16777216"));
            }
            if !is_spacing(spacing) {
                return Err(ClassError("a phase's spacing must be from 100 ns to 60 s"));
            }
            *word = u64::from(cells) << Self::SPACING_BITS | spacing;
        }
        Ok(packed)
    }

    /// Whether there is none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// The phases in order.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Phase> + use<'_> {
        self.0.iter().take_while(|&&word| word != 0).map(|&word| Phase {
            cells: (word >> Self::SPACING_BITS) as u32,
            spacing: word & !(u64::MAX << Self::SPACING_BITS),
        })
    }

    /// The runs of slots from the one numbered `first` on, each with its length and its spacing. The last has no end.
    #[inline]
    fn runs(&self, mut first: u64, rest: Nanos) -> impl Iterator<Item = (u64, Nanos)> + use<'_> {
        let left = self.iter().filter_map(move |Phase { cells, spacing }| {
            let skipped = first.min(cells.into());
            first = first.saturating_sub(skipped);
            u64::from(cells).checked_sub(skipped).filter(|&left| left > 0).map(|left| (left, spacing))
        });
        left.chain([(u64::MAX, rest)])
    }

    /// The time from a slot to the next, if the class's own spacing is `rest`. Slots count from 0.
    #[inline]
    pub fn spacing_after(&self, slot: u64, rest: Nanos) -> Nanos {
        self.runs(slot, rest).next().map_or(rest, |(_, spacing)| spacing)
    }

    /// The time from the first slot to the one numbered `slot`.
    pub fn time_of(&self, mut slot: u64, rest: Nanos) -> Nanos {
        self.runs(0, rest).fold(0, |time: Nanos, (cells, spacing)| {
            let passed = slot.min(cells);
            slot = slot.saturating_sub(passed);
            time.saturating_add(passed.saturating_mul(spacing))
        })
    }

    /// How many slots, from the one numbered `first` on, leave less than `time` after that one.
    pub fn slots_within(&self, first: u64, mut time: Nanos, rest: Nanos) -> u64 {
        self.runs(first, rest).fold(0, |slots: u64, (cells, spacing)| {
            let passed = time.div_ceil(spacing.max(1)).min(cells);
            time = time.saturating_sub(passed.saturating_mul(spacing));
            slots.saturating_add(passed)
        })
    }

    /// The least of their spacings and `rest`.
    pub fn quickest(&self, rest: Nanos) -> Nanos {
        self.iter().map(|phase| phase.spacing).fold(rest, Nanos::min)
    }

    /// The greatest of their spacings and `rest`.
    pub fn slowest(&self, rest: Nanos) -> Nanos {
        self.iter().map(|phase| phase.spacing).fold(rest, Nanos::max)
    }

    fn encode(&self) -> [u64; Self::WORDS] {
        concat(self.iter().flat_map(|phase| [phase.cells.into(), phase.spacing]))
    }

    fn decode(words: &[u64]) -> Option<Self> {
        let used = words.as_chunks().0.iter().take_while(|&&[cells, _]| cells != 0);
        Self::new(used.map(|&[cells, spacing]| Phase { cells: cells.try_into().unwrap_or(0), spacing })).ok()
    }
}

/// The settings of a class that only version 2 of the region and of the wire protocol has. All of them are public.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClassOptions {
    /// The UDP payload of its cells, in place of the shaper's.
    pub cell_size: Option<u16>,
    /// How often a server whose lease has lapsed asks its guest for data, in place of once a lease.
    pub poll: Option<Nanos>,
    /// Those of the server's slots.
    pub phases: Phases,
    /// Those of the client's slots.
    pub up_phases: Phases,
}

impl ClassOptions {
    /// The length of encoded options.
    pub const WORDS: usize = 2 + 2 * Phases::WORDS;
    /// Those of a class that has none.
    pub const NONE: Self =
        Self { cell_size: None, poll: None, phases: Phases::NONE, up_phases: Phases::NONE };
    /// The smallest [`cell_size`](Self::cell_size), which leaves a guest 256 bytes.
    pub const MIN_CELL_SIZE: u16 = 304;
    /// The largest. Every shaper's buffers hold it.
    pub const MAX_CELL_SIZE: u16 = 1232;

    /// Checks the limits, and that the options suit the class.
    pub fn validate(&self, class: &Class) -> Result<(), ClassError> {
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(ClassError(rule)) };
        let (lease, has_start) = match class.schedule {
            Schedule::Steady(steady) => (steady.lease, steady.lease.is_some()),
            Schedule::Exchange(_) => (None, true),
        };
        let sizes = Self::MIN_CELL_SIZE..=Self::MAX_CELL_SIZE;
        require(
            self.cell_size.is_none_or(|size| sizes.contains(&size)),
            "cell_size must be from 304 to 1232",
        )?;
        require(has_start || self.phases.is_empty() && self.up_phases.is_empty(), "phases need a lease")?;
        require(
            lease.is_none_or(|lease| self.phases.slowest(self.up_phases.slowest(0)) <= lease),
            "a phase's spacing must be no longer than the lease",
        )?;
        require(self.poll.is_none() || lease.is_some(), "poll needs a lease")?;
        require(
            self.poll.zip(lease).is_none_or(|(poll, lease)| (const { 10 * MILLIS }..=lease).contains(&poll)),
            "poll must be from 10 ms to the length of the lease",
        )
    }

    /// The class with one spacing in each direction, for a shaper or a program that knows no options.
    ///
    /// It costs more, and carries all that the class with these options does. A lease keeps its quickest spacing
    /// throughout. An exchange keeps its slowest, so that no slot comes before its data.
    pub fn flatten(&self, mut class: Class) -> Class {
        match &mut class.schedule {
            Schedule::Steady(s) => {
                (s.spacing, s.up_spacing) =
                    (self.phases.quickest(s.spacing), self.up_phases.quickest(s.up_spacing));
            }
            Schedule::Exchange(e) => {
                e.spacing = self.phases.slowest(e.spacing);
                e.request_spacing = self.up_phases.slowest(e.request_spacing);
            }
        }
        class
    }

    /// The shortest time between two slots of the class, in either direction.
    pub fn least_spacing(&self, class: &Class) -> Nanos {
        self.phases.quickest(self.up_phases.quickest(class.least_spacing()))
    }

    /// `cell_size` and `poll`, with 0 for `None`. Then each direction's phases, as cells and spacing, padded with zeros.
    pub fn encode(&self) -> [u64; Self::WORDS] {
        let head = [self.cell_size.unwrap_or(0).into(), self.poll.unwrap_or(0)];
        concat(head.into_iter().chain(self.phases.encode()).chain(self.up_phases.encode()))
    }

    /// The options that encode to exactly these words, if there are any. [`validate`](Self::validate) them next.
    pub fn decode(words: [u64; Self::WORDS]) -> Option<Self> {
        let [cell_size, poll, ref phases @ ..] = words;
        let (down, up) = phases.split_at_checked(Phases::WORDS)?;
        let options = Self {
            cell_size: cell_size.try_into().ok().filter(|&size| size > 0),
            poll: Some(poll).filter(|&poll| poll > 0),
            phases: Phases::decode(down)?,
            up_phases: Phases::decode(up)?,
        };
        (options.encode() == words).then_some(options)
    }
}
