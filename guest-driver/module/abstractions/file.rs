// SPDX-License-Identifier: MIT OR Apache-2.0

//! Opening a file again, and the events of `poll`.

use core::ptr::NonNull;

use kernel::{
    bindings,
    error::from_err_ptr,
    fs::File,
    prelude::*,
    sync::aref::ARef, //
};

/// The bits of the mask that `poll` returns.
pub(crate) mod events {
    pub(crate) use kernel::bindings::{
        POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI, POLLRDHUP, POLLRDNORM, POLLWRNORM,
    };
}

/// Opens the path of `file` once more, as the same user and without a check of its mode.
pub(crate) fn reopen(file: &File, flags: u32) -> Result<ARef<File>> {
    // SAFETY: An open file's path is valid and does not change.
    let path = unsafe { &raw const (*file.as_ptr()).__bindgen_anon_1.f_path };
    // SAFETY: The borrow of `file` keeps its path and its credentials alive.
    let opened = unsafe { bindings::dentry_open(path, flags as c_int, file.cred().as_ptr()) };
    let opened = NonNull::new(from_err_ptr(opened)?.cast()).ok_or(ENODEV)?;
    // SAFETY: We own the one reference to the new file, so no `fdget_pos` is under way on it, and
    // `File` is a transparent wrapper of `struct file`.
    Ok(unsafe { ARef::from_raw(opened) })
}
