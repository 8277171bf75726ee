//! Indices and instants, each with a type of its own so that none can be passed for another.

use pacer_vocabulary::Nanos;

macro_rules! id {
    ($doc:literal, $name:ident) => {
        #[doc = $doc]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(pub u32);

        impl $name {
            /// Its place in a table.
            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

id!("One of a tenant's tunnels, and its mailbox. It is used again after the tunnel ends.", TunnelId);
id!("One of a tenant's lanes, and the exchange that has it.", LaneId);
id!("A client that has a tunnel up. It is used again after its last one ends.", ClientId);
id!("A guest's number for an outward tunnel that the shaper keeps up.", DialId);

/// A time on the shaper's clock. A plain [`Nanos`] is a duration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub Nanos);

impl Instant {
    pub(crate) const NEVER: Self = Self(Nanos::MAX);

    /// The time that has passed since `earlier`, or 0 if that is later.
    #[inline]
    pub fn since(self, earlier: Self) -> Nanos {
        self.0.saturating_sub(earlier.0)
    }

    #[inline]
    pub(crate) fn saturating_sub(self, duration: Nanos) -> Self {
        Self(self.0.saturating_sub(duration))
    }
}

impl core::ops::Add<Nanos> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, duration: Nanos) -> Self {
        Self(self.0 + duration)
    }
}
