//! Key files, credentials and lists of revoked clients.

#![no_main]

#[path = "../../../config/tests/script/mod.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|text: &str| script::parse(text));
