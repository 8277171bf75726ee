//! Cells, notes, greetings and replies that are authentic, from a peer that follows no rule.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    pacer_engine::run_hostile_peer(script);
});
