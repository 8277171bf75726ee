//! Whatever a network puts around the traffic or beside it, the audit sees the same packets.

use std::fs;

use clap::Parser;
use etherparse::{IpFragOffset, IpNumber, Ipv4Header, PacketBuilder};
use pacer_audit::command::{self, Args};

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: Args,
}

const SERVER: u16 = 7443;
const CLIENT: u16 = 50_000;
const SNAPLEN: usize = 160;
const CAPTURES: u32 = 15;

type Bytes = Vec<u8>;
/// Makes a frame of an IP packet.
type Wrap = fn(&[u8]) -> Bytes;

fn udp(from: u16, to: u16, payload: &[u8]) -> Bytes {
    let mut ip = Vec::new();
    PacketBuilder::ipv4([1; 4], [2; 4], 9).udp(from, to).write(&mut ip, payload).unwrap();
    ip
}

fn ip_header(protocol: u8, payload: &[u8]) -> Ipv4Header {
    Ipv4Header::new(payload.len().try_into().unwrap(), 9, IpNumber(protocol), [1; 4], [2; 4]).unwrap()
}

fn ethernet(ether_type: u16, parts: &[&[u8]]) -> Bytes {
    [&[0; 12][..], &ether_type.to_be_bytes(), &parts.concat()].concat()
}

fn bare(ip: &[u8]) -> Bytes {
    ethernet(0x0800, &[ip])
}

fn over_ip(protocol: u8, parts: &[&[u8]]) -> Bytes {
    let payload = parts.concat();
    ethernet(0x0800, &[&ip_header(protocol, &payload).to_bytes(), &payload])
}

fn over_udp(port: u16, parts: &[&[u8]]) -> Bytes {
    bare(&udp(40_000, port, &parts.concat()))
}

fn pppoe(ip: &[u8]) -> Bytes {
    let length = u16::try_from(ip.len() + 2).unwrap().to_be_bytes();
    ethernet(0x8864, &[&[0x11, 0, 0, 1], &length, &[0, 0x21], ip])
}

fn vxlan(ip: &[u8]) -> Bytes {
    over_udp(4789, &[&[8, 0, 0, 0, 0, 0, 1, 0], &bare(ip)])
}

/// The fragments of the UDP datagram in an IPv4 packet, over IPv4 or over IPv6.
fn fragments(ip: &[u8], version: u8) -> Vec<Bytes> {
    let parts = ip[20..].chunks(800);
    let last = parts.len() - 1;
    let fragment = |(index, part): (usize, &[u8])| {
        let (offset, more_fragments) = (u16::try_from(index * 100).unwrap(), index < last);
        if version == 4 {
            let fragment_offset = IpFragOffset::try_new(offset).unwrap();
            let header =
                Ipv4Header { dont_fragment: false, more_fragments, fragment_offset, ..ip_header(17, part) };
            return ethernet(0x0800, &[&header.to_bytes(), part]);
        }
        let [length, place] =
            [u16::try_from(part.len() + 8).unwrap(), offset << 3 | u16::from(more_fragments)];
        let [length, place] = [length, place].map(u16::to_be_bytes);
        ethernet(0x86dd, &[&[0x60, 0, 0, 0], &length, &[44, 9], &[1; 32], &[17, 0], &place, &[0; 4], part])
    };
    parts.enumerate().map(fragment).collect()
}

/// The result for two labels whose responses have 4 and 7 cells. `frames` says how each batch of cells shows in
/// the capture, and `batch` how many cells one may hold.
fn audit_cells(
    cell_size: usize,
    batch: impl Fn(u32) -> usize,
    frames: impl Fn(&[u8]) -> Vec<Bytes>,
    flags: &[&str],
) -> Result<String, String> {
    let dir = tempfile::tempdir().unwrap();
    for second in 0..2 * CAPTURES {
        let (label, cells) = if second % 2 == 0 { ("a", 4) } else { ("b", 7) };
        let response = vec![3; cells * cell_size];
        let requests = (0..4).map(|cell| (100 * cell, udp(CLIENT, SERVER, &response[..cell_size])));
        let responses =
            response.chunks(batch(second) * cell_size).map(|cells| (9000, udp(SERVER, CLIENT, cells)));
        let mut file = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 160, 1u32].map(u32::to_le_bytes).concat();
        for (micros, ip) in requests.chain(responses) {
            for frame in frames(&ip) {
                let kept = &frame[..frame.len().min(SNAPLEN)];
                let [captured, length] = [kept.len(), frame.len()].map(|length| length.try_into().unwrap());
                file.extend([second, micros, captured, length].map(u32::to_le_bytes).concat());
                file.extend(kept);
            }
        }
        fs::create_dir_all(dir.path().join(label)).unwrap();
        fs::write(dir.path().join(format!("{label}/{second}.pcap")), file).unwrap();
    }
    // The export has every packet's time and direction.
    let export = dir.path().join("export.npz");
    let start = ["audit", dir.path().to_str().unwrap(), "--export", export.to_str().unwrap()];
    let args = Cli::parse_from(start.iter().chain(flags)).args;
    let audit = command::audit(&args).map_err(|error| format!("{error:#}"))?;
    assert!(command::audit(&args).unwrap_err().to_string().contains("give --export a new file"));
    Ok(format!("{audit:?} {:?}", fs::read(export).unwrap()))
}

