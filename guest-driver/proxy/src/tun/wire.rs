//! What an IP flow carries. Numbers are big-endian, and nothing here does I/O.
//!
//! ```text
//! up:    IP_FLOW (1)  device id (8)  frames
//! down:  status (1: 0, or a refusal)  assignment (40)  frames
//!
//! assignment:  IPv4 client (4)  IPv4 server (4)  IPv6 client (16)  IPv6 server (16); zeros for a family not in use
//! frame:       0  sent at (4)  length (2)  packet
//!              1  received (4)  sent at (4)  received at (4)  stall (4)
//! ```
//!
//! Times are milliseconds on the clock of the end that took them. They wrap, as does the count of bytes received.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fmt, io};

use super::packet::is_routable;

/// Where other flows have the version of their destination. So a server that knows no IP flows answers
/// [`Refusal::VERSION`].
pub(crate) const IP_FLOW: u8 = 0x81;
/// The status ahead of an assignment.
pub(super) const ACCEPTED: u8 = 0;
/// The largest packet. One may span cells, so this can be Ethernet's, whatever the path.
pub(super) const MTU: usize = 1500;
/// The frame of the largest packet.
pub(super) const MAX_FRAME: usize = 7 + MTU;

const PACKET: u8 = 0;
const REPORT: u8 = 1;

/// Tells one client's machines apart.
pub(super) type DeviceId = [u8; 8];

/// A status other than [`ACCEPTED`]. No bytes follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Refusal(pub(super) u8);

impl Refusal {
    pub(super) const VERSION: Self = Self(1);
    pub(super) const NO_DEVICE: Self = Self(64);
    pub(super) const NOT_STEADY: Self = Self(65);
    pub(super) const NO_ADDRESS: Self = Self(66);
    pub(super) const TOO_MANY_DEVICES: Self = Self(67);

    /// Whether it can pass with no change of settings.
    pub(super) fn is_temporary(self) -> bool {
        matches!(self, Self::NO_ADDRESS | Self::TOO_MANY_DEVICES)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::VERSION => "the server's Pacer is too old for --tun; upgrade it",
            Self::NO_DEVICE => "`pacer serve` has no --tun; give it one, or connect without --tun",
            Self::NOT_STEADY => "IP traffic needs a class with `steady = true`; name one with --class",
            Self::NO_ADDRESS => "every address is in use; give `pacer serve --tun` a larger network",
            Self::TOO_MANY_DEVICES => "too many machines use this key at once; give each its own",
            Self(code) => return write!(f, "reason {code}, which takes a newer Pacer to explain"),
        })
    }
}

impl std::error::Error for Refusal {}

/// What no correct peer sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Malformed;

impl From<Malformed> for io::Error {
    fn from(_: Malformed) -> Self {
        Self::new(io::ErrorKind::InvalidData, "the other end broke the protocol of IP flows")
    }
}

/// The addresses of the two devices, in one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ends {
    pub(super) client: IpAddr,
    pub(super) server: IpAddr,
}

/// The addresses that a server gives a client, in one family or in both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Assignment(pub(super) Vec<Ends>);

impl Assignment {
    pub(super) const LEN: usize = 40;

    pub(super) fn has_client(&self, address: IpAddr) -> bool {
        self.0.iter().any(|ends| ends.client == address)
    }

    pub(super) fn clients(&self) -> impl Iterator<Item = IpAddr> {
        self.0.iter().map(|ends| ends.client)
    }

    pub(super) fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        for Ends { client, server } in &self.0 {
            for (side, address) in [client, server].into_iter().enumerate() {
                match address {
                    IpAddr::V4(address) => bytes[4 * side..][..4].copy_from_slice(&address.octets()),
                    IpAddr::V6(address) => bytes[8 + 16 * side..][..16].copy_from_slice(&address.octets()),
                }
            }
        }
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(bytes);
        let mut families = reader.families().ok_or(Malformed)?.to_vec();
        families.retain(|ends| !(ends.client.is_unspecified() && ends.server.is_unspecified()));
        let is_valid =
            |ends: &Ends| is_routable(ends.client) && is_routable(ends.server) && ends.client != ends.server;
        (!families.is_empty() && families.iter().all(is_valid)).then_some(Self(families)).ok_or(Malformed)
    }
}

/// How far a receiver has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    /// The bytes of all packets so far.
    pub(super) received: u32,
    /// When the last of them was sent, as its frame said.
    pub(super) sent_at: u32,
    pub(super) received_at: u32,
    /// How much longer than that one the slowest packet since the last report took, as when a cell was lost.
    pub(super) stall: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Packet { sent_at: u32, packet: &'a [u8] },
    Report(Report),
}

