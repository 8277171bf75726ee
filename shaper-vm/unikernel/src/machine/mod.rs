//! The hardware and the kernel, behind safe interfaces. All of the unikernel's unsafe code is here.
//!
//! The application runs in ring 0 beside Hermit, which is built to leave PCI alone.

mod bus;
pub(crate) mod date;
pub(crate) mod entropy;
pub(crate) mod hermit;
pub(crate) mod ivshmem;
mod memory;
mod uart;

pub(crate) use bus::Bus;
pub(crate) use uart::Uart;
