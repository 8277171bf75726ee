//! The XDP program, and the stamp that it leaves in a frame.
//!
//! It passes every frame to the host, but for unfragmented UDP to an address and port in its map. That gets a stamp, and
//! goes to the socket of its queue. The stamp is the monotonic clock's low 48 bits, in place of the destination's
//! Ethernet address: the drivers for ENA, gVNIC and Hyper-V give a program no room for metadata.
//!
//! Frames are read and written through helpers, since older verifiers refuse packet pointers without `CAP_PERFMON`.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use pacer_nic::Mac;

use crate::sys::Instruction;

/// A key of the map of endpoints: an IPv6 or IPv4-mapped address, and a port.
pub(crate) const KEY_LEN: usize = 18;

pub(crate) fn key(endpoint: SocketAddr) -> [u8; KEY_LEN] {
    let ip = match endpoint.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut key = [0; KEY_LEN];
    key[..16].copy_from_slice(&ip.octets());
    key[16..].copy_from_slice(&endpoint.port().to_be_bytes());
    key
}

/// Puts `mac` back in a redirected frame, and returns when that arrived. `now` is no earlier, and on the same clock.
pub(crate) fn take_stamp(frame: &mut [u8], mac: Mac, now: u64) -> u64 {
    let Some(place) = frame.first_chunk_mut() else { return now };
    let [a, b, c, d, e, f] = std::mem::replace(place, mac);
    // With the sign, a clock that is a little ahead on another processor does not make a frame three days old.
    let age = (now.wrapping_sub(u64::from_le_bytes([a, b, c, d, e, f, 0, 0])) << 16).cast_signed() >> 16;
    now.saturating_sub(age.max(0).cast_unsigned())
}

// Places on the stack. The headers reach the UDP ports over IPv6, and are placed so that the addresses are aligned.
const HEADERS_LEN: i32 = 58;
const ETHERNET: i16 = -62;
const IP: i16 = ETHERNET + 14;
const KEY: i16 = -88;
const STAMP: i16 = -96;

// Registers.
const RESULT: u8 = 0;
const CONTEXT: u8 = 6;
const FRAME_POINTER: u8 = 10;

// Helpers.
const MAP_LOOKUP_ELEM: i32 = 1;
const KTIME_GET_NS: i32 = 5;
const REDIRECT_MAP: i32 = 51;
const XDP_LOAD_BYTES: i32 = 189;
const XDP_STORE_BYTES: i32 = 190;

const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
/// The offset of `rx_queue_index` in `struct xdp_md`.
const RX_QUEUE_INDEX: i16 = 16;

