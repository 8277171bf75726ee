//! The shaper of one client in this process, on Windows, macOS and Linux.
//!
//! It runs the same engine, loop and worker as the Linux shaper, and has a thread for each thing that only Linux's kernel
//! would do for it:
//!
//! ```text
//!   socket ─ receiver ─ queue ─ epoch thread ─ Alarm ─ guest's task
//!            stamps arrivals    plans, seals,  keeps the guest's locks
//!                               sends          off the epoch thread
//! ```
//!
//! All that differs between the systems is in `os`.

mod alarm;
mod clock;
mod os;
mod platform;
mod port;
pub(crate) mod region;
mod shaper;
mod wakeup;

pub use alarm::Alarm;
pub use clock::now;
pub use region::Region;
pub use shaper::{Attachment, Doorbell, Shaper};
