//! Files that only their owner should read.
//!
//! On Windows a file has its folder's access list, which Pacer neither sets nor reads.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;

/// Creates a file for writing, with mode 600. An existing file is never replaced.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path)
}

/// Whether this is a regular file that other users can read. `None` if that cannot be told.
///
/// Root may give a file of its own to a group, as a kubelet does with a Secret and the pod's `fsGroup`.
pub fn others_can_read(path: &Path) -> Option<bool> {
    let file = path.metadata().ok()?;
    cfg_select! {
        unix => {
            use std::os::unix::fs::MetadataExt;
            let others = if file.uid() == 0 && file.gid() != 0 { 0o004 } else { 0o044 };
            Some(file.is_file() && file.mode() & others != 0)
        }
        _ => (!file.is_file()).then_some(false),
    }
}
