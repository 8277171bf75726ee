//! Standard output.

use std::io::{self, Write};

/// Writes to standard output. A closed pipe, as under `| head`, is no error.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Says where a service listens, in one write, with a line for each place.
pub(crate) fn listening_on(places: &[impl std::fmt::Display]) -> anyhow::Result<()> {
    print(&places.iter().map(|place| format!("listening on {place}\n")).collect::<String>())
}
