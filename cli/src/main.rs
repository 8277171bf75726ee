//! The pacer command.

fn main() {}
