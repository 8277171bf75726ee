//! The `[vm.libvirt]` table.

use std::collections::BTreeSet;

use pacer_config::table::{Entry, Result};
use pacer_config::units::{self, Units};

use super::Additions;

/// A way of a cache is seldom a whole number of mebibytes.
const KIBIBYTES: &Units = &[("k", 1 << 10), ("kb", 1 << 10), ("kib", 1 << 10)];

/// How libvirt runs the shaping VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Libvirt {
    /// The connection to this host's libvirt.
    pub uri: String,
    /// The domain's name, which is safe as a word of a `virsh` command.
    pub name: String,
    /// The host's processor for each vCPU, or none to pin nothing.
    pub cores: Vec<u16>,
}

impl Default for Libvirt {
    fn default() -> Self {
        Self { uri: "qemu:///system".into(), name: "pacer-shaper".into(), cores: Vec::new() }
    }
}

impl Libvirt {
    /// Each pinned vCPU that transmits, with its processor: all but the first, or else the only one.
    pub fn transmitters(&self) -> impl Iterator<Item = (usize, usize)> {
        self.cores.iter().copied().map(usize::from).enumerate().skip(usize::from(self.cores.len() > 1))
    }

    pub(super) fn read(entry: &Entry<'_>, cpus: usize, additions: &mut Additions) -> Result<Self> {
        let (mut table, mut libvirt) = (entry.table("[vm.libvirt]")?, Self::default());
        table.set("uri", &mut libvirt.uri, |entry| {
            entry.text(r#"a connection to this host, such as "qemu:///system""#, |text| {
                ["qemu:///", "qemu+unix:///"].iter().any(|local| text.starts_with(local)).then(|| text.into())
            })
        })?;
        table.set("name", &mut libvirt.name, |entry| {
            entry.text("a letter and up to 63 more letters, digits, dashes and underscores", |text| {
                let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
                (plain && text.len() <= 64 && text.starts_with(char::is_alphabetic)).then(|| text.into())
            })
        })?;
        table.set("cores", &mut libvirt.cores, |entry| {
            let example = (2..2 + cpus).map(|core| core.to_string()).collect::<Vec<_>>().join(",");
            entry.text(&format!("a different processor for each vCPU, such as {example:?}"), |text| {
                let cores: Vec<u16> =
                    text.split(',').map(|core| core.trim().parse().ok()).collect::<Option<_>>()?;
                (cores.len() == cpus && BTreeSet::from_iter(&cores).len() == cpus).then_some(cores)
            })
        })?;
        additions.cache = table.take("cache", |entry| {
            if libvirt.cores.is_empty() {
                return Err(
                    entry.error("`cache` is a share of the caches of certain processors; set `cores` too")
                );
            }
            entry.text(r#"a size from "1K" to "2G", such as "4M" or "5120K", in quotes"#, |text| {
                let bytes = units::size(&text.to_lowercase(), &[KIBIBYTES, units::MEMORY].concat()).ok()?;
                (1..=2 << 30).contains(&bytes).then_some(bytes)
            })
        })?;
        table.finish("in [vm.libvirt]")?;
        Ok(libvirt)
    }
}
