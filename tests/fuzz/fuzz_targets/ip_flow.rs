//! An IP flow: its assignment, its frames, the packets in them, and the window that its reports steer.

#![no_main]
#![allow(dead_code)]

#[path = "../../../guest-driver/proxy/src/tun/packet.rs"]
mod packet;
#[path = "../../../guest-driver/proxy/src/tun/slots.rs"]
mod slots;
#[path = "../../../guest-driver/proxy/src/tun/window.rs"]
mod window;
#[path = "../../../guest-driver/proxy/src/tun/wire.rs"]
mod wire;

use std::time::Duration;

use wire::{Assignment, Frame};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(assignment) = Assignment::decode(bytes) {
        assert!(bytes.starts_with(&assignment.encode()));
    }
    let spacing = Duration::from_millis(1);
    let slots = slots::Slots { capacity: 1160, spacing, peer_spacing: spacing, is_leased: false };
    let (mut window, mut reporter) = (window::Window::new(&slots), window::Reporter::default());
    let mut now = Duration::ZERO;
    let (mut input, mut again) = (bytes, Vec::new());
    while let Ok(Some(frame)) = Frame::decode(&mut input) {
        frame.encode(&mut again);
        now += Duration::from_millis(300);
        window.on_sent(100_000);
        match frame {
            Frame::Packet { sent_at, packet } => {
                reporter.on_packet(packet.len(), sent_at, now);
                packet::Header::parse(packet);
            }
            Frame::Report(report) => _ = window.on_report(report, now),
        }
    }
    assert_eq!([&again, input].concat(), bytes);
});