/// The program, for these two maps.
pub(crate) fn assemble(endpoints: RawFd, sockets: RawFd) -> Vec<Instruction> {
    use Condition::{AnyBitOf, Equal, NotEqual};
    use Size::{Byte, Double, Half, Word};
    const UDP: i32 = 17;
    let big_endian = |value: u16| i32::from(value.to_be());
    let mut code = Assembler::default();

    // Without `CAP_PERFMON`, the verifier does not count what a helper has written as initialised.
    code.copy_register(CONTEXT, 1).set(2, 0);
    for place in (STAMP..0).step_by(8) {
        code.store(Double, place, 2);
    }
    code.point_to_stack(3, ETHERNET).set(4, HEADERS_LEN).call(XDP_LOAD_BYTES);
    code.jump_if(RESULT, NotEqual, 0, Label::Pass);
    code.load(Half, 1, ETHERNET + 12).jump_if(1, Equal, big_endian(0x86dd), Label::Ipv6);
    code.jump_if(1, NotEqual, big_endian(0x0800), Label::Pass);

    // IPv4, with no options, and neither "more fragments" nor an offset.
    code.load(Byte, 1, IP).jump_if(1, NotEqual, 0x45, Label::Pass);
    code.load(Half, 1, IP + 6).jump_if(1, AnyBitOf, big_endian(0x3fff), Label::Pass);
    code.load(Byte, 1, IP + 9).jump_if(1, NotEqual, UDP, Label::Pass);
    code.set(1, 0xffff_i32.to_be()).store(Word, KEY + 8, 1);
    code.copy(Word, KEY + 12, IP + 16).copy(Half, KEY + 16, IP + 22).jump(Label::LookUp);

    code.label(Label::Ipv6).load(Byte, 1, IP + 6).jump_if(1, NotEqual, UDP, Label::Pass);
    code.copy(Double, KEY, IP + 24).copy(Double, KEY + 8, IP + 32).copy(Half, KEY + 16, IP + 42);

    code.label(Label::LookUp).set_map(1, endpoints).point_to_stack(2, KEY).call(MAP_LOOKUP_ELEM);
    code.jump_if(RESULT, Equal, 0, Label::Pass);
    code.call(KTIME_GET_NS).make_little_endian(RESULT).store(Double, STAMP, RESULT);
    code.copy_register(1, CONTEXT).set(2, 0).point_to_stack(3, STAMP).set(4, 6).call(XDP_STORE_BYTES);
    code.set_map(1, sockets)
        .load_from(Word, 2, CONTEXT, RX_QUEUE_INDEX)
        .set(3, XDP_DROP)
        .call(REDIRECT_MAP)
        .exit();

    code.label(Label::Pass).set(RESULT, XDP_PASS).exit();
    code.instructions
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Label {
    Ipv6,
    LookUp,
    Pass,
}

#[derive(Clone, Copy)]
enum Size {
    Word = 0x00,
    Half = 0x08,
    Byte = 0x10,
    Double = 0x18,
}

#[derive(Clone, Copy)]
enum Condition {
    Always = 0x00,
    Equal = 0x10,
    AnyBitOf = 0x40,
    NotEqual = 0x50,
}

/// Writes the instructions of RFC 9669. Jumps go only forward.
#[derive(Default)]
struct Assembler {
    instructions: Vec<Instruction>,
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    fn push(&mut self, code: u8, to: u8, from: u8, offset: i16, immediate: i32) -> &mut Self {
        let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        self.instructions.push(Instruction { code, registers, offset, immediate });
        self
    }

    fn set(&mut self, to: u8, value: i32) -> &mut Self {
        self.push(0xb7, to, 0, 0, value)
    }

    fn set_map(&mut self, to: u8, map: RawFd) -> &mut Self {
        self.push(0x18, to, 1, 0, map).push(0, 0, 0, 0, 0)
    }

    fn copy_register(&mut self, to: u8, from: u8) -> &mut Self {
        self.push(0xbf, to, from, 0, 0)
    }

    fn point_to_stack(&mut self, to: u8, place: i16) -> &mut Self {
        self.copy_register(to, FRAME_POINTER).push(0x07, to, 0, 0, place.into())
    }

    fn make_little_endian(&mut self, register: u8) -> &mut Self {
        self.push(0xd4, register, 0, 0, 64)
    }

    fn load_from(&mut self, size: Size, to: u8, base: u8, offset: i16) -> &mut Self {
        self.push(0x61 | size as u8, to, base, offset, 0)
    }

    fn load(&mut self, size: Size, to: u8, place: i16) -> &mut Self {
        self.load_from(size, to, FRAME_POINTER, place)
    }

    fn store(&mut self, size: Size, place: i16, from: u8) -> &mut Self {
        self.push(0x63 | size as u8, FRAME_POINTER, from, place, 0)
    }

    /// Within the stack, through register 1.
    fn copy(&mut self, size: Size, to: i16, from: i16) -> &mut Self {
        self.load(size, 1, from).store(size, to, 1)
    }

    fn call(&mut self, helper: i32) -> &mut Self {
        self.push(0x85, 0, 0, 0, helper)
    }

    fn exit(&mut self) -> &mut Self {
        self.push(0x95, 0, 0, 0, 0)
    }

    fn jump(&mut self, target: Label) -> &mut Self {
        self.jump_if(0, Condition::Always, 0, target)
    }

    fn jump_if(&mut self, register: u8, condition: Condition, value: i32, target: Label) -> &mut Self {
        self.jumps.push((self.instructions.len(), target));
        self.push(0x05 | condition as u8, register, 0, 0, value)
    }

    fn label(&mut self, label: Label) -> &mut Self {
        let here = self.instructions.len();
        for (jump, _) in self.jumps.extract_if(.., |(_, target)| *target == label) {
            self.instructions[jump].offset = i16::try_from(here - jump - 1).expect("the program is short");
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: Mac = [2, 0, 0, 0, 0, 1];

    #[test]
    fn a_stamp_gives_the_arrival_across_a_wrap_and_never_the_future() {
        for now in [5_000, (1 << 48) + 10, 77 << 48, u64::MAX - 1000] {
            for (stamp, arrival) in [(now, now), (now - 4_000, now - 4_000), (now + 300, now)] {
                let mut frame = stamp.to_le_bytes();
                assert_eq!(take_stamp(&mut frame, MAC, now), arrival);
                assert_eq!(frame[..6], MAC);
            }
        }
        assert_eq!(take_stamp(&mut [1; 5], MAC, 9), 9);
    }
}
