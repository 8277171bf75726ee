//! The flags and codes in the arguments of the ioctls.

macro_rules! codes {
    ($($(#[$doc:meta])+ $name:ident = $value:expr;)+) => {
        $($(#[$doc])+ pub const $name: u64 = $value;)+

        /// The name and the value of every code, for the test of the C header.
        #[doc(hidden)]
        pub const CODES: &[(&str, u64)] = &[$((stringify!($name), $name)),+];
    };
}

codes! {
    // The flags of `Info`.
    /// A live shaper has accepted the guest.
    ATTACHED = 1 << 0;
    /// The shaper has the last configuration.
    CONFIGURED = 1 << 1;
    /// The region is mapped write-back.
    WRITE_BACK = 1 << 2;
    /// The shaper speaks version 1, and so has no use for options, a policy or credentials.
    OLD_SHAPER = 1 << 3;

    // The kinds of `Holder`.
    /// It has a shared key.
    HOLDER_KEY = 1;
    /// It has a credential.
    HOLDER_CREDENTIAL = 2;
    /// The `key` of a `Tunnel` whose client has a credential.
    KEY_CREDENTIAL = crate::ioctl::TunnelInfo::CREDENTIAL as u64;
    /// The most tunnels that `IOC_CLIENTS` lists.
    MAX_LISTED = 1024;

    // The detail of `UNREACHABLE_FORBIDDEN`, for a credential.
    /// It has expired.
    DENIED_EXPIRED = 1;
    /// It has been revoked.
    DENIED_REVOKED = 2;
    /// The shaper is too old for it.
    DENIED_OLD_SHAPER = 3;

    // The flags of `Class`.
    /// It is a steady class.
    CLASS_STEADY = 1 << 0;
    /// A response goes to the application as it arrives.
    CLASS_IMMEDIATE = 1 << 1;
    /// `indicator_at` is set.
    CLASS_INDICATED = 1 << 2;
    /// An indicator may name it.
    CLASS_NAMEABLE = 1 << 3;
    /// It has a lease.
    CLASS_LEASED = 1 << 4;
    /// An overrun extends the exchange.
    CLASS_EXTEND = 1 << 5;
    /// Its exchanges start when the client, itself a server, receives a request.
    CLASS_ANCHORED = 1 << 6;

    // The congestion control of `Policy`.
    /// BBR.
    CONGESTION_BBR = 0;
    /// CUBIC.
    CONGESTION_CUBIC = 1;

    // The kinds of `Failure`.
    /// The flow was reset, with a `RESET_` code.
    FAILURE_RESET = 1;
    /// Its tunnel ended, with an `ENDED_` code.
    FAILURE_TUNNEL_ENDED = 2;
    /// The guest lost its shaper, with a `DETACHED_` code.
    FAILURE_DETACHED = 3;
    /// The tunnel is not up, with an `UNREACHABLE_` code.
    FAILURE_UNREACHABLE = 4;

    // Why a flow was reset.
    /// An application aborted it.
    RESET_ABORTED = 1;
    /// The response overran its class.
    RESET_OVERRUN = 2;
    /// Some bytes did not reach the other end.
    RESET_GAP = 3;
    /// One end ran out of buffer memory, or the client has its share.
    RESET_NO_MEMORY = 4;
    /// A guest broke the protocol.
    RESET_PROTOCOL = 5;
    /// The other end stopped answering.
    RESET_UNANSWERED = 6;
    /// The other end has no room for it, or has restarted.
    RESET_UNKNOWN = 7;
    /// No exchange of its anchored class came in time.
    RESET_UNCALLED = 8;
    /// Its request waited too long for a busy server, or kept missing its slots.
    RESET_UNSENT = 9;

    // Why a tunnel ended.
    /// It was closed at this end.
    ENDED_CLOSED = 1;
    /// The peer closed it.
    ENDED_PEER_CLOSED = 2;
    /// The peer fell silent, or has restarted.
    ENDED_SILENCE = 3;
    /// Notes arrive but cells do not.
    ENDED_STALLED = 4;
    /// Its key was revoked.
    ENDED_REVOKED = 5;
    /// It ran out of packet or exchange numbers.
    ENDED_EXHAUSTED = 6;

    // Why the guest lost its shaper.
    /// No shaper is running.
    DETACHED_NO_SHAPER = 1;
    /// It serves other versions. The detail is newest << 32 | oldest.
    DETACHED_VERSION = 2;
    /// It restarted.
    DETACHED_RESTARTED = 3;
    /// The region is corrupt.
    DETACHED_CORRUPT = 4;
    /// The guest has no memory for a region of this size.
    DETACHED_NO_MEMORY = 5;
    /// It cut the guest off. The detail is a `FAULT_` code.
    DETACHED_CUT_OFF = 6;

    // Why the shaper cut the guest off.
    /// The guest speaks a version of the interface that the shaper does not.
    FAULT_VERSION = 1;
    /// The guest published an impossible index.
    FAULT_INDEX = 2;
    /// The guest sent a malformed command.
    FAULT_COMMAND = 3;
    /// The guest named a cell that does not exist.
    FAULT_CELL = 4;
    /// The guest stopped reading its events.
    FAULT_OVERFLOW = 5;

    // Why an outward tunnel is not up.
    /// The server does not answer.
    UNREACHABLE_SILENCE = 1;
    /// The server has no such class.
    UNREACHABLE_UNKNOWN_CLASS = 2;
    /// There is no room for another tunnel, or this key has its share of tunnels or lanes.
    UNREACHABLE_FULL = 3;
    /// The server's cells are larger than this shaper's.
    UNREACHABLE_CELL_SIZE = 4;
    /// The provider does not allow this tunnel.
    UNREACHABLE_FORBIDDEN = 5;

    // Why the shaper left out a class or a key.
    /// A class's spacing is below the provider's minimum.
    REJECTED_SPACING = 1;
    /// There are too many classes.
    REJECTED_TOO_MANY_CLASSES = 2;
    /// There are too many keys.
    REJECTED_TOO_MANY_KEYS = 3;

    // The kinds of `Notice`.
    /// A shaper has accepted the guest.
    NOTICE_ATTACHED = 1;
    /// The guest lost its shaper: a `DETACHED_` code, and its detail in `first`.
    NOTICE_DETACHED = 2;
    /// `tunnel` is up.
    NOTICE_TUNNEL_UP = 3;
    /// The tunnel with `tunnel.peer` ended: an `ENDED_` code.
    NOTICE_TUNNEL_DOWN = 4;
    /// An attempt to dial failed: an `UNREACHABLE_` code.
    NOTICE_DIAL_FAILED = 5;
    /// A response of `first` bytes or more overran `class_name`, which holds `second`.
    NOTICE_TOO_LARGE = 6;
    /// A response in `class_name` was late by `first` nanoseconds.
    NOTICE_LATE = 7;
    /// An indicator for `class_name` came too late.
    NOTICE_LATE_INDICATOR = 8;
    /// The shaper left out a class or a key: a `REJECTED_` code.
    NOTICE_REJECTED = 9;

    // The steps of `Record`. Each description's number is the record's value.
    /// A flow opened, in the class with this number.
    STEP_OPEN = 1;
    /// This many more bytes arrived.
    STEP_ARRIVAL = 2;
    /// All request slots have arrived.
    STEP_ANCHOR = 3;
    /// The application wrote this many bytes.
    STEP_WRITE = 4;
    /// The application named the class with this number.
    STEP_INDICATOR = 5;
    /// The application ended its stream.
    STEP_CLOSE = 6;
    /// The response overran its class.
    STEP_OVERRUN = 7;
    /// This many records found no room.
    STEP_DROPPED = 8;
    /// The flow that just opened shares the steady tunnel with this number.
    STEP_TUNNEL = 9;

    // The indices of `Counters::ledger`.
    /// [`Leak::MissedDeadline`](crate::Leak::MissedDeadline).
    LEAK_MISSED_DEADLINE = 0;
    /// [`Leak::LeaseRenewal`](crate::Leak::LeaseRenewal).
    LEAK_LEASE_RENEWAL = 1;
    /// [`Leak::RequestSpill`](crate::Leak::RequestSpill).
    LEAK_REQUEST_SPILL = 2;
    /// [`Leak::Reset`](crate::Leak::Reset).
    LEAK_RESET = 3;
    /// [`Leak::LateIndicator`](crate::Leak::LateIndicator).
    LEAK_LATE_INDICATOR = 4;
    /// [`Leak::ImmediateRelease`](crate::Leak::ImmediateRelease).
    LEAK_IMMEDIATE_RELEASE = 5;
    /// [`Leak::LateClose`](crate::Leak::LateClose).
    LEAK_LATE_CLOSE = 6;
    /// [`Leak::Extension`](crate::Leak::Extension).
    LEAK_EXTENSION = 7;
    /// [`Leak::Interval`](crate::Leak::Interval).
    LEAK_INTERVAL = 8;
    /// [`Leak::Misprediction`](crate::Leak::Misprediction).
    LEAK_MISPREDICTION = 9;

    // The indices of `Refusals::limit`.
    /// [`Limit::Tunnels`](crate::Limit::Tunnels).
    LIMIT_TUNNELS = 0;
    /// [`Limit::ClientTunnels`](crate::Limit::ClientTunnels).
    LIMIT_CLIENT_TUNNELS = 1;
    /// [`Limit::Lanes`](crate::Limit::Lanes).
    LIMIT_LANES = 2;
    /// [`Limit::ClientLanes`](crate::Limit::ClientLanes).
    LIMIT_CLIENT_LANES = 3;
    /// [`Limit::Flows`](crate::Limit::Flows).
    LIMIT_FLOWS = 4;
    /// [`Limit::ClientFlows`](crate::Limit::ClientFlows).
    LIMIT_CLIENT_FLOWS = 5;
    /// [`Limit::Memory`](crate::Limit::Memory).
    LIMIT_MEMORY = 6;
    /// [`Limit::ClientMemory`](crate::Limit::ClientMemory).
    LIMIT_CLIENT_MEMORY = 7;
    /// [`Limit::Wait`](crate::Limit::Wait).
    LIMIT_WAIT = 8;
    /// [`Limit::Expired`](crate::Limit::Expired).
    LIMIT_EXPIRED = 9;
    /// [`Limit::Revoked`](crate::Limit::Revoked).
    LIMIT_REVOKED = 10;
    /// [`Limit::Stale`](crate::Limit::Stale).
    LIMIT_STALE = 11;
}
