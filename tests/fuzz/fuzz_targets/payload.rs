//! Payloads: the parser, and a whole guest under a scripted peer, shaper and application.

#![no_main]

#[path = "../../../guest-driver/core/tests/script/mod.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    script::parse(bytes);
    script::run(bytes);
});
