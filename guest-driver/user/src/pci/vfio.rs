//! Mapping the BAR of a device that is bound to `vfio-pci`, by the container and group interface of `linux/vfio.h`.
//!
//! No memory is mapped for DMA, so the device can reach none, and nothing is pinned.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;
use std::ptr;

use super::{Bar, Function, Mapping};
use crate::device::Route;

const NODES: &str = "/dev/vfio";

/// `_IO(VFIO_TYPE, VFIO_BASE + index)`.
const fn number(index: u32) -> u32 {
    (b';' as u32) << 8 | (100 + index)
}

const SET_IOMMU: u32 = number(2);
const GROUP_SET_CONTAINER: u32 = number(4);
const GROUP_GET_DEVICE_FD: u32 = number(6);
const DEVICE_GET_REGION_INFO: u32 = number(8);

const TYPE1V2_IOMMU: usize = 3;
const BAR2_REGION_INDEX: u32 = 2;

/// `struct vfio_region_info`.
#[repr(C)]
#[derive(Default)]
struct RegionInfo {
    argsz: u32,
    flags: u32,
    index: u32,
    cap_offset: u32,
    size: u64,
    offset: u64,
}

pub(super) fn map(function: &Function) -> io::Result<Bar> {
    let failed = |what: &'static str, fix: &'static str| {
        move |error: io::Error| function.error(error.kind(), format!("{what}: {error}"), fix)
    };
    let no_group =
        || function.error(ErrorKind::NotFound, "it is in no IOMMU group", "give the machine an IOMMU");
    // Only one process can have a group open.
    let group =
        function.open_file(&Path::new(NODES).join(function.link("iommu_group").ok_or_else(no_group)?))?;
    let container = function.open_file(&Path::new(NODES).join("vfio"))?;

    set_container(&group, &container).map_err(failed(
        "VFIO refuses its IOMMU group",
        "put it behind a PCIe root port of its own, so that it shares the group with no device that has a driver",
    ))?;
    set_iommu(&container).map_err(failed(
        "VFIO cannot use the IOMMU",
        "load vfio_iommu_type1, and give the machine's IOMMU `intremap=on`",
    ))?;
    let device =
        open_device(&group, &function.address).map_err(failed("VFIO cannot open it", "see `dmesg`"))?;
    let mapping = (bar_info(&device).and_then(|bar| Mapping::new(&device, bar.offset, bar.size)))
        .map_err(failed("its memory cannot be mapped through VFIO", "see `dmesg`"))?;
    Ok(Bar { mapping, route: Route::Vfio, _claim: vec![device, group, container] })
}

fn set_container(group: &File, container: &File) -> io::Result<()> {
    let mut fd = container.as_raw_fd();
    // SAFETY: It reads one `int`.
    unsafe { ioctl(group, GROUP_SET_CONTAINER, (&raw mut fd).cast()) }.map(drop)
}

fn set_iommu(container: &File) -> io::Result<()> {
    // SAFETY: It takes its argument by value.
    unsafe { ioctl(container, SET_IOMMU, ptr::without_provenance_mut(TYPE1V2_IOMMU)) }.map(drop)
}

fn open_device(group: &File, address: &str) -> io::Result<File> {
    let name = CString::new(address)?;
    // SAFETY: It reads a C string.
    let fd = unsafe { ioctl(group, GROUP_GET_DEVICE_FD, name.as_ptr().cast_mut().cast()) }?;
    // SAFETY: It returns a new descriptor, which nothing else owns.
    Ok(unsafe { File::from_raw_fd(fd) })
}

#[expect(clippy::cast_possible_truncation, reason = "the struct has 32 bytes")]
fn bar_info(device: &File) -> io::Result<RegionInfo> {
    let mut info =
        RegionInfo { argsz: size_of::<RegionInfo>() as u32, index: BAR2_REGION_INDEX, ..Default::default() };
    // SAFETY: It reads and writes at most `argsz` bytes, and any bytes are a valid `RegionInfo`.
    unsafe { ioctl(device, DEVICE_GET_REGION_INFO, (&raw mut info).cast()) }?;
    Ok(info)
}

/// # Safety
///
/// `argument` is what that ioctl of `file` takes.
unsafe fn ioctl(file: &File, number: u32, argument: *mut c_void) -> io::Result<c_int> {
    // SAFETY: By this function's contract.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), number as _, argument) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
