//! The builds that cargo cannot do alone: the shaping VM's image, the test kernel, the guest driver, the Debian
//! packages, and the clients for Windows and macOS. `cargo xtask` and the end-to-end tests both call them.

pub mod cache;
pub mod command;
pub mod cross;
pub mod image;
pub mod linux;
pub mod module;
pub mod package;
pub mod tools;
pub mod workspace;
