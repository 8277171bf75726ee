//! From a captured frame to the TCP segment or UDP datagram in it, through any tunnels around that.

use std::cmp::Ordering;

use anyhow::{Result, bail, ensure};
use etherparse::{
    EtherType, IpNumber, Ipv6ExtensionSlice, LaxIpPayloadSlice, LaxNetSlice, LaxSlicedPacket, TcpHeaderSlice,
    UdpHeaderSlice,
};
use pcap_parser::Linktype;

use crate::encapsulation::{self, Inner, Layer, word};
use crate::packet::{Datagram, End};

/// Linux's offloads stop at 512 KiB.
const MAX_FRAME: u32 = 1 << 20;
/// Real networks nest two or three.
const MAX_TUNNELS: u8 = 8;

pub(crate) struct Frame<'a> {
    pub(crate) link: Linktype,
    pub(crate) at: i64,
    /// The frame's length before the capture cut it to `bytes`.
    pub(crate) length: u32,
    pub(crate) bytes: &'a [u8],
}

/// What a frame holds.
pub(crate) enum Content {
    Datagram(Datagram),
    /// Something with this name that cannot be read, and that the traffic may be inside.
    Opaque(String),
    Other,
}

/// What one layer of a frame leads to.
enum Step<'a> {
    Into(Layer<'a>),
    Found(Content),
    /// Its headers are cut short, or malformed.
    Unreadable,
}

impl<'a> Frame<'a> {
    /// With a `port`, traffic on others is left out.
    pub(crate) fn unpack(&self, port: Option<u16>) -> Result<Content> {
        ensure!(
            self.length <= MAX_FRAME,
            "a frame of {} bytes is impossible: the file is damaged",
            self.length
        );
        let mut layer = self.link_layer()?;
        for depth in 0..=MAX_TUNNELS {
            match layer
                .and_then(slice)
                .map_or(Ok(Step::Unreadable), |sliced| self.step(&sliced, port, depth))?
            {
                Step::Into(inner) => layer = Some(inner),
                Step::Found(content) => return Ok(content),
                // Noise is harmless, but leaving out what the capture cut short could hide the packets that matter.
                Step::Unreadable if self.bytes.len() >= self.length as usize => return Ok(Content::Other),
                Step::Unreadable if depth > 0 => {
                    return Ok(Content::Opaque("a tunnel whose inner headers the capture cut off".into()));
                }
                Step::Unreadable => bail!(
                    "{} bytes of a frame do not hold its headers; capture with `-s 160` or more",
                    self.bytes.len()
                ),
            }
        }
        Ok(Content::Opaque(format!("over {MAX_TUNNELS} nested tunnels")))
    }

    fn link_layer(&self) -> Result<Option<Layer<'a>>> {
        let cooked = |type_at: usize, header: usize| {
            Some(Layer::Typed(EtherType(word(self.bytes, type_at)?), self.bytes.get(header..)?))
        };
        // The numbers are those of tcpdump.org's list of link types; 12 and 14 are raw IP in old files.
        Ok(match self.link.0 {
            1 => Some(Layer::Ethernet(self.bytes)),
            113 => cooked(14, 16),
            276 => cooked(0, 20),
            0 | 108 => self.bytes.get(4..).map(Layer::Ip),
            12 | 14 | 101 | 228 | 229 => Some(Layer::Ip(self.bytes)),
            other => bail!(
                "link type {other}{} is not Ethernet, Linux cooked, raw IP or loopback; capture with `-i any`",
                encapsulation::link_name(other).map(|name| format!(" ({name})")).unwrap_or_default()
            ),
        })
    }

    fn step(&self, sliced: &LaxSlicedPacket<'a>, port: Option<u16>, depth: u8) -> Result<Step<'a>> {
        let Some(ip) = sliced.net.as_ref().and_then(Ip::of) else {
            return Ok(match sliced.ether_payload() {
                _ if sliced.stop_err.is_some() => Step::Unreadable,
                Some(link) => encapsulation::over_ethernet(link.ether_type, link.payload).into(),
                None => Step::Found(Content::Opaque("MACsec".into())),
            });
        };
        // The first fragment has the ports and the whole datagram's length, so it stands for the rest.
        if ip.is_later_fragment {
            return Ok(Step::Found(Content::Opaque("an IP fragment other than the first".into())));
        }
        let LaxIpPayloadSlice { ip_number, fragmented, payload: segment, .. } = ip.payload;
        let header = match ip_number {
            IpNumber::TCP => TcpHeaderSlice::from_slice(segment).ok().map(|tcp| tcp.slice()),
            IpNumber::UDP => UdpHeaderSlice::from_slice(segment).ok().map(|udp| udp.slice()),
            _ if sliced.stop_err.is_some() => None,
            _ => return Ok(encapsulation::over_ip(ip_number, segment).into()),
        };
        let Some((header, from, to)) =
            header.and_then(|header| Some((header, word(header, 0)?, word(header, 2)?)))
        else {
            return Ok(Step::Unreadable);
        };
        let (is_udp, payload) = (ip_number == IpNumber::UDP, &segment[header.len()..]);
        if port.is_some_and(|port| port != from && port != to) {
            return Ok(if is_udp { encapsulation::over_udp(from, to, payload) } else { Inner::Other }.into());
        }

        let headers = u32::try_from(ip.header_length + header.len())?;
        let size = if fragmented {
            ensure!(
                is_udp,
                "a TCP segment in IP fragments has no length; give --port, or capture a link that needs none"
            );
            word(header, 4).map_or(0, |length| length.saturating_sub(8).into())
        } else if let Some(length) = ip.length {
            length.saturating_sub(headers)
        } else {
            // Segmentation offload may leave the length in the IP header at zero.
            self.length.saturating_sub(distance(self.bytes, payload).try_into()?)
        };
        let (from, to) = ip.ends(from, to);
        let (first, second) = (payload.first().copied(), payload.get(1).copied());
        Ok(Step::Found(Content::Datagram(Datagram {
            at: self.at,
            from,
            to,
            size,
            headers,
            is_udp,
            first,
            second,
            depth,
        })))
    }
}

