//! Giving the reader of standard output an end of file, while standard input stays open.

use std::fs::File;
use std::io;

#[cfg(unix)]
pub(crate) fn close() -> io::Result<()> {
    // A socket may be standard input too, and then outlives this descriptor. On anything else this fails.
    let _ = rustix::net::shutdown(io::stdout(), rustix::net::Shutdown::Write);
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}

#[cfg(windows)]
#[allow(unsafe_code)]
pub(crate) fn close() -> io::Result<()> {
    use std::os::windows::io::{AsRawHandle, HandleOrNull, IntoRawHandle};

    use windows_sys::Win32::System::Console::{STD_OUTPUT_HANDLE, SetStdHandle};

    let (stdout, sink) = (io::stdout().lock(), File::options().write(true).open("NUL")?);
    let old = stdout.as_raw_handle();
    // SAFETY: the new handle is open, and is never closed.
    if unsafe { SetStdHandle(STD_OUTPUT_HANDLE, sink.into_raw_handle()) } == 0 {
        return Err(io::Error::last_os_error());
    }
    // A parent may have given one handle for several streams.
    if old != io::stdin().as_raw_handle() && old != io::stderr().as_raw_handle() {
        // SAFETY: the standard library asks for the handle at each write, under the lock that is held here. So nothing
        // uses the old one any more.
        drop(unsafe { HandleOrNull::from_raw_handle(old) });
    }
    Ok(())
}
