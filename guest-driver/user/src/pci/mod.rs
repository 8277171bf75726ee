//! A region in user space, without the kernel driver: the memory BAR of an ivshmem device.
//!
//! The driver that the device is bound to decides the route. Both routes map the BAR uncached, which keeps stores in
//! order. Sysfs also offers a write-combining mapping, which would not.

mod mapping;
mod sysfs;
#[cfg(test)]
mod tests;
mod vfio;

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pacer_abi::layout::MAGIC;

use self::mapping::Mapping;
use crate::device::{Opened, Route};

const DEVICES: &str = "/sys/bus/pci/devices";
/// ivshmem's IDs, as sysfs shows them.
const IVSHMEM: [(&str, &str); 2] = [("vendor", "0x1af4"), ("device", "0x1110")];

/// A region that this process alone has mapped.
pub(crate) struct Bar {
    mapping: Mapping,
    pub route: Route,
    /// These keep other programs out until they are closed, as they also are if this one crashes.
    _claim: Vec<File>,
}

impl Deref for Bar {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        &self.mapping
    }
}

/// A PCI function, which may not exist.
pub(crate) struct Function {
    /// In full, as in `0000:01:00.0`.
    address: String,
    /// Its directory in sysfs.
    dir: PathBuf,
}

impl Function {
    /// The function that `name` is the address of, with or without a domain.
    pub(crate) fn named(name: &Path) -> Option<Self> {
        Some(Self::new(Path::new(DEVICES), full_address(name.to_str()?)?))
    }

    fn new(devices: &Path, address: String) -> Self {
        Self { dir: devices.join(&address), address }
    }

    pub(crate) fn open(&self) -> io::Result<Opened> {
        if !self.is_ivshmem() {
            let (kind, what) = match self.dir.exists() {
                true => (ErrorKind::InvalidInput, "it is not an ivshmem device"),
                false => (ErrorKind::NotFound, "there is no such PCI device"),
            };
            let others = ivshmem_addresses(self.dir.parent().unwrap_or(&self.dir));
            let fix =
                others.map_or(NO_IVSHMEM.into(), |others| format!("this machine has ivshmem at {others}"));
            return Err(self.error(kind, what, fix));
        }
        let bar = match self.link("driver").as_deref() {
            None => sysfs::map(self)?,
            Some("vfio-pci") => vfio::map(self)?,
            Some("pacer") => return self.node().map(Opened::Node),
            Some(other) => {
                let fix = format!(
                    "if it is your region, write its address to {}/driver/unbind",
                    self.dir.display()
                );
                return Err(self.error(ErrorKind::InvalidInput, format!("the driver {other} has it"), fix));
            }
        };
        if bar.first().map(|word| word.load(Relaxed)) != Some(MAGIC) {
            let fix =
                "name the device that the provider gave this tenant's region, once its shaper has started";
            return Err(self.error(ErrorKind::InvalidData, "its memory is not a Pacer region", fix));
        }
        Ok(Opened::Bar(bar))
    }

    fn is_ivshmem(&self) -> bool {
        IVSHMEM
            .iter()
            .all(|(file, id)| fs::read_to_string(self.dir.join(file)).is_ok_and(|text| text.trim() == *id))
    }

    /// The last component of what one of its symbolic links points at.
    fn link(&self, name: &str) -> Option<String> {
        Some(fs::read_link(self.dir.join(name)).ok()?.file_name()?.to_str()?.into())
    }

    /// The kernel driver's node for it.
    fn node(&self) -> io::Result<PathBuf> {
        let entry = fs::read_dir(self.dir.join("misc")).ok().and_then(|mut nodes| nodes.next()?.ok());
        let missing = || self.error(ErrorKind::NotFound, "pacer.ko has made no node for it", "see `dmesg`");
        Ok(Path::new("/dev").join(entry.ok_or_else(missing)?.file_name()))
    }

    fn error(&self, kind: ErrorKind, what: impl Display, fix: impl Display) -> io::Error {
        io::Error::new(kind, format!("cannot use {}: {what}; {fix}", self.address))
    }

    fn busy(&self) -> io::Error {
        let fix = "without pacer.ko a region serves one program, so stop that one or give this one a tenant of its own";
        self.error(ErrorKind::ResourceBusy, "another program is using it", fix)
    }

    /// Opens one of the files that lead to its memory.
    fn open_file(&self, path: &Path) -> io::Result<File> {
        File::options().read(true).write(true).open(path).map_err(|error| {
            let fix = match error.kind() {
                ErrorKind::ResourceBusy => return self.busy(),
                ErrorKind::PermissionDenied => "run as root, or make this user the file's owner",
                _ => "a container or a unit's sandbox must leave that file present and writable",
            };
            self.error(error.kind(), format!("{}: {error}", path.display()), fix)
        })
    }
}

const NO_IVSHMEM: &str = "give this machine its tenant's region as an ivshmem device";

/// What to do when a node of the kernel driver does not exist.
pub(crate) fn advice_without_a_node() -> String {
    match ivshmem_addresses(Path::new(DEVICES)) {
        Some(addresses) => {
            format!("load pacer.ko, or name the region by its PCI address: ivshmem is at {addresses}")
        }
        None => format!(
            "{NO_IVSHMEM}, and then load pacer.ko or name that device by its PCI address, such as 0000:01:00.0"
        ),
    }
}

/// A list for a message, unless it would be empty.
fn ivshmem_addresses(devices: &Path) -> Option<String> {
    let names = fs::read_dir(devices).ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let functions = names.map(|address| Function::new(devices, address)).filter(Function::is_ivshmem);
    let mut addresses: Vec<_> = functions.map(|function| function.address).collect();
    addresses.sort();
    (!addresses.is_empty()).then(|| addresses.join(", "))
}

/// `[DOMAIN:]BUS:DEVICE.FUNCTION`, as sysfs spells it.
fn full_address(text: &str) -> Option<String> {
    let (rest, function) = text.split_once('.')?;
    let (rest, device) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0000", rest));
    let fields = [(domain, 4..=8), (bus, 2..=2), (device, 2..=2), (function, 1..=1)];
    let is_valid = (fields.iter()).all(|(field, digits)| {
        digits.contains(&field.len()) && field.bytes().all(|byte| byte.is_ascii_hexdigit())
    });
    is_valid.then(|| format!("{domain}:{bus}:{device}.{function}").to_ascii_lowercase())
}
