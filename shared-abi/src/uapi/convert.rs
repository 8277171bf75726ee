//! Between the arguments of the ioctls and the checked values that they stand for.
//!
//! An argument has the words that the same value has in a region, so one decoder checks both.

use super::{Class, ClassOptions, Dial, Name, Plain, Policy, Refusals, Tunnel};
use crate::ioctl;

macro_rules! conversions {
    ($($argument:ty: $checked:ty,)+) => {$(
        impl From<$checked> for $argument {
            fn from(value: $checked) -> Self {
                Self::from_words(value.encode())
            }
        }

        impl $argument {
            /// What it stands for, if it is valid.
            pub fn check(&self) -> Option<$checked> {
                <$checked>::decode(self.to_words())
            }
        }
    )+};
}

conversions! {
    Name: crate::Name,
    Class: crate::Class,
    ClassOptions: crate::ClassOptions,
    Policy: crate::Policy,
    Dial: ioctl::Dial,
    Tunnel: ioctl::TunnelInfo,
}

impl From<&crate::Refusals> for Refusals {
    fn from(refusals: &crate::Refusals) -> Self {
        Self::from_words(refusals.encode())
    }
}

impl From<&Refusals> for crate::Refusals {
    fn from(refusals: &Refusals) -> Self {
        Self::decode(refusals.to_words())
    }
}
