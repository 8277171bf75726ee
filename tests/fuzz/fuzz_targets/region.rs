//! Shared memory: both ends of a region that is overwritten under them.

#![no_main]

#[path = "../../../shared-abi/tests/script/mod.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| script::run(bytes));
