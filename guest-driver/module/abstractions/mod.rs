// SPDX-License-Identifier: MIT OR Apache-2.0

//! Safe abstractions that the `kernel` crate of Linux 7.3 lacks.
//!
//! They know nothing of this driver, and only they use `bindings`. Each module is named for the
//! one in `rust/kernel/` that it would join.

pub(crate) mod file;
pub(crate) mod kthread;
pub(crate) mod miscdevice;
pub(crate) mod pci;
pub(crate) mod task;
