//! A client's file, for `pacer connect --config`.

use std::path::Path;

use pacer_abi::{Congestion, Policy};

use crate::table::{Result, Source, Table};
use crate::text::read_text;
use crate::{FileError, ShaperConfig, classes_file};

/// What a client's file says of its shaper.
#[derive(Debug)]
#[non_exhaustive]
pub struct ClientFile {
    /// `[shaper]`, over a client's defaults.
    pub shaper: ShaperConfig,
    /// From `[path]`.
    pub congestion: Congestion,
    /// One for each table that only a server uses. Those are accepted, so that both ends can be given one file.
    pub warnings: Vec<FileError>,
}

impl Default for ClientFile {
    fn default() -> Self {
        Self { shaper: ShaperConfig::client(), congestion: Policy::DEFAULT.congestion, warnings: Vec::new() }
    }
}

impl ClientFile {
    /// Reads a file, out of which `take_routes` first takes `[[forward]]` and `[socks]`.
    pub fn load(
        path: impl AsRef<Path>,
        take_routes: impl FnOnce(&mut Table<'_>) -> Result<()>,
    ) -> Result<Self> {
        let (path, mut shaper) = (path.as_ref(), ShaperConfig::client());
        Source { path, text: &read_text(path)? }.read(
            r#"[[forward]] or listen = "127.0.0.1:9000""#,
            |mut top| {
                take_routes(&mut top)?;
                let warning = |name| {
                    let text = format!(
                        "[{name}] has no effect on a client; it belongs in the server's classes file"
                    );
                    Some(top.peek(name)?.error(text))
                };
                let warnings = ["class", "queue", "client"].into_iter().filter_map(warning).collect();
                let place = "outside [[forward]], [socks], [path] and [shaper]";
                let congestion =
                    classes_file::read(top, place, |entry| shaper.read(entry))?.policy.congestion;
                Ok(Self { shaper, congestion, warnings })
            },
        )
    }
}
