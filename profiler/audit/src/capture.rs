//! Reading pcap and pcapng files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pcap_parser::{self as pcap, Block, nom};

use crate::frame::{Content, Frame};
use crate::packet::Datagram;

const MAX_FILE: u64 = 1 << 30;
/// In one capture, and in all together.
pub(crate) const MAX_PACKETS: usize = 40_000_000;
const SECOND: i64 = 1_000_000_000;
const SECTION: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];

/// The TCP and UDP traffic of a file, on `port` if one is given, in order of time. There is some.
pub(crate) fn read(path: &Path, port: Option<u16>) -> Result<Vec<Datagram>> {
    let read = || {
        ensure!(path.metadata()?.len() <= MAX_FILE, "it is over 1 GiB; capture headers alone, with `-s 160`");
        parse(&fs::read(path)?, port)
    };
    read().with_context(|| path.display().to_string())
}

fn parse(bytes: &[u8], port: Option<u16>) -> Result<Vec<Datagram>> {
    ensure!(!bytes.is_empty(), "the file is empty; capture it again, or remove it");
    ensure!(!bytes.starts_with(&[0x1f, 0x8b]), "the file is compressed; unpack it with gunzip");
    let (mut datagrams, mut opaque, mut frames) = (Vec::new(), BTreeMap::<String, u64>::new(), 0u64);
    let mut take = |frame: Frame| {
        frames += 1;
        ensure!(datagrams.len() < MAX_PACKETS, "it has over {MAX_PACKETS} packets");
        match frame.unpack(port).with_context(|| format!("frame {frames}"))? {
            Content::Datagram(datagram) => datagrams.push(datagram),
            Content::Opaque(name) => *opaque.entry(name).or_default() += 1,
            Content::Other => {}
        }
        Ok(())
    };
    if bytes.starts_with(&SECTION) { pcapng(bytes, &mut take) } else { pcap(bytes, &mut take) }?;
    ensure!(frames > 0, "it holds no packets; capture it again, or remove it");
    if datagrams.is_empty() {
        let port = port.map(|port| format!(" on port {port}")).unwrap_or_default();
        let hint = opaque.iter().max_by_key(|&(_, count)| count).map(|(name, count)| {
            format!(
                "; {count} of them hold {name}, which is not read: capture whole headers, inside any tunnel"
            )
        });
        bail!("none of its {frames} frames is TCP or UDP{port}{}", hint.unwrap_or_default());
    }
    drop_wrapped_copies(&mut datagrams);
    datagrams.sort_by_key(|datagram| datagram.at);
    Ok(datagrams)
}

/// A capture of all interfaces has each packet twice: inside its tunnel, and bare.
fn drop_wrapped_copies(datagrams: &mut Vec<Datagram>) {
    let mut least = BTreeMap::new();
    for &Datagram { from, to, depth, .. } in &*datagrams {
        least.entry((from, to)).and_modify(|least| *least = depth.min(*least)).or_insert(depth);
    }
    datagrams.retain(|datagram| datagram.depth == least[&(datagram.from, datagram.to)]);
}

fn pcap(file: &[u8], take: &mut impl FnMut(Frame) -> Result<()>) -> Result<()> {
    let (mut rest, header) = pcap::parse_pcap_header(file).map_err(|error| match error {
        nom::Err::Incomplete(_) => parse_error(&error, 0),
        _ => anyhow!("it is neither pcap nor pcapng; write it with `tcpdump -w`"),
    })?;
    let tick = if header.is_nanosecond_precision() { 1 } else { 1000 };
    let record = match (header.is_modified_format(), header.is_bigendian()) {
        (true, _) => pcap::parse_pcap_frame_modified,
        (_, true) => pcap::parse_pcap_frame_be,
        _ => pcap::parse_pcap_frame,
    };
    while !rest.is_empty() {
        let (tail, block) = record(rest).map_err(|error| parse_error(&error, file.len() - rest.len()))?;
        let at = i64::from(block.ts_sec) * SECOND + i64::from(block.ts_usec) * tick;
        take(Frame { link: header.network, at, length: block.origlen, bytes: block.data })?;
        rest = tail;
    }
    Ok(())
}

