//! Runs a provider's shaper, as a child process or as the shaping VM, from one configuration file.
//!
//! [`supervise`] starts the shaper, gives it its tenants, and starts it again when it dies or stops
//! answering. Each tenant has a socket in the run directory, at which its guest can [`join`].
//! [`Report::fetch`] reads the provider's counters. `docs/shaping-vm.md` is the manual.

mod backoff;
pub mod config;
mod door;
pub mod hosted;
mod report;
mod run_dir;
mod shaper;
mod supervisor;
mod tenants;
pub mod usage;
mod vm;

pub use backoff::Backoff;
pub use door::{Tenancy, join};
pub use report::{Report, TenantReport};
pub use supervisor::supervise;
pub use vm::libvirt;

/// Why a shaper did not do as it was asked.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It will not, and says why. Asking again would not help.
    #[error("{0}")]
    Refused(String),
    /// It could not be started, or died, or stopped answering. A new one may do better.
    #[error("{0:#}")]
    Lost(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Lost(error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(error.into())
    }
}
