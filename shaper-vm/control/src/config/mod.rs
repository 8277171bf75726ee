//! `shaper.toml`. `docs/shaping-vm.md` describes every setting.

mod libvirt;
mod tenant;
mod vm;

use std::path::{self, Path, PathBuf};

use pacer_abi::{Geometry, MILLIS, Name};
use pacer_admin::MAX_REGIONS;
use pacer_engine::TenantConfig;
use pacer_user::ShaperConfig;
use pacer_user::table::{Entry, Result, Source, Table, read_text};

pub use self::libvirt::Libvirt;
pub use self::tenant::Tenant;
pub use self::vm::{Accel, Network, Regions, Vm};

/// Settings of `[shaper]` that mean nothing in the VM, where `region_size` sets a region's layout.
const HOSTED_ONLY: [&str; 8] = ["core", "realtime", "spin", "offload", "tunnels", "lanes", "depth", "cells"];

/// A provider's configuration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// The directory for sockets and regions.
    pub run_dir: PathBuf,
    /// The directory for what must outlast a restart.
    pub state_dir: PathBuf,
    /// The `[shaper]` table.
    pub shaper: ShaperConfig,
    /// The same table, over defaults that are slow enough for an emulated processor.
    pub emulated: ShaperConfig,
    /// The shaping VM, or `None` for the hosted shaper.
    pub vm: Option<Vm>,
    /// The tenants, in the file's order.
    pub tenants: Vec<Tenant>,
}

impl Config {
    /// Reads a file.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?, path)
    }

    /// Reads the text of the file at `path`, to which the paths in it are relative.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let source = Source { path, text };
        let file = path::absolute(path).map_err(|error| source.error(None, error.to_string()))?;
        let example = r#"[tenant.alice], address = "192.0.2.7/24" or port = 7443"#;
        source.read(example, |top| Self::read(top, file.parent().unwrap_or(&file)))
    }

    fn read(mut top: Table<'_>, base: &Path) -> Result<Self> {
        let run_dir = top.take("run_dir", |entry| read_path(entry, base))?;
        let state_dir = top.take("state_dir", |entry| read_path(entry, base))?;
        let vm = top.take("vm", |entry| Vm::read(entry, base))?;
        let (mut shaper, mut emulated) = (ShaperConfig::server(), emulation_defaults());
        top.take("shaper", |entry| {
            let mut settings = entry.table("[shaper]")?.into_entries().into_iter();
            match settings.find(|setting| vm.is_some() && HOSTED_ONLY.iter().any(|name| setting.is(name))) {
                Some(setting) => Err(setting
                    .error(format!("`{}` is for the hosted shaper only; remove it, or [vm]", setting.name))),
                None => shaper.read(entry).and_then(|()| emulated.read(entry)),
            }
        })?;
        let groups = top.take_all("tenant");
        top.finish("outside [shaper], [vm] and [tenant.NAME]")?;

        let room = MAX_REGIONS - vm.as_ref().map_or(0, |vm| vm.spare_regions);
        let mut tenants = Vec::new();
        for group in groups {
            for entry in group.table("[tenant.alice]")?.into_entries() {
                if tenants.len() == room {
                    let limit = format!("a shaper has at most {MAX_REGIONS} tenants and spare regions");
                    return Err(entry.error(format!("{limit}; move some to another")));
                }
                tenants.push(Tenant::read(&entry, vm.as_ref(), &tenants)?);
            }
        }
        let run_dir = run_dir.unwrap_or_else(|| base.join("run"));
        let state_dir = state_dir.unwrap_or_else(|| base.join("state"));
        Ok(Self { run_dir, state_dir, shaper, emulated, vm, tenants })
    }

    /// The layout of a tenant's region, and what its guest may do.
    pub(crate) fn limits(&self, tenant: &Tenant) -> TenantConfig {
        let family = Name::new(tenant.parent.as_ref().unwrap_or(&tenant.name));
        let hosted = TenantConfig {
            min_spacing: tenant.min_spacing,
            outward: tenant.outward,
            family,
            ..self.shaper.tenant()
        };
        let fitted = |vm: &Vm| Geometry::fitting(vm.region_size / size_of::<u64>(), hosted.geometry.payload);
        // Every cell size fits the least `region_size`, and the shaper checks the layout again.
        TenantConfig { geometry: self.vm.as_ref().and_then(fitted).unwrap_or(hosted.geometry), ..hosted }
    }
}

/// An emulated processor is slow, and its host takes it away for milliseconds at a time.
fn emulation_defaults() -> ShaperConfig {
    let mut config = ShaperConfig::server();
    config.settings.engine.epoch = 10 * MILLIS;
    config.settings.engine.guest_delay = 50 * MILLIS;
    config.settings.margin = 4 * MILLIS;
    config.settings.max_margin = 8 * MILLIS;
    config
}

fn read_path(entry: &Entry<'_>, base: &Path) -> Result<PathBuf> {
    entry.text("a path, in quotes", |text| (!text.is_empty()).then(|| base.join(text)))
}