fn pcapng(file: &[u8], take: &mut impl FnMut(Frame) -> Result<()>) -> Result<()> {
    let (mut rest, mut big_endian, mut interfaces) = (file, false, Vec::new());
    while !rest.is_empty() {
        let place = file.len() - rest.len();
        let block = if big_endian { pcap::parse_block_be(rest) } else { pcap::parse_block_le(rest) };
        let (tail, block) = block.map_err(|error| parse_error(&error, place))?;
        match block {
            Block::SectionHeader(section) => (big_endian, interfaces) = (section.big_endian(), Vec::new()),
            Block::InterfaceDescription(interface) => interfaces.push(interface),
            Block::EnhancedPacket(packet) => {
                let frame = || {
                    let interface = interfaces.get(packet.if_id as usize)?;
                    let ticks = i128::from(packet.ts_high) << 32 | i128::from(packet.ts_low);
                    let at = ticks * i128::from(SECOND) / ticks_per_second(interface.if_tsresol)?
                        + i128::from(interface.if_tsoffset) * i128::from(SECOND);
                    let at = i64::try_from(at).ok().filter(|&at| at >= 0)?;
                    let bytes = packet.data.get(..packet.caplen as usize)?;
                    Some(Frame { link: interface.linktype, at, length: packet.origlen, bytes })
                };
                take(frame().with_context(|| {
                    format!("the packet at byte {place} has no valid interface or time")
                })?)?;
            }
            Block::SimplePacket(_) => {
                bail!("the packet at byte {place} has no time; capture with tcpdump or dumpcap")
            }
            _ => {}
        }
        rest = tail;
    }
    Ok(())
}

/// The top bit of `if_tsresol` chooses the base.
fn ticks_per_second(resolution: u8) -> Option<i128> {
    (if resolution < 0x80 { 10i128 } else { 2 }).checked_pow(u32::from(resolution & 0x7f))
}

