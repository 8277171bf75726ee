//! A named pipe that only this user can open. By default, Windows lets everyone read one.

#![allow(unsafe_code)]

use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::null_mut;

use tokio::net::windows::named_pipe::{NamedPipeServer, ServerOptions};
use windows_sys::Win32::Foundation::{FALSE, LocalFree};
use windows_sys::Win32::Security::Authorization::{
    ConvertSidToStringSidW, ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
};
use windows_sys::Win32::Security::{
    GetTokenInformation, SECURITY_ATTRIBUTES, TOKEN_QUERY, TOKEN_USER, TokenUser,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};
use windows_sys::core::BOOL;

pub(super) struct PrivatePipe {
    name: String,
    /// Its security descriptor in SDDL, as UTF-16 with a final zero.
    descriptor: Vec<u16>,
}

impl PrivatePipe {
    /// Also returns the first instance. Fails if the name is taken.
    pub(super) fn create(name: String) -> io::Result<(Self, NamedPipeServer)> {
        // An access list that inherits nothing, with one entry: all rights for this user.
        let descriptor = format!("D:P(A;;GA;;;{})\0", this_user()?).encode_utf16().collect();
        let pipe = Self { name, descriptor };
        pipe.instance(true).map(|first| (pipe, first))
    }

    pub(super) fn another_instance(&self) -> io::Result<NamedPipeServer> {
        self.instance(false)
    }

    fn instance(&self, is_first: bool) -> io::Result<NamedPipeServer> {
        let mut attributes = SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>().try_into().map_err(io::Error::other)?,
            lpSecurityDescriptor: null_mut(),
            bInheritHandle: FALSE,
        };
        let mut options = ServerOptions::new();
        options.first_pipe_instance(is_first).reject_remote_clients(true);
        // SAFETY: the text ends with a zero. The first call allocates the descriptor, which the pipe copies, and which is
        // then freed once.
        unsafe {
            let (text, binary) = (self.descriptor.as_ptr(), &raw mut attributes.lpSecurityDescriptor);
            check(ConvertStringSecurityDescriptorToSecurityDescriptorW(
                text,
                SDDL_REVISION_1,
                binary,
                null_mut(),
            ))?;
            let pipe = options.create_with_security_attributes_raw(&self.name, (&raw mut attributes).cast());
            LocalFree(attributes.lpSecurityDescriptor);
            pipe
        }
    }
}

/// The security identifier of this process's user, such as `S-1-5-21-1-2-3-1001`.
fn this_user() -> io::Result<String> {
    let mut token = null_mut();
    // SAFETY: if the call succeeds, `token` is a new handle that nothing else owns.
    let token = unsafe {
        check(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &raw mut token))?;
        OwnedHandle::from_raw_handle(token)
    };
    // Room for the largest identifier, of 68 bytes, after the `TOKEN_USER` that points to it.
    let (mut user, mut text) = ([TOKEN_USER::default(); 16], null_mut());
    let mut size = size_of_val(&user).try_into().map_err(io::Error::other)?;
    // SAFETY: `user` has `size` bytes and does not move. The second call allocates `text`,
    // which ends with a zero, and is freed once.
    unsafe {
        let user = user.as_mut_ptr();
        check(GetTokenInformation(token.as_raw_handle(), TokenUser, user.cast(), size, &raw mut size))?;
        check(ConvertSidToStringSidW((*user).User.Sid, &raw mut text))?;
        let units: Vec<_> = (0..).map(|index| *text.add(index)).take_while(|&unit| unit != 0).collect();
        LocalFree(text.cast());
        String::from_utf16(&units).map_err(io::Error::other)
    }
}

fn check(succeeded: BOOL) -> io::Result<()> {
    if succeeded == FALSE { Err(io::Error::last_os_error()) } else { Ok(()) }
}
