//! This crate's tests mostly wait for schedules, so more of them run at once than there are processors.
//! Cargo passes the variable to the tests that it runs, and `-- --test-threads N` overrides it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=RUST_TEST_THREADS=8");
}