fn parse_error<E>(error: &nom::Err<E>, place: usize) -> anyhow::Error {
    match error {
        nom::Err::Incomplete(_) => anyhow!(
            "it is truncated in the record at byte {place}; capture it again, and stop tcpdump with SIGINT"
        ),
        _ => anyhow!("it is damaged at byte {place}; capture it again, or remove it"),
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;
    use crate::packet::{Kind, Packet, Wire};

    const WIRE: Wire = Wire { port: None, mtu: 1500, cell_size: 1232 };
    const AT: u64 = 1_700_000_000_123_456_789;

    fn udp(first: u8, size: usize) -> Vec<u8> {
        let mut ip = Vec::new();
        PacketBuilder::ipv4([1; 4], [2; 4], 9).udp(7443, 50_000).write(&mut ip, &vec![first; size]).unwrap();
        ip
    }

    fn tcp(size: usize) -> Vec<u8> {
        let mut ip = Vec::new();
        PacketBuilder::ipv6([1; 16], [2; 16], 9)
            .tcp(80, 50_000, 0, 1)
            .write(&mut ip, &vec![0; size])
            .unwrap();
        ip
    }

    fn pcap(link: u32, frame: &[u8], snap: usize) -> Vec<u8> {
        let kept = &frame[..snap.min(frame.len())];
        let [length, captured] = [frame.len(), kept.len()].map(|length| u32::try_from(length).unwrap());
        let words = [0xa1b2_3c4d, 0x0002_0004, 0, 0, 160, link, 1_700_000_000, 123_456_789, captured, length];
        [words.map(u32::to_be_bytes).as_flattened(), kept].concat()
    }

    fn pcapng(resolution: u32, ticks: u64, frame: &[u8]) -> Vec<u8> {
        let length = u32::try_from(frame.len()).unwrap();
        let [high, low] = [ticks >> 32, ticks & 0xffff_ffff].map(|half| u32::try_from(half).unwrap());
        let section = [0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, !0, !0, 28];
        let interface = [1, 32, 101, 0, 0x0001_0009, resolution, 0, 32];
        let words = [&section[..], &interface, &[6, 32 + length, 0, high, low, length, length]].concat();
        let head = words.into_iter().flat_map(u32::to_le_bytes);
        head.chain(frame.iter().copied()).chain((32 + length).to_le_bytes()).collect()
    }

    fn parse(file: &[u8], wire: Wire) -> Result<Vec<Packet>> {
        let datagrams = super::parse(file, wire.port)?;
        Ok(datagrams.into_iter().flat_map(|datagram| datagram.packets(wire)).collect())
    }

    fn sizes(file: &[u8]) -> Vec<(u32, Kind)> {
        parse(file, WIRE).unwrap().iter().map(|packet| (packet.size, packet.kind)).collect()
    }

    #[test]
    fn batches_are_split_alike_under_a_credential() {
        for (kind, size) in [(3, 3 * 1232), (4, 3 * 200)] {
            let [shared, masked] = [kind, kind | 0x10].map(|first| sizes(&pcap(101, &udp(first, size), 160)));
            assert_eq!((masked.len(), &masked), (3, &shared));
        }
    }

    fn complaint(file: &[u8]) -> String {
        format!("{:#}", parse(file, WIRE).unwrap_err())
    }

    #[test]
    fn every_link_and_format_gives_the_same_packet() {
        let expected = [Packet {
            at: AT.cast_signed(),
            from: (7443, false),
            to: (50_000, false),
            size: 1232,
            kind: Kind::Data,
        }];
        let zeros_then = |zeros: usize, rest: &[u8]| [&vec![0; zeros], rest].concat();
        let links = [
            (1, zeros_then(12, &[8, 0])),
            (1, zeros_then(12, &[0x81, 0, 0, 5, 8, 0])),
            (113, zeros_then(14, &[8, 0])),
            (276, [vec![8], vec![0; 19]].concat()),
            (0, vec![2, 0, 0, 0]),
            (101, vec![]),
        ];
        for (link, header) in links {
            for snap in [96, usize::MAX] {
                let file = pcap(link, &[&header[..], &udp(3, 1232)].concat(), snap);
                assert_eq!(parse(&file, WIRE).unwrap(), expected, "link type {link}");
            }
        }
        assert_eq!(parse(&pcapng(9, AT, &udp(3, 1232)), WIRE).unwrap(), expected);
        assert_eq!(parse(&pcapng(6, 1500, &udp(3, 1232)), WIRE).unwrap()[0].at, 1_500_000);
        assert_eq!(parse(&pcapng(0x82, 6, &udp(3, 1232)), WIRE).unwrap()[0].at, 1_500_000_000);
    }

    #[test]
    fn super_packets_are_split_as_on_a_cable() {
        let (cell, note) = ((1232, Kind::Data), (200, Kind::Note));
        assert_eq!(sizes(&pcap(101, &udp(3, 2664), 96)), [cell, cell, note]);
        assert_eq!(sizes(&pcap(101, &udp(4, 400), 96)), [note, note]);
        assert_eq!(sizes(&pcap(101, &udp(3, 1240), 96)), [(1240, Kind::Data)]);
        assert_eq!(sizes(&pcap(101, &tcp(0), 96)), [(0, Kind::Bare)]);
        let mut notes = tcp(404);
        assert_eq!(sizes(&pcap(101, &notes, 96)), [(404, Kind::Data)]);
        notes[61] = 200;
        assert_eq!(sizes(&pcap(101, &notes, 96)), [(404, Kind::Note)]);
        let mut segment = tcp(3000);
        let segments = [1440, 1440, 120].map(|size| (size, Kind::Data));
        assert_eq!(sizes(&pcap(101, &segment, 96)), segments);
        segment[4..6].fill(0);
        assert_eq!(sizes(&pcap(101, &segment, 96)), segments);
    }

    #[test]
    fn bad_files_say_what_is_wrong() {
        let file = pcap(101, &tcp(100), 160);
        assert!(complaint(&[]).contains("empty"));
        assert!(complaint(&file[..24]).contains("no packets"));
        assert!(complaint(&file[..60]).contains("truncated in the record at byte 24"));
        assert!(complaint(&pcapng(9, AT, &tcp(100))[..99]).contains("truncated"));
        assert!(complaint(b"12:00:00.000 IP a > b: UDP, length 1232").contains("neither pcap"));
        assert!(complaint(&pcap(101, &tcp(100), 50)).contains("-s 160"));
        assert!(complaint(&pcap(105, &tcp(100), 160)).contains("link type 105 (raw 802.11)"));
    }

    #[test]
    fn damage_gives_packets_or_an_error() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut tunnelled = Vec::new();
        let geneve = [&[0, 0, 0x88, 0x47, 0, 0, 0, 0, 0, 0, 1, 9], &udp(3, 400)[..]].concat();
        PacketBuilder::ipv4([1; 4], [2; 4], 9).udp(9, 6081).write(&mut tunnelled, &geneve).unwrap();
        let on_port = Wire { port: Some(7443), ..WIRE };
        for (file, wire) in [
            (pcap(101, &tcp(100), 160), WIRE),
            (pcapng(9, AT, &udp(4, 200)), WIRE),
            (pcap(101, &tunnelled, 160), on_port),
        ] {
            assert_eq!(parse(&file, wire).unwrap().len(), 1);
            for _ in 0..20_000 {
                let mut file = file.clone();
                for _ in 0..3 {
                    file[random.usize(..120)] = random.u8(..);
                }
                assert!(parse(&file, wire).map_or(true, |packets| !packets.is_empty()));
            }
        }
    }
}
