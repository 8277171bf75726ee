//! A root file system in memory: busybox, an `init` that takes commands, and whatever a test adds.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pacer_build::tools::{BUSYBOX, LDD};

const DIRECTORY: u32 = 0o040_755;
const REGULAR: u32 = 0o100_000;

/// The files of a machine's root file system.
pub struct Initramfs {
    /// Modes and contents. In this order a directory comes before what it holds, as the kernel needs.
    entries: BTreeMap<PathBuf, (u32, Vec<u8>)>,
}

impl Initramfs {
    /// Only busybox, `init` and the lists of users and groups.
    pub fn new() -> Result<Self> {
        let mut root = Self { entries: BTreeMap::new() };
        root.write("/init", 0o755, include_str!("init.sh"));
        root.write("/etc/passwd", 0o644, "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n");
        root.write("/etc/group", 0o644, "root:x:0:\nnogroup:x:65534:\n");
        root.program("/bin/busybox", &BUSYBOX.path()?)?;
        Ok(root)
    }

    /// Adds a file, and the directories above it.
    pub fn write(&mut self, path: impl AsRef<Path>, permissions: u32, contents: impl Into<Vec<u8>>) {
        let path = path.as_ref();
        for dir in path.ancestors().skip(1) {
            self.entries.insert(dir.into(), (DIRECTORY, Vec::new()));
        }
        self.entries.insert(path.into(), (REGULAR | permissions, contents.into()));
    }

    /// Adds this machine's file `from`, with its permissions.
    pub fn copy(&mut self, path: impl AsRef<Path>, from: &Path) -> Result<()> {
        let contents = fs::read(from).with_context(|| format!("cannot read {}", from.display()))?;
        self.write(path, fs::metadata(from)?.permissions().mode() & 0o777, contents);
        Ok(())
    }

    /// Adds a program, and its shared libraries where this machine has them.
    pub fn program(&mut self, path: impl AsRef<Path>, from: &Path) -> Result<()> {
        self.copy(path, from)?;
        // `ldd` fails on a static program, which needs nothing.
        let listing = LDD.command().arg(from).output().context("cannot run ldd")?.stdout;
        for library in String::from_utf8(listing)?.split_whitespace().filter(|word| word.starts_with('/')) {
            self.copy(library, Path::new(library))?;
        }
        Ok(())
    }

    /// Adds modules that `init` loads first, in this order.
    pub fn early_modules(&mut self, files: &[PathBuf]) -> Result<()> {
        files
            .iter()
            .enumerate()
            .try_for_each(|(index, file)| self.copy(format!("/lib/early/{index:02}.ko"), file))
    }

    /// Writes an uncompressed archive: under emulation, that is the quickest to unpack.
    pub(crate) fn save(&self, file: &Path) -> Result<()> {
        let mut out = BufWriter::new(File::create(file)?);
        for (path, (mode, contents)) in &self.entries {
            record(&mut out, &format!(".{}", path.display()), *mode, contents)?;
        }
        record(&mut out, "TRAILER!!!", 0, &[])?;
        Ok(out.flush()?)
    }
}

/// One member in the "newc" format of the kernel's `Documentation/driver-api/early-userspace`.
fn record(out: &mut impl Write, name: &str, mode: u32, contents: &[u8]) -> io::Result<()> {
    // Inode, mode, owner, group, links, time, size, four device numbers, the name's size, checksum.
    let fields = [0, mode as usize, 0, 0, 1, 0, contents.len(), 0, 0, 0, 0, name.len() + 1, 0];
    let head = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
    for part in [head.as_bytes(), contents] {
        out.write_all(part)?;
        out.write_all(&[0; 3][..part.len().wrapping_neg() % 4])?;
    }
    Ok(())
}
