//! A tenant's quotas, and the layout that keeps its cost within `memory`.

use pacer_abi::{Geometry, MAX_CLASSES};
use pacer_config::table::{Result, Table};
use pacer_engine::TenantConfig;

use super::{Config, Vm, size};

const MIB: usize = 1 << 20;
/// The heap of a tenant of the VM that sets no `memory`. Three of them fit in the default VM.
const DEFAULT_VM_HEAP: usize = 12 * MIB;
/// What the hosted shaper's table of return addresses takes for each tunnel, at most.
const RETURN_ADDRESSES: usize = 1280;

/// What a tenant's table asks for.
pub(super) struct Quota {
    max_rate: Option<u32>,
    tunnels: Option<u32>,
    exchanges: Option<u32>,
    classes: Option<usize>,
    memory: Option<usize>,
}

impl Quota {
    pub(super) fn read(table: &mut Table<'_>) -> Result<Self> {
        Ok(Self {
            max_rate: table.take("max_rate", |entry| entry.count())?,
            tunnels: table.take("tunnels", |entry| entry.number(1..=1 << 20))?,
            exchanges: table.take("exchanges", |entry| entry.number(1..=1 << 20))?,
            classes: table.take("classes", |entry| entry.number(1..=MAX_CLASSES as u64))?,
            memory: table.take("memory", |entry| {
                entry.text(r#"a size from "1M" to "1024G", in quotes"#, |text| size(text, 1..=1 << 20))
            })?,
        })
    }

    /// Puts the quotas into `limits`, and scales down whatever is not set until the tenant fits its memory.
    /// An error completes "tenant NAME ...".
    pub(super) fn fit(
        &self,
        config: &Config,
        mut limits: TenantConfig,
    ) -> std::result::Result<TenantConfig, String> {
        let vm = config.vm.as_ref();
        let fitted = |vm: &Vm| Geometry::fitting(vm.region_size / size_of::<u64>(), limits.geometry.payload);
        let base = vm.and_then(fitted).unwrap_or(limits.geometry);
        let (tunnels, lanes) = (self.tunnels.unwrap_or(base.tunnels), self.exchanges.unwrap_or(base.lanes));
        limits.geometry = Geometry { tunnels, lanes, ..base };
        (limits.max_rate, limits.max_classes) = (self.max_rate, self.classes.unwrap_or(MAX_CLASSES));

        let memory = self.memory.or(vm.map(|vm| vm.region_size + DEFAULT_VM_HEAP)).unwrap_or(usize::MAX);
        loop {
            let is_too_wide = vm.is_some_and(|vm| region(&limits) > vm.region_size);
            if !is_too_wide && cost(vm, &limits) <= memory {
                return Ok(limits);
            }
            let measure = |limits: &TenantConfig| if is_too_wide { region(limits) } else { cost(vm, limits) };
            let smaller = self.halvings(limits).filter(|smaller| measure(smaller) < measure(&limits));
            limits = smaller.min_by_key(measure).ok_or_else(|| {
                let (name, needed) = (if is_too_wide { "region_size" } else { "memory" }, measure(&limits));
                let fix = "raise that, or lower `tunnels`, `exchanges` or `classes`";
                format!("needs a `{name}` of at least {}M; {fix}", needed.div_ceil(MIB))
            })?;
        }
    }

    /// Each way to halve one thing that the tenant has not set, and that would still be of use.
    fn halvings(&self, limits: TenantConfig) -> impl Iterator<Item = TenantConfig> {
        let all @ Geometry { tunnels, lanes, depth, cells, event_words, .. } = limits.geometry;
        let fewer_lanes = self.exchanges.is_none() && lanes >= 16;
        // Depth limits one exchange's throughput, so it is halved only when it is far above the number of lanes.
        let shallower = depth >= 128 && (!fewer_lanes || depth > 8 * lanes);
        let layouts = [
            (self.tunnels.is_none() && tunnels >= 16, Geometry { tunnels: tunnels / 2, ..all }),
            (fewer_lanes && !shallower, Geometry { lanes: lanes / 2, ..all }),
            (shallower, Geometry { depth: depth / 2, ..all }),
            (cells >= 512, Geometry { cells: cells / 2, ..all }),
            (event_words >= 1 << 16, Geometry { event_words: event_words / 2, ..all }),
        ];
        let fewer_classes = (self.classes.is_none() && limits.max_classes >= 128)
            .then_some(TenantConfig { max_classes: limits.max_classes / 2, ..limits });
        (layouts.into_iter().filter(|&(allowed, _)| allowed))
            .map(move |(_, geometry)| TenantConfig { geometry, ..limits })
            .chain(fewer_classes)
    }
}

/// The most bytes that a tenant costs: its region, and the shaper's heap for it.
pub(super) fn cost(vm: Option<&Vm>, limits: &TenantConfig) -> usize {
    let addresses = RETURN_ADDRESSES * limits.geometry.tunnels.max(64) as usize;
    vm.map_or(region(limits).saturating_add(addresses), |vm| vm.region_size).saturating_add(limits.heap())
}

fn region(limits: &TenantConfig) -> usize {
    limits.geometry.words().map_or(usize::MAX, |words| words * size_of::<u64>())
}

/// Checks that the VM's one heap has room for a tenant beside those of `config`, all at their worst.
pub(super) fn check_room(config: &Config, limits: &TenantConfig) -> std::result::Result<(), String> {
    let Some(vm) = &config.vm else { return Ok(()) };
    // Hermit's heap is at least three quarters of what the image leaves. Each transmitter's batch and rings are in it.
    let own = vm.transmitters() * (9 * MIB + 2048 * config.shaper.settings.engine.cell_size);
    let needed = own + limits.heap() + config.tenants.iter().map(|other| other.limits.heap()).sum::<usize>();
    if needed <= vm.memory / 4 * 3 {
        return Ok(());
    }
    Err(format!(
        "would not fit in the VM's {}M; lower its `memory`, or restart with memory = \"{}M\" or more in [vm]",
        vm.memory / MIB,
        (needed.div_ceil(3) * 4).div_ceil(MIB)
    ))
}
