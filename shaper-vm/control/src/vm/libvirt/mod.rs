//! The shaping VM and its guests under libvirt. `docs/operate/libvirt.md` is the manual.

mod cachetune;
mod domain;
mod interface;
mod ivshmem;
mod virsh;
mod xml;

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pacer_admin::MAX_REGIONS;
use serde_json::{Value, json};
use uuid::Uuid;

use self::cachetune::CacheTune;
use self::domain::Domain;
pub(super) use self::virsh::{monitor_command, spawn};
use self::xml::{Element, utf8};
use super::frequency;
use super::pool::tenant_path;
use crate::config::{Accel, Additions, Config, Libvirt, Vm};
use crate::live_tenants::with_live_tenants;

/// The sockets in the run directory to which QEMU connects. A tenant's ends in `.sock`.
const CONSOLE: &str = "vm.console";
const CONTROL: &str = "vm.control";
/// The copies of the image there. Under AppArmor, libvirt refuses a kernel in `/usr/lib` and other system directories.
const LOADER: &str = "vm.loader";
const SHAPER: &str = "vm.shaper";

/// Domains' UUIDs are made from their names in this namespace.
const UUID_NAMESPACE: Uuid = Uuid::from_u128(0x6f1c_3a52_9d0e_4b87_a4f6_25c8_e17b_d093);

const QEMU_NAMESPACE: (&str, &dyn Display) = ("xmlns:qemu", &"http://libvirt.org/schemas/domain/qemu/1.0");
/// A guest's own ports count up from 1, and these down from here.
const LAST_CHASSIS: usize = 255;
/// A window too large to lie below 4 GiB, where the firmware would mark the region uncached.
const WINDOW: u64 = 2 << 30;

/// The UUID of the shaping VM's domain. It follows from the name, so that an AppArmor profile can be kept for it.
pub fn uuid(libvirt: &Libvirt) -> String {
    Uuid::new_v5(&UUID_NAMESPACE, libvirt.name.as_bytes()).to_string()
}

/// The socket in the run directory on which QEMU gets a region.
fn region_socket(number: usize) -> String {
    format!("vm.{number}")
}

/// Like [`domain_with`], for a file that sets none of the [`Additions`].
pub async fn domain(config: &Config) -> Result<String> {
    domain_with(config, &Additions::default()).await
}

/// The domain that the supervisor has libvirt start.
pub async fn domain_with(config: &Config, additions: &Additions) -> Result<String> {
    let config = &with_live_tenants(config.clone())?;
    let vm = vm_of(config)?;
    let libvirt = &vm.libvirt.clone().unwrap_or_default();
    Domain {
        vm,
        libvirt,
        cachetune: CacheTune::on_this_host(libvirt, additions.cache)?,
        accel: vm.accel.unwrap_or(Accel::Kvm),
        megahertz: frequency::megahertz().await?,
        regions: MAX_REGIONS.min(config.tenants.len() + vm.spare_regions),
        run_dir: &config.run_dir,
    }
    .xml()
}

/// The element that gives a guest's domain the regions of these tenants.
pub fn guest_devices(config: &Config, tenants: &[String]) -> Result<String> {
    let config = &with_live_tenants(config.clone())?;
    let vm = vm_of(config)?;
    let mut line = Element::new("qemu:commandline", &[QEMU_NAMESPACE]);
    for (number, name) in tenants.iter().enumerate() {
        let known = config.tenants.iter().any(|tenant| tenant.name == *name);
        ensure!(known, "there is no tenant {name:?}; `pacer tenant list` shows them");
        ensure!(!tenants[..number].contains(name), "tenant {name} is named twice");
        let (region, port) = (format!("pacer-region{number}"), format!("pacer-port{number}"));
        pass(&mut line, "-object", region_backend(&region, &tenant_path(&config.run_dir, name), vm)?);
        let root_port = json!({
            "driver": "pcie-root-port", "id": port, "bus": "pcie.0", "chassis": LAST_CHASSIS - number,
            "pref64-reserve": WINDOW,
        });
        pass(&mut line, "-device", root_port);
        pass(&mut line, "-device", json!({ "driver": "ivshmem-plain", "memdev": region, "bus": port }));
    }
    line.render()
}

fn vm_of(config: &Config) -> Result<&Vm> {
    config.vm.as_ref().context("the hosted shaper has no domain and no regions for guest VMs; add [vm]")
}

fn region_backend(id: &str, path: &Path, vm: &Vm) -> Result<Value> {
    let (path, size) = (utf8(path)?, vm.region_size);
    Ok(json!({ "qom-type": "memory-backend-file", "id": id, "mem-path": path, "size": size, "share": true }))
}

/// Adds an option for QEMU. Devices must be in JSON, as libvirt's own are: QEMU creates all others first,
/// in slots that libvirt has promised to its own.
fn pass(line: &mut Element, option: &str, value: impl Display) {
    line.add("qemu:arg", &[("value", &option)]);
    line.add("qemu:arg", &[("value", &value)]);
}