fn audit(frames: impl Fn(&[u8]) -> Vec<Bytes>) -> Result<String, String> {
    audit_cells(1232, |_| 1, frames, &["--port", "7443"])
}

/// The result on a plain link.
fn expected() -> Result<String, String> {
    let result = audit(|ip| vec![bare(ip)]);
    assert!(result.as_ref().unwrap().contains("verdict: Leak"), "{result:?}");
    result
}

#[test]
fn encapsulations_in_the_clear_are_taken_off() {
    let expected = expected();
    let wrappings: [Wrap; 7] = [
        pppoe,
        |ip| ethernet(0x8100, &[&[0, 7], &pppoe(ip)[12..]]),
        |ip| ethernet(0x8847, &[&[0, 1, 0, 9], &[0, 2, 1, 9], ip]),
        |ip| over_ip(4, &[ip]),
        |ip| over_ip(47, &[&[0x20, 0, 0x65, 0x58], &[7; 4], &bare(ip)]),
        vxlan,
        |ip| over_udp(6081, &[&[1, 0, 8, 0, 0, 0, 1, 0], &[0; 4], ip]),
    ];
    for (index, wrap) in wrappings.into_iter().enumerate() {
        assert_eq!(audit(|ip| vec![wrap(ip)]), expected, "number {index}");
    }
    assert_eq!(audit(|ip| vec![vxlan(ip), bare(ip)]), expected, "a capture of all interfaces");
}

#[test]
fn an_encapsulation_that_cannot_be_read_is_named() {
    let wrappings: [(Wrap, _); 5] = [
        (|ip| over_ip(50, &[ip]), "IPsec ESP"),
        (|ip| over_udp(51_820, &[ip]), "WireGuard"),
        (|ip| over_ip(115, &[ip]), "IP protocol 115 (L2TP)"),
        (|ip| ethernet(0x8847, &[&[0, 2, 1, 9], &[0; 4], &bare(ip)]), "an MPLS pseudowire"),
        (|ip| ethernet(0x894f, &[ip]), "EtherType 0x894f"),
    ];
    for (wrap, name) in wrappings {
        let error = audit(|ip| vec![wrap(ip)]).unwrap_err();
        assert!(error.contains("a/0.pcap") && error.contains(&format!("8 of them hold {name}")), "{error}");
    }
}

#[test]
fn stray_fragments_are_left_out() {
    let (expected, stray) = (expected(), udp(5353, 5353, &[3; 2000]));
    assert_eq!(audit(|ip| vec![bare(ip), fragments(&stray, 4).remove(0)]), expected);
    for version in [4, 6] {
        assert_eq!(audit(|ip| [vec![bare(ip)], fragments(&stray, version)].concat()), expected);
    }
}

#[test]
fn a_cell_in_fragments_counts_once() {
    for version in [4, 6] {
        assert_eq!(audit(|ip| fragments(ip, version)), expected());
    }
}

#[test]
fn batches_of_cells_are_split_at_their_own_size() {
    let plain = |ip: &[u8]| vec![bare(ip)];
    for cell_size in [304, 400, 8972] {
        let size = cell_size.to_string();
        let named = audit_cells(cell_size, |_| 1, plain, &["--cell-size", &size]);
        assert!(named.is_ok());
        assert_eq!(audit_cells(cell_size, |second| 1 + second as usize % 5, plain, &[]), named);
    }
}
