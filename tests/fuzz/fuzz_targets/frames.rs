//! The TCP carrier's framing: any bytes, cut into any reads.

#![no_main]

#[path = "../../../shaper-vm/carrier/tests/script/mod.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((cuts, stream)) = bytes.split_first_chunk::<3>() {
        let cuts = cuts.map(|cut| usize::from(cut).pow(2) / 4);
        assert_eq!(script::deframe(stream, &cuts), script::deframe(stream, &[]));
    }
});
