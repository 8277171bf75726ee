//! The device of a guest VM, named by the kernel driver's node or by its PCI address.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};

use pacer_abi::GuestEnd;
use tokio::time::sleep;

use crate::{kernel, pci};

/// A shaper's heartbeat changes every 50 ms. [`examine`] looks at it this often, and this many times.
const HEARTBEAT_WATCH: (Duration, u32) = (Duration::from_millis(50), 60);

/// How a program reaches its region.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// Through this node of the kernel driver.
    Driver(PathBuf),
    /// It maps the device's `resource2` in sysfs.
    Sysfs,
    /// It maps the device through `vfio-pci`.
    Vfio,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(node) => write!(f, "the kernel driver's {}", node.display()),
            Self::Sysfs => f.write_str("sysfs"),
            Self::Vfio => f.write_str("VFIO"),
        }
    }
}

/// What [`examine`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Examination {
    /// How a listener or a client would use the device.
    pub route: Route,
    /// Whether a live shaper serves the region.
    pub has_shaper: bool,
    /// Whether the guest's kernel maps the region cached.
    pub is_write_back: bool,
}

pub(crate) enum Opened {
    Node(PathBuf),
    Bar(pci::Bar),
}

/// A path that is no PCI address is taken for a node, and is not opened yet.
pub(crate) fn open(path: &Path) -> io::Result<Opened> {
    pci::Function::named(path).map_or_else(|| Ok(Opened::Node(path.into())), |function| function.open())
}

/// Checks that this process could use a device, as [`Listener::device`](crate::Listener::device) names it. It changes
/// nothing in the region, and disturbs no program that is using it.
///
/// # Errors
///
/// Those of `Listener::device`, each with its fix. `ResourceBusy` means that another program has the device.
pub async fn examine(path: impl AsRef<Path>) -> io::Result<Examination> {
    match open(path.as_ref())? {
        Opened::Node(node) => kernel::examine(&node),
        Opened::Bar(bar) => {
            Ok(Examination { route: bar.route.clone(), has_shaper: beats(bar).await, is_write_back: false })
        }
    }
}

async fn beats(bar: pci::Bar) -> bool {
    let (end, (period, looks)) = (GuestEnd::new(bar), HEARTBEAT_WATCH);
    let first = end.heartbeat();
    for _ in 0..looks {
        sleep(period).await;
        if end.heartbeat() != first {
            return true;
        }
    }
    false
}
