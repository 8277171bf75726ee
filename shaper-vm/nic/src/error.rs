//! Why no card could be started.

use alloc::string::String;

/// Why no card could be started.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The bus holds no card that has a driver.
    #[error(
        "no supported NIC: found {found}; attach virtio-net (1af4:1000 or 1af4:1041) or a virtual \
         function of an Intel 82576 (8086:10ca) or I350 (8086:1520)"
    )]
    Unsupported {
        /// The network cards that are there, in words.
        found: String,
    },
    /// The rings and buffers do not fit.
    #[error("not enough memory for the NIC's buffers: give the VM at least 64 MiB")]
    OutOfMemory,
    /// A card's registers are missing or misplaced.
    #[error("the NIC's PCI resources are unusable: {0}")]
    Pci(String),
    /// A virtio device would not start.
    #[error("virtio-net: {0}")]
    Virtio(&'static str),
    /// A virtual function, or the host's driver behind it, would not start.
    #[error("Intel virtual function: {0}")]
    VirtualFunction(&'static str),
}
