//! Tests, demos and benchmarks of the Pacer workspace.

fn main() {}
