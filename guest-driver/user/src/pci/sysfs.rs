//! Mapping the BAR of a device that has no driver.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use super::{Bar, Function, Mapping};
use crate::device::Route;

/// The command register's offset in configuration space, and its bit that lets the device answer at its BARs.
const COMMAND: u64 = 4;
const MEMORY_SPACE: u8 = 1 << 1;

pub(super) fn map(function: &Function) -> io::Result<Bar> {
    let file = function.open_file(&function.dir.join("resource2"))?;
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => function.busy(),
        TryLockError::Error(error) => error,
    })?;
    let mapping = Mapping::new(&file, 0, file.metadata()?.len()).map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => {
                "a kernel in lockdown, as under Secure Boot, refuses that: give the machine an IOMMU, and bind the \
                 device to vfio-pci"
            }
            _ => "see `dmesg`",
        };
        function.error(error.kind(), format!("its memory cannot be mapped through sysfs: {error}"), fix)
    })?;
    enable(function)?;
    Ok(Bar { mapping, route: Route::Sysfs, _claim: vec![file] })
}

/// Firmware need not enable a device that it does not boot from.
fn enable(function: &Function) -> io::Result<()> {
    let mut command = [0];
    File::open(function.dir.join("config"))?.read_exact_at(&mut command, COMMAND)?;
    if command[0] & MEMORY_SPACE != 0 {
        return Ok(());
    }
    let switch = function.dir.join("enable");
    fs::write(&switch, "1").map_err(|error| {
        let fix = format!("as root, write 1 to {}", switch.display());
        function.error(error.kind(), format!("it is disabled, and cannot be enabled: {error}"), fix)
    })
}
