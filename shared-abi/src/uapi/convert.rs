//! Between the arguments of the ioctls and the checked values that they stand for.
//!
//! An argument has the words that the same value has in a region, so one decoder checks both.

use core::net::SocketAddr;

use super::{
    Address, Class, ClassOptions, Credential, Dial, Holder, Name, Plain, Policy, Refusal, Refusals,
    Revocation, ServerKey, Tunnel,
};
use crate::ioctl;
use crate::message::{address, address_words};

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
    ServerKey: crate::ServerKey,
    Revocation: crate::Revocation,
    Credential: crate::Credential,
    Dial: ioctl::Dial,
    Tunnel: ioctl::TunnelInfo,
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::from_words(address_words(address))
    }
}

impl Address {
    /// What it stands for, if it is valid.
    pub fn check(&self) -> Option<SocketAddr> {
        address(&mut self.to_words::<3>().into_iter())
    }
}

impl From<Option<crate::Holder>> for Holder {
    fn from(holder: Option<crate::Holder>) -> Self {
        Self::from_words(crate::Holder::encode(holder))
    }
}

impl Holder {
    /// The client that it stands for, if any.
    pub fn check(&self) -> Option<crate::Holder> {
        crate::Holder::decode(self.to_words())
    }
}

impl From<crate::Refusal> for Refusal {
    fn from(refusal: crate::Refusal) -> Self {
        Self::from_words(refusal.encode())
    }
}

impl From<&Refusals> for crate::Refusals {
    fn from(refusals: &Refusals) -> Self {
        Self::decode(refusals.to_words())
    }
}
