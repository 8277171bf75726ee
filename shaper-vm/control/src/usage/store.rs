//! Appends records to their days' files.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{Access, access};

use super::Record;

/// Ends a line that a crash or a full disk left unfinished, so that a reader can tell it from damage.
pub(super) const TORN: &str = " torn";

/// Makes the directory, durably, and checks that files can be made in it.
pub fn prepare(directory: &Path) -> Result<()> {
    let make = || -> io::Result<()> {
        let missing = directory.ancestors().take_while(|path| !path.exists()).count();
        DirBuilder::new().recursive(true).mode(0o750).create(directory)?;
        directory.ancestors().skip(1).take(missing).try_for_each(sync_directory)?;
        Ok(access(directory, Access::WRITE_OK)?)
    };
    make().with_context(|| {
        format!("cannot keep usage records in {}; choose another `state_dir`", directory.display())
    })
}

/// Returns once the records are on the disk. After an error some may be, and it is safe to give them again.
pub fn append(directory: &Path, records: &[Record]) -> Result<()> {
    for records in records.chunk_by(|a, b| a.time.date_naive() == b.time.date_naive()) {
        let path = super::file(directory, records[0].time.date_naive());
        append_lines(&path, records.iter().map(Record::line).collect())
            .and_then(|()| sync_directory(directory))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn append_lines(path: &Path, mut lines: String) -> io::Result<()> {
    let mut file = OpenOptions::new().read(true).append(true).create(true).mode(0o640).open(path)?;
    let mut last = [b'\n'];
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    if last != [b'\n'] {
        lines = format!("{TORN}\n{lines}");
    }
    file.write_all(lines.as_bytes())?;
    file.sync_data()
}

fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
