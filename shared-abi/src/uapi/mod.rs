//! The interface of `/dev/pacerN`: its ioctls, their arguments and their codes.
//!
//! `guest-driver/include/pacer.h` says the same in C, with `pacer_` or `PACER_` before each name, and a test compares
//! the two. No argument has padding or a pointer, so each has one layout in 32-bit and 64-bit processes.

mod codes;
mod convert;
mod plain;
mod structs;

use core::marker::PhantomData;

pub use self::codes::*;
pub use self::plain::Plain;
pub use self::structs::*;

/// The type byte of every ioctl. Linux's `ioctl-number.rst` lists no other user of it.
pub const IOC_TYPE: u32 = 0xb9;
/// The type byte of version 0.1.0, which CXL uses too.
pub const LEGACY_TYPE: u32 = 0xce;
/// The last ioctl that version 0.1.0 has.
const LAST_LEGACY: u32 = 16;

/// The direction of an ioctl whose argument, if it has one, is passed by value.
#[derive(Clone, Copy, Debug)]
pub enum ByValue {}
/// The direction of an ioctl whose argument the driver reads: `_IOW`.
#[derive(Clone, Copy, Debug)]
pub enum In {}
/// The direction of an ioctl whose argument the driver writes: `_IOR`.
#[derive(Clone, Copy, Debug)]
pub enum Out {}

/// An ioctl with the direction `D`, whose argument points at a `T`.
#[derive(Clone, Copy, Debug)]
pub struct Ioctl<D, T = ()> {
    number: u32,
    argument: PhantomData<(D, T)>,
}

impl<D, T> Ioctl<D, T> {
    /// Linux's generic encoding.
    #[expect(clippy::cast_possible_truncation, reason = "an argument is a few kilobytes at most")]
    const fn new(direction: u32, index: u32) -> Self {
        let number = direction << 30 | (size_of::<T>() as u32) << 16 | IOC_TYPE << 8 | index;
        Self { number, argument: PhantomData }
    }

    /// The number to give `ioctl`.
    pub const fn number(&self) -> u32 {
        self.number
    }

    /// Its number in version 0.1.0, if that has it.
    pub const fn legacy_number(&self) -> Option<u32> {
        retype(self.number, IOC_TYPE, LEGACY_TYPE)
    }
}

/// The present number of an ioctl that version 0.1.0 numbers `number`. Any other number is returned as it is.
pub fn from_legacy(number: u32) -> u32 {
    retype(number, LEGACY_TYPE, IOC_TYPE).unwrap_or(number)
}

const fn retype(number: u32, from: u32, to: u32) -> Option<u32> {
    if number >> 8 & 0xff == from && number & 0xff <= LAST_LEGACY {
        Some(number ^ (from ^ to) << 8)
    } else {
        None
    }
}

const fn io(index: u32) -> Ioctl<ByValue> {
    Ioctl::new(0, index)
}

const fn iow<T: Plain>(index: u32) -> Ioctl<In, T> {
    Ioctl::new(1, index)
}

const fn ior<T: Plain>(index: u32) -> Ioctl<Out, T> {
    Ioctl::new(2, index)
}

macro_rules! ioctls {
    ($($(#[$doc:meta])+ $name:ident: $type:ty = $value:expr;)+) => {
        $($(#[$doc])+ pub const $name: $type = $value;)+

        /// The name, the number and the legacy number of every ioctl, for the test of the C header.
        #[doc(hidden)]
        pub const IOCTLS: &[(&str, u32, Option<u32>)] =
            &[$((stringify!($name), $name.number(), $name.legacy_number())),+];
    };
}

ioctls! {
    /// Describes the device.
    IOC_INFO: Ioctl<Out, Info> = ior(1);
    /// Replaces the classes and the keys. Needs `CAP_NET_ADMIN`.
    IOC_CONFIGURE: Ioctl<In, Configuration> = iow(2);
    /// Makes a new descriptor the device's one listener.
    IOC_LISTEN: Ioctl<ByValue> = io(3);
    /// Returns a descriptor for a listener's next flow. The argument is `O_NONBLOCK` and `O_CLOEXEC`.
    IOC_ACCEPT: Ioctl<ByValue> = io(4);
    /// Makes a new descriptor an outward tunnel. Needs `CAP_NET_ADMIN`.
    IOC_DIAL: Ioctl<In, Dial> = iow(5);
    /// Returns a descriptor for a new flow in a tunnel. The argument is as for [`IOC_ACCEPT`].
    IOC_CONNECT: Ioctl<ByValue> = io(6);
    /// Ends the stream that this side of a flow writes.
    IOC_SHUTDOWN: Ioctl<ByValue> = io(7);
    /// Resets a flow.
    IOC_ABORT: Ioctl<ByValue> = io(8);
    /// Waits until the peer's guest has confirmed all that was written to a flow.
    IOC_DRAIN: Ioctl<ByValue> = io(9);
    /// Names the class of a flow's response: the traffic indicator.
    IOC_INDICATE: Ioctl<In, Name> = iow(10);
    /// Describes an outward tunnel, or the tunnel of a flow.
    IOC_TUNNEL: Ioctl<Out, Tunnel> = ior(11);
    /// Gets the reason why a flow or an outward tunnel has failed, in more detail than `errno`.
    IOC_FAILURE: Ioctl<Out, Failure> = ior(12);
    /// Gets the shaper's counters, the guest's, and the ledger.
    IOC_COUNTERS: Ioctl<Out, Counters> = ior(13);
    /// Takes the next notice for the tenant's log. Needs `CAP_NET_ADMIN`.
    IOC_NOTICE: Ioctl<Out, Notice> = ior(14);
    /// Starts the profiler's trace with room for this many records, or stops it with 0. Needs `CAP_NET_ADMIN`.
    IOC_TRACE: Ioctl<In, u64> = iow(15);
    /// Takes records of the trace, and returns how many. Needs `CAP_NET_ADMIN`.
    IOC_READ_TRACE: Ioctl<In, Records> = iow(16);
    /// Has an outward tunnel's leases start only at multiples of this many nanoseconds, or at any time with 0.
    IOC_LEASE_GRID: Ioctl<In, u64> = iow(17);
    /// Sets the policy for the next [`IOC_CONFIGURE`] and all later ones. Needs `CAP_NET_ADMIN`.
    IOC_POLICY: Ioctl<In, Policy> = iow(18);
    /// Gets how often each limit was met. Needs `CAP_NET_ADMIN`.
    IOC_REFUSALS: Ioctl<Out, Refusals> = ior(19);
    /// Like [`IOC_CONFIGURE`], with the classes' options, server keys and revocations. Needs `CAP_NET_ADMIN`.
    IOC_CONFIGURE_FULL: Ioctl<In, FullConfiguration> = iow(20);
    /// Gets the options of an outward tunnel's class.
    IOC_CLASS_OPTIONS: Ioctl<Out, ClassOptions> = ior(21);
    /// Like [`IOC_DIAL`], with a credential. Needs `CAP_NET_ADMIN`.
    IOC_DIAL_CREDENTIAL: Ioctl<In, CredentialDial> = iow(22);
    /// Gets the client that opened a flow.
    IOC_HOLDER: Ioctl<Out, Holder> = ior(23);
    /// Lists inward tunnels, up to [`MAX_LISTED`], and returns how many. Needs `CAP_NET_ADMIN`.
    IOC_CLIENTS: Ioctl<In, Records> = iow(24);
    /// Like [`IOC_NOTICE`], with the client. Needs `CAP_NET_ADMIN`.
    IOC_NOTICE_FULL: Ioctl<Out, FullNotice> = ior(25);
}