impl<'a> From<Inner<'a>> for Step<'a> {
    fn from(inner: Inner<'a>) -> Self {
        match inner {
            Inner::Layer(layer) => layer.map_or(Self::Unreadable, Self::Into),
            Inner::Opaque(name) => Self::Found(Content::Opaque(name)),
            Inner::Other => Self::Found(Content::Other),
        }
    }
}

fn slice(layer: Layer<'_>) -> Option<LaxSlicedPacket<'_>> {
    match layer {
        Layer::Ethernet(bytes) => LaxSlicedPacket::from_ethernet(bytes).ok(),
        Layer::Typed(ether_type, bytes) => Some(LaxSlicedPacket::from_ether_type(ether_type, bytes)),
        Layer::Ip(bytes) => LaxSlicedPacket::from_ip(bytes).ok(),
    }
}

/// From the start of one part of a frame to that of a later part.
fn distance(earlier: &[u8], later: &[u8]) -> usize {
    later.as_ptr().addr() - earlier.as_ptr().addr()
}

/// What IPv4 and IPv6 have in common.
struct Ip<'a> {
    /// With any extension headers.
    header_length: usize,
    /// With the header, if it is stated.
    length: Option<u32>,
    /// Of the source address against the destination.
    order: Ordering,
    is_later_fragment: bool,
    payload: LaxIpPayloadSlice<'a>,
}

impl<'a> Ip<'a> {
    fn of(net: &LaxNetSlice<'a>) -> Option<Self> {
        let stated = |length: u16| (length > 0).then_some(u32::from(length));
        match net {
            LaxNetSlice::Ipv4(ip) => Some(Self {
                header_length: distance(ip.header().slice(), ip.payload().payload),
                length: stated(ip.header().total_len()),
                order: ip.header().source().cmp(&ip.header().destination()),
                is_later_fragment: ip.header().fragments_offset().value() > 0,
                payload: ip.payload().clone(),
            }),
            LaxNetSlice::Ipv6(ip) => Some(Self {
                header_length: distance(ip.header().slice(), ip.payload().payload),
                length: stated(ip.header().payload_length()).map(|payload| payload + 40),
                order: ip.header().source().cmp(&ip.header().destination()),
                is_later_fragment: ip.extensions().clone().into_iter().any(|extension| {
                    matches!(extension, Ipv6ExtensionSlice::Fragment(part) if part.fragment_offset().value() > 0)
                }),
                payload: ip.payload().clone(),
            }),
            LaxNetSlice::Arp(_) => None,
        }
    }

    fn ends(&self, from: u16, to: u16) -> (End, End) {
        let order = if from == to { self.order } else { Ordering::Equal };
        ((from, order.is_gt()), (to, order.is_lt()))
    }
}
