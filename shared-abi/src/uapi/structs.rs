//! The arguments of the ioctls, as they cross between a process and the kernel: not yet checked.

use super::plain::{Plain, plain_structs};

plain_structs! {
    /// The name of a class.
    #[derive(Debug)]
    pub struct Name {
        /// 1 to 32 of `[A-Za-z0-9._-]`, padded with zeros.
        pub text: [u8; 32],
    }

    /// A client's key.
    pub struct Key {
        /// The secret.
        pub bytes: [u8; 32],
    }

    /// A server's own key.
    pub struct ServerKey {
        /// The secret.
        pub secret: Key,
        /// The public key that follows from it.
        pub public_key: [u8; 32],
    }

    /// A client's credential. Times are in seconds since 1970.
    pub struct Credential {
        /// The server's public key.
        pub server: [u8; 32],
        /// 1 to 64 of `[A-Za-z0-9._@+-]`, padded with zeros.
        pub name: [u8; 64],
        /// When it was made.
        pub issued: u64,
        /// When it expires, or `u64::MAX`.
        pub expires: u64,
        /// The client's secret.
        pub secret: Key,
        /// Up to 255, for the server's application.
        pub service: u64,
    }

    /// Refuses some of one client's credentials.
    #[derive(Debug)]
    pub struct Revocation {
        /// The digest of the client's name.
        pub client: u64,
        /// Those issued before this time are refused.
        pub before: u64,
    }

    /// The client of an inward tunnel.
    #[derive(Debug)]
    pub struct Holder {
        /// A `HOLDER_` kind, or 0 if there is none.
        pub kind: u32,
        /// The index of its key, or the service that it chose with its credential.
        pub number: u32,
        /// The name in its credential.
        pub name: [u8; 64],
    }

    /// A UDP address.
    #[derive(Debug)]
    pub struct Address {
        /// IPv6, or IPv4 as `::ffff:a.b.c.d`.
        pub ip: [u8; 16],
        /// In host order.
        pub port: u32,
        /// The scope of an IPv6 address.
        pub scope: u32,
    }

    /// A class. Times are in nanoseconds. In a steady class, all from `request_cells` on is 0, except `delay`.
    #[derive(Debug)]
    pub struct Class {
        /// Its name.
        pub name: Name,
        /// The `CLASS_` flags.
        pub flags: u64,
        /// Between the server's cells.
        pub spacing: u64,
        /// Between the client's cells.
        pub up_spacing: u64,
        /// When the indicator is read. In a steady class, the lease.
        pub indicator_at: u64,
        /// The cells of a request.
        pub request_cells: u32,
        /// The cells of a response.
        pub cells: u32,
        /// From the request to the response. In a steady class, the linger.
        pub delay: u64,
        /// From the client's write to the first request slot.
        pub request_delay: u64,
        /// How long a new flow waits for a write before it starts an exchange without one.
        pub greeting_delay: u64,
        /// In bits, with `CLASS_EXTEND`.
        pub leak_budget: u64,
        /// How many exchanges each request starts, with `CLASS_ANCHORED`.
        pub calls: u64,
        /// Between those exchanges.
        pub call_spacing: u64,
        /// 0.
        pub reserved: u64,
    }

    /// A run of slots with a spacing of their own.
    #[derive(Debug)]
    pub struct Phase {
        /// How many slots it has. 0 in a phase that is not used.
        pub cells: u64,
        /// From each of them to the slot that follows.
        pub spacing: u64,
    }

    /// The further settings of a class. 0 leaves one unset.
    #[derive(Debug)]
    pub struct ClassOptions {
        /// The UDP payload of its cells.
        pub cell_size: u64,
        /// How often a server whose lease has lapsed looks for data.
        pub poll: u64,
        /// Those with which the server's slots begin.
        pub phases: [Phase; 4],
        /// Those with which the client's slots begin.
        pub up_phases: [Phase; 4],
    }

    /// The state of a device.
    #[derive(Debug)]
    pub struct Info {
        /// [`VERSION`](crate::VERSION).
        pub abi_version: u64,
        /// `ATTACHED`, `CONFIGURED` and `WRITE_BACK`.
        pub flags: u64,
        /// The bytes in a cell buffer, once attached.
        pub payload: u64,
        /// How often the driver's thread has polled.
        pub polls: u64,
    }

    /// The classes and the keys to install.
    #[derive(Debug)]
    pub struct Configuration {
        /// The address of an array of [`Class`].
        pub classes: u64,
        /// Its length.
        pub class_count: u64,
        /// The address of an array of [`Key`].
        pub keys: u64,
        /// Its length.
        pub key_count: u64,
    }

    /// The classes with their options, the keys, and what credentials need.
    #[derive(Debug)]
    pub struct FullConfiguration {
        /// The classes and the keys.
        pub base: Configuration,
        /// The address of an array of [`ClassOptions`], one for each class, or 0.
        pub options: u64,
        /// The address of an array of [`ServerKey`].
        pub server_keys: u64,
        /// Its length.
        pub server_key_count: u64,
        /// The address of an array of [`Revocation`], in ascending order.
        pub revocations: u64,
        /// Its length.
        pub revocation_count: u64,
    }

    /// The pace of the queue, and the shares of clients. A share of 0 is dynamic.
    #[derive(Debug)]
    pub struct Policy {
        /// The queue's time for each response.
        pub per_response: u64,
        /// The queue's time for each cell.
        pub per_cell: u64,
        /// Each run of this many keys is one client's.
        pub keys_per_client: u64,
        /// A client's share of flows.
        pub flows: u64,
        /// Its share of lanes.
        pub lanes: u64,
        /// Its share of tunnels.
        pub tunnels: u64,
        /// Its share of buffers, in bytes.
        pub memory: u64,
        /// A `CONGESTION_` code.
        pub congestion: u64,
        /// 1 to drain under the next configuration, and no later one.
        pub draining: u64,
    }

    /// An outward tunnel to keep up.
    pub struct Dial {
        /// Where to dial.
        pub server: Address,
        /// The client's key.
        pub key: Key,
        /// The server's class to use.
        pub class_name: Name,
    }

    /// The same, with a credential.
    pub struct CredentialDial {
        /// Where to dial.
        pub server: Address,
        /// The client's credential.
        pub credential: Credential,
        /// The server's class to use.
        pub class_name: Name,
    }

    /// A tunnel that is up.
    #[derive(Debug)]
    pub struct Tunnel {
        /// The other end, when the tunnel started.
        pub peer: Address,
        /// The class that the client named.
        pub traffic_class: Class,
        /// The bytes of payload in a cell.
        pub payload: u64,
        /// If it is inward, the index of its key in the last configuration, or `u32::MAX` if that is gone, or
        /// `KEY_CREDENTIAL`.
        pub key: u64,
    }

    /// An inward tunnel and its client.
    #[derive(Debug)]
    pub struct Client {
        /// The tunnel.
        pub tunnel: Tunnel,
        /// Its client.
        pub holder: Holder,
    }

    /// Why a flow or an outward tunnel has failed.
    #[derive(Debug)]
    pub struct Failure {
        /// A `FAILURE_` kind, or 0 if it has not.
        pub kind: u64,
        /// One of the codes of that kind.
        pub code: u64,
        /// What that code says that it is, or 0.
        pub detail: u64,
    }

    /// One kind of leak.
    #[derive(Debug)]
    pub struct LedgerEntry {
        /// Events.
        pub count: u64,
        /// The most that they reveal.
        pub bits: u64,
    }

    /// The shaper's counters, which are public, and from `flows` on the guest's, which depend on secrets.
    #[derive(Debug)]
    pub struct Counters {
        /// As in [`Traffic`](crate::Traffic::cells_sent).
        pub cells_sent: u64,
        /// As in [`Traffic`](crate::Traffic::cells_received).
        pub cells_received: u64,
        /// As in [`Traffic`](crate::Traffic::cells_lost).
        pub cells_lost: u64,
        /// As in [`Traffic`](crate::Traffic::notes_sent).
        pub notes_sent: u64,
        /// As in [`Traffic`](crate::Traffic::bytes_sent).
        pub bytes_sent: u64,
        /// As in [`Traffic`](crate::Traffic::key_renewals).
        pub key_renewals: u64,
        /// As in [`Traffic`](crate::Traffic::tunnels).
        pub tunnels: u64,
        /// As in [`Traffic`](crate::Traffic::exchanges).
        pub exchanges: u64,
        /// Flows opened.
        pub flows: u64,
        /// Flows open now.
        pub open_flows: u64,
        /// Bytes that applications wrote.
        pub bytes_written: u64,
        /// Bytes that applications read.
        pub bytes_read: u64,
        /// Cells that carried a payload.
        pub payload_cells: u64,
        /// Lost cells that the guest offered again.
        pub retransmissions: u64,
        /// Times that a flow sent bytes again because the peer's guest lacked them.
        pub repairs: u64,
        /// Responses that overran their class.
        pub overruns: u64,
        /// Flows that failed.
        pub failures: u64,
        /// Bytes of buffers in use.
        pub memory: u64,
        /// As in [`Baseline`](crate::Baseline::batches).
        pub batches: u64,
        /// As in [`Baseline`](crate::Baseline::misses).
        pub misses: u64,
        /// As in [`Baseline`](crate::Baseline::host_misses).
        pub host_misses: u64,
        /// As in [`Baseline`](crate::Baseline::absence_bits).
        pub absence_bits: u64,
        /// 0.
        pub reserved: [u64; 2],
        /// By `LEAK_` index.
        pub ledger: [LedgerEntry; 16],
    }

    /// How often one limit was met.
    #[derive(Debug)]
    pub struct Refusal {
        /// Refusals.
        pub count: u64,
        /// The other end of the last one's tunnel.
        pub peer: Address,
        /// Its client.
        pub holder: Holder,
    }

    /// How often each limit was met.
    #[derive(Debug)]
    pub struct Refusals {
        /// By `LIMIT_` index.
        pub limit: [Refusal; 16],
    }

    /// An event for the tenant's log. Its kind says which fields are used, and the others are 0.
    #[derive(Debug)]
    pub struct Notice {
        /// A `NOTICE_` kind.
        pub kind: u64,
        /// A reason.
        pub code: u64,
        /// A number.
        pub first: u64,
        /// Another number.
        pub second: u64,
        /// The class that it is about.
        pub class_name: Name,
        /// The tunnel that it is about.
        pub tunnel: Tunnel,
    }

    /// A notice, and the client that it is about.
    #[derive(Debug)]
    pub struct FullNotice {
        /// The notice.
        pub base: Notice,
        /// The client of an inward tunnel that has started or ended.
        pub holder: Holder,
    }

    /// One entry of the profiler's trace.
    #[derive(Debug)]
    pub struct Record {
        /// On `CLOCK_MONOTONIC`.
        pub time: u64,
        /// The flow, counted from 1, or 0.
        pub flow: u64,
        /// A `STEP_` code.
        pub step: u64,
        /// What that code says that it is, or 0.
        pub value: u64,
    }

    /// Room for records of the trace, or for clients.
    #[derive(Debug)]
    pub struct Records {
        /// The address of an array of [`Record`] or of [`Client`].
        pub records: u64,
        /// Its length.
        pub count: u64,
    }
}
