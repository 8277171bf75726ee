//! Datagrams: the parsers, a server with no tunnel, and both ends of a running one.

#![no_main]

#[path = "../../../shaper-vm/engine/tests/script/mod.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    script::parse(bytes);
    match bytes.split_first() {
        // A handshake is slow, so few inputs get one.
        Some((0xe0.., steps)) => script::meddle(steps),
        _ => script::knock(bytes),
    }
});
