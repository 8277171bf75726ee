//! Runs a provider's shaper, as a child process or as the shaping VM, from one configuration file.
//!
//! [`supervise`] starts the shaper, gives it its tenants, and starts it again when it dies or stops
//! answering. Each tenant has a socket in the run directory, at which its guest can [`join`].
//! [`admin::ask`] changes the tenants, reads the counters and drains it. `docs/operate/shaping-vm.md` and
//! `docs/operate/tenants.md` are the manual.

mod access;
pub mod admin;
mod attach_socket;
mod backoff;
pub mod config;
mod drain;
pub mod hosted;
mod live_tenants;
mod meter;
pub mod metrics;
mod recorder;
mod report;
mod run_dir;
mod shaper;
mod socket_dir;
mod supervisor;
mod tenants;
pub mod usage;
mod vm;

pub use attach_socket::{Tenancy, join};
pub use backoff::Backoff;
pub use meter::Meter;
pub use report::{Report, TenantReport, Terms};
pub use supervisor::{supervise, supervise_with};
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