impl<'a> Frame<'a> {
    pub(super) fn encode(&self, output: &mut Vec<u8>) {
        match *self {
            Self::Packet { sent_at, packet } => {
                let length = u16::try_from(packet.len()).expect("no packet is longer than the MTU");
                output.push(PACKET);
                output.extend_from_slice(&sent_at.to_be_bytes());
                output.extend_from_slice(&length.to_be_bytes());
                output.extend_from_slice(packet);
            }
            Self::Report(Report { received, sent_at, received_at, stall }) => {
                output.push(REPORT);
                output.extend([received, sent_at, received_at, stall].map(u32::to_be_bytes).as_flattened());
            }
        }
    }

    /// Takes the first frame from `input`, if all of it is there.
    pub(super) fn decode(input: &mut &'a [u8]) -> Result<Option<Self>, Malformed> {
        let mut reader = Reader(input);
        let frame = match reader.array() {
            None => None,
            Some([PACKET]) => match reader.u32().zip(reader.array().map(u16::from_be_bytes)) {
                None => None,
                Some((_, length)) if usize::from(length) > MTU => return Err(Malformed),
                Some((sent_at, length)) => {
                    reader.0.split_off(..length.into()).map(|packet| Self::Packet { sent_at, packet })
                }
            },
            Some([REPORT]) => reader.report().map(Self::Report),
            Some(_) => return Err(Malformed),
        };
        if frame.is_some() {
            *input = reader.0;
        }
        Ok(frame)
    }
}

/// Takes fields from the front of some bytes. `None` means that there are too few.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn report(&mut self) -> Option<Report> {
        Some(Report {
            received: self.u32()?,
            sent_at: self.u32()?,
            received_at: self.u32()?,
            stall: self.u32()?,
        })
    }

    fn families(&mut self) -> Option<[Ends; 2]> {
        let mut v4 = || Some(Ipv4Addr::from_octets(self.array()?).into());
        let v4 = Ends { client: v4()?, server: v4()? };
        let mut v6 = || Some(Ipv6Addr::from_octets(self.array()?).into());
        Some([v4, Ends { client: v6()?, server: v6()? }])
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_frame_is_read_whole_or_not_at_all(packet in vec(any::<u8>(), 0..=MTU), numbers: [u32; 4]) {
            let [received, sent_at, received_at, stall] = numbers;
            let report = Report { received, sent_at, received_at, stall };
            for frame in [Frame::Packet { sent_at, packet: &packet }, Frame::Report(report)] {
                let mut bytes = Vec::new();
                frame.encode(&mut bytes);
                prop_assert!(bytes.len() <= MAX_FRAME);
                for cut in 0..bytes.len() {
                    let mut input = &bytes[..cut];
                    prop_assert_eq!((Frame::decode(&mut input), input.len()), (Ok(None), cut));
                }
                bytes.extend(b"rest");
                let mut input = &bytes[..];
                prop_assert_eq!((Frame::decode(&mut input), input), (Ok(Some(frame)), &b"rest"[..]));
            }
        }

        #[test]
        fn whatever_is_accepted_encodes_to_the_same_bytes(
            bytes in vec(prop_oneof![0..3u8, any::<u8>()], Assignment::LEN..200),
        ) {
            let (mut input, mut again) = (&bytes[..], Vec::new());
            while let Ok(Some(frame)) = Frame::decode(&mut input) {
                frame.encode(&mut again);
            }
            prop_assert_eq!([&again, input].concat(), &bytes[..]);
            if let Ok(assignment) = Assignment::decode(&bytes) {
                prop_assert_eq!(assignment.encode(), &bytes[..Assignment::LEN]);
            }
        }
    }

    #[test]
    fn an_unknown_or_oversized_frame_is_refused_at_its_header() {
        for mut input in [&[2][..], &[PACKET, 0, 0, 0, 0, 0x05, 0xdd]] {
            assert_eq!(Frame::decode(&mut input), Err(Malformed));
        }
    }

    #[test]
    fn a_server_can_assign_only_ordinary_addresses() {
        for (client, server, is_valid) in [
            ("10.0.0.2", "10.0.0.1", true),
            ("fd00::2", "fd00::1", true),
            ("0.0.0.0", "0.0.0.0", false),
            ("10.0.0.2", "0.0.0.0", false),
            ("10.0.0.1", "10.0.0.1", false),
            ("10.0.0.2", "127.0.0.53", false),
            ("ff02::1", "fd00::1", false),
        ] {
            let ends = Ends { client: client.parse().unwrap(), server: server.parse().unwrap() };
            let assignment = Assignment(vec![ends]);
            assert_eq!(Assignment::decode(&assignment.encode()).ok(), is_valid.then_some(assignment));
        }
    }
}
