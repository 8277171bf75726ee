//! `shaper.toml`. `docs/reference/shaper-toml.md` describes every setting.

mod directories;
mod libvirt;
mod metrics;
mod network;
mod quota;
mod tenant;
mod vm;

use std::path::{self, Path, PathBuf};

use pacer_abi::MILLIS;
use pacer_admin::MAX_REGIONS;
use pacer_config::ShaperConfig;
use pacer_config::table::{Entry, Result, Source, Table, read_text};

pub use self::directories::Directories;
pub use self::libvirt::Libvirt;
pub use self::metrics::Metering;
pub use self::network::{Backend, Network};
pub use self::tenant::{Origin, Tenant};
use self::vm::size;
pub use self::vm::{Accel, Regions, Vm};

/// The file that provider commands read unless they are given another.
pub const DEFAULT_PATH: &str = "/etc/pacer/shaper.toml";

const EXAMPLE: &str = r#"[tenant.alice], address = "192.0.2.7/24" or port = 7443"#;

/// Settings of `[shaper]` that mean nothing in the VM, where `region_size` sets a region's layout.
const HOSTED_ONLY: &[&str] = &[
    "core",
    "cores",
    "realtime",
    "spin",
    "offload",
    "xdp",
    "launch_time",
    "tunnels",
    "lanes",
    "depth",
    "cells",
];

/// A provider's configuration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// The directory for sockets and regions.
    pub run_dir: PathBuf,
    /// The directory for what must outlast a restart.
    pub state_dir: PathBuf,
    /// The Unix group whose members may administer the shaper, by name or number.
    pub admin_group: Option<String>,
    /// Metrics and usage records.
    pub metering: Metering,
    /// The `[shaper]` table.
    pub shaper: ShaperConfig,
    /// The same table, over defaults that are slow enough for an emulated processor.
    pub emulated: ShaperConfig,
    /// The shaping VM, or `None` for the hosted shaper.
    pub vm: Option<Vm>,
    /// The tenants, in the file's order. A supervisor puts its live ones after them.
    pub tenants: Vec<Tenant>,
}

/// The settings that came after [`Config`] and its parts were released, and for which they cannot gain fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Additions {
    /// The directory in which each tenant's socket has a directory to itself.
    pub socket_dir: Option<PathBuf>,
    /// `cache` in `[vm.libvirt]`: the bytes that the transmitters have to themselves in each L3 cache that they use.
    pub cache: Option<u64>,
}

impl Config {
    /// Reads a file.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?, path)
    }

    /// Like [`Self::load`], with the file's other settings.
    pub fn load_with_additions(path: &Path) -> Result<(Self, Additions)> {
        Self::parse_with_additions(&read_text(path)?, path)
    }

    /// Reads the text of the file at `path`, to which the paths in it are relative.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        Self::parse_with_additions(text, path).map(|(config, _)| config)
    }

    /// Like [`Self::parse`], with the text's other settings.
    pub fn parse_with_additions(text: &str, path: &Path) -> Result<(Self, Additions)> {
        let source = Source { path, text };
        let file = path::absolute(path).map_err(|error| source.error(None, error.to_string()))?;
        source.read(EXAMPLE, |top| Self::read(top, file.parent().unwrap_or(&file)))
    }

    fn read(mut top: Table<'_>, base: &Path) -> Result<(Self, Additions)> {
        let mut directories = Directories::under(base);
        directories.read(&mut top, base)?;
        let socket_dir = top.take("socket_dir", |entry| match read_path(entry, base)? {
            path if path == directories.run_dir => Err(entry.expected("another directory than `run_dir`")),
            path => Ok(path),
        })?;
        let admin_group = top.take("admin_group", read_account)?;
        let metering = Metering::read(&mut top)?;
        let mut additions = Additions { socket_dir, ..Additions::default() };
        let vm = top.take("vm", |entry| Vm::read(entry, base, &mut additions))?;
        let (mut shaper, mut emulated) = (ShaperConfig::provider(), emulation_defaults());
        top.take("shaper", |entry| {
            let mut settings = entry.table("[shaper]")?.into_entries().into_iter();
            match settings.find(|setting| vm.is_some() && HOSTED_ONLY.iter().any(|name| setting.is(name))) {
                Some(setting) => Err(setting
                    .error(format!("`{}` is for the hosted shaper only; remove it, or [vm]", setting.name))),
                None => shaper.read(entry).and_then(|()| emulated.read(entry)),
            }
        })?;
        let groups = top.take_all("tenant");
        top.finish("outside [shaper], [vm], [metrics] and [tenant.NAME]")?;

        let Directories { run_dir, state_dir } = directories;
        let mut config =
            Self { run_dir, state_dir, admin_group, metering, shaper, emulated, vm, tenants: Vec::new() };
        config.read_tenants(groups, Origin::File)?;
        Ok((config, additions))
    }

    /// Adds the tenants of another text, under these settings. The rest of a `shaper.toml` is ignored.
    pub(crate) fn with_tenants(mut self, source: Source<'_>, origin: Origin) -> Result<Self> {
        source.read(EXAMPLE, |mut top| {
            self.read_tenants(top.take_all("tenant"), origin)?;
            if origin == Origin::Live { top.finish("outside [tenant.NAME]") } else { Ok(()) }
        })?;
        Ok(self)
    }

    fn read_tenants(&mut self, groups: Vec<Entry<'_>>, origin: Origin) -> Result<()> {
        for group in groups {
            for entry in group.table("[tenant.alice]")?.into_entries() {
                if self.tenants.len() == MAX_REGIONS {
                    let limit = format!("a shaper has at most {MAX_REGIONS} tenants");
                    return Err(entry.error(format!("{limit}; move some to another")));
                }
                self.tenants.push(Tenant::read(&entry, self, origin)?);
            }
        }
        Ok(())
    }
}

/// An emulated processor is slow, and its host deschedules it for milliseconds at a time.
fn emulation_defaults() -> ShaperConfig {
    let mut config = ShaperConfig::provider();
    config.settings.engine.epoch = 10 * MILLIS;
    config.settings.engine.guest_delay = 50 * MILLIS;
    config.settings.margin = 4 * MILLIS;
    config.settings.max_margin = 8 * MILLIS;
    config
}

fn read_account(entry: &Entry<'_>) -> Result<String> {
    let is_name = |text: &str| (1..=256).contains(&text.len()) && !text.contains(char::is_control);
    entry.number(0..=u64::from(u32::MAX - 1)).map(|id: u32| id.to_string()).or_else(|_| {
        entry.text("a Unix name in quotes, or its number", |text| is_name(text).then(|| text.to_owned()))
    })
}

fn read_path(entry: &Entry<'_>, base: &Path) -> Result<PathBuf> {
    entry.text("a path, in quotes", |text| (!text.is_empty()).then(|| base.join(text)))
}
