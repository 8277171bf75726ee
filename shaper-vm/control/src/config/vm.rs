//! The `[vm]` table.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use pacer_admin::MAX_REGIONS;
use pacer_config::table::{Entry, Result};
use pacer_config::units;
use pacer_engine::MAX_CORES;

use super::{Additions, Libvirt, Network, network, read_path};

/// The router of QEMU's user networking.
pub(super) const USER_GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
const USER_GATEWAY6: Ipv6Addr = Ipv6Addr::new(0xfec0, 0, 0, 0, 0, 0, 0, 2);

/// The RAM that each transmitter needs, for its batch, its stack and its queues of the NIC.
const TRANSMITTER_MEMORY: usize = 16 << 20;

/// How to run the shaping VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vm {
    /// The directory that holds `pacer-loader` and `pacer-shaper`.
    pub image: PathBuf,
    /// The QEMU to run. A bare name is looked for on the `PATH`.
    pub qemu: PathBuf,
    /// More arguments for it.
    pub qemu_args: Vec<String>,
    /// The accelerator, or `None` for KVM if it works and emulation if not.
    pub accel: Option<Accel>,
    /// QEMU's `-cpu`, or `None` for the most that the accelerator offers.
    pub cpu: Option<String>,
    /// The number of processors. See [`Self::transmitters`].
    pub cpus: usize,
    /// Bytes of RAM, without the regions.
    pub memory: usize,
    /// Bytes in each region: a power of two.
    pub region_size: usize,
    /// Regions attached at boot for tenants yet to come.
    pub spare_regions: usize,
    /// What a region is made of.
    pub regions: Regions,
    /// Whether a departed tenant's region may pass to another once it is wiped.
    pub reuse_regions: bool,
    /// The NIC.
    pub network: Network,
    /// The IPv4 router.
    pub gateway: Option<Ipv4Addr>,
    /// The IPv6 router.
    pub gateway6: Option<Ipv6Addr>,
    /// How libvirt runs the VM, or `None` to run QEMU directly.
    pub libvirt: Option<Libvirt>,
}

/// What runs the VM's instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accel {
    /// The processor.
    Kvm,
    /// QEMU's emulator, which is too slow and uneven to hide timing.
    Tcg,
}

/// What a region is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Regions {
    /// Memory that nobody can resize, and that lasts as long as the supervisor.
    Sealed,
    /// A file, which outlasts the supervisor, and which whoever can write can also shrink.
    Files,
}

impl Vm {
    /// How many processors transmit, each on its own queue of the NIC: all but the first, or else the only one.
    pub fn transmitters(&self) -> usize {
        self.cpus.saturating_sub(1).max(1)
    }

    pub(super) fn read(entry: &Entry<'_>, base: &Path, additions: &mut Additions) -> Result<Self> {
        let mut table = entry.table("[vm]")?;
        let image = table.take("image", |entry| read_path(entry, base))?;
        let mut vm = Self {
            image: PathBuf::new(),
            qemu: "qemu-system-x86_64".into(),
            qemu_args: Vec::new(),
            accel: None,
            cpu: None,
            cpus: 2,
            memory: 64 << 20,
            region_size: 16 << 20,
            spare_regions: 2,
            regions: Regions::Sealed,
            reuse_regions: false,
            network: Network::User,
            gateway: None,
            gateway6: None,
            libvirt: None,
        };
        table.set("qemu", &mut vm.qemu, |entry| {
            entry.text("a program's name or path, in quotes", |text| {
                (!text.is_empty()).then(|| if text.contains('/') { base.join(text) } else { text.into() })
            })
        })?;
        table.set("qemu_args", &mut vm.qemu_args, |entry| entry.texts(r#"a list such as ["-L", "DIR"]"#))?;
        table.set("accel", &mut vm.accel, |entry| {
            entry.choice(&[("auto", None), ("kvm", Some(Accel::Kvm)), ("tcg", Some(Accel::Tcg))])
        })?;
        vm.cpu =
            table.take("cpu", |entry| entry.text(r#"a QEMU model, such as "max""#, |m| Some(m.into())))?;
        table.set("network", &mut vm.network, |entry| entry.text(network::FORMS, Network::parse))?;
        table.set("cpus", &mut vm.cpus, |entry| match entry.number(1..=MAX_CORES as u64 + 1)? {
            3.. if vm.network == Network::User => Err(entry.error(
                r#"each transmitter needs its own queue, and the network "user" has one; set `cpus` to 2, or another `network`"#,
            )),
            cpus => Ok(cpus),
        })?;
        let more = (vm.transmitters() - 1) * TRANSMITTER_MEMORY;
        vm.memory += more;
        table.set("memory", &mut vm.memory, |entry| {
            let least = 32 + (more >> 20);
            entry.text(&format!(r#"a size from "{least}M" to "2G", in quotes"#), |text| {
                size(text, least..=2048)
            })
        })?;
        table.set("region_size", &mut vm.region_size, |entry| {
            entry.text(r#"a power of two from "1M" to "2G", in quotes"#, |text| {
                size(text, 1..=2048).filter(|size| size.is_power_of_two())
            })
        })?;
        table.set("spare_regions", &mut vm.spare_regions, |entry| entry.number(0..=MAX_REGIONS as u64))?;
        table.set("regions", &mut vm.regions, |entry| {
            entry.choice(&[("sealed", Regions::Sealed), ("files", Regions::Files)])
        })?;
        table.set("reuse_regions", &mut vm.reuse_regions, Entry::flag)?;
        vm.gateway = table.take("gateway", |entry| {
            entry.text(r#"an IPv4 address, such as "192.0.2.1""#, |text| text.trim().parse().ok())
        })?;
        vm.gateway6 = table.take("gateway6", |entry| {
            entry.text(r#"an IPv6 address, such as "2001:db8::1""#, |text| text.trim().parse().ok())
        })?;
        vm.libvirt = table.take("libvirt", |entry| Libvirt::read(entry, vm.cpus, additions))?;
        table.finish("in [vm]")?;

        let fix = "[vm] needs `image`: the directory that `cargo xtask image` prints";
        vm.image = image.ok_or_else(|| entry.error(fix))?;
        if vm.network == Network::User {
            vm.gateway.get_or_insert(USER_GATEWAY);
            vm.gateway6.get_or_insert(USER_GATEWAY6);
        }
        Ok(vm)
    }
}

/// Reads `64M`, `64 MiB`, `64mb` or `1G` as bytes.
pub(super) fn size(text: &str, mebibytes: RangeInclusive<usize>) -> Option<usize> {
    let bytes = units::size(&text.to_lowercase(), units::MEMORY).ok()?.try_into().ok()?;
    mebibytes.contains(&(bytes >> 20)).then_some(bytes)
}
