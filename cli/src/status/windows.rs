//! A status socket on Windows: a named pipe that only this user can open, and a file that names it.
//!
//! The file gives `--status` and `--socket` the meaning that they have elsewhere. It holds `pacer-pipe-v1` and a random
//! number, so that nobody can take the pipe's name first. Windows deletes it when its process ends.

use std::env;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::windows::named_pipe::{ClientOptions, NamedPipeClient, NamedPipeServer};
use windows_sys::Win32::Foundation::ERROR_PIPE_BUSY;
use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_DELETE_ON_CLOSE;

use super::private_pipe::PrivatePipe;

const TAG: &str = "pacer-pipe-v1";
/// More than a whole file.
const MAX_FILE: u64 = 64;
/// The wait for the next instance of a pipe, when another caller has just taken one.
const BUSY_PAUSE: Duration = Duration::from_millis(10);

pub(super) type Stream = NamedPipeServer;

pub(super) struct Listener {
    pipe: PrivatePipe,
    /// The instance that the next caller gets. There is always one, so the name is never free.
    next: NamedPipeServer,
    _file: File,
}

impl Listener {
    pub(super) fn bind(path: &Path) -> io::Result<Self> {
        let mut number = [0; 16];
        getrandom::fill(&mut number)?;
        let number = u128::from_ne_bytes(number);
        let (pipe, next) = PrivatePipe::create(pipe_name(number))?;
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .custom_flags(FILE_FLAG_DELETE_ON_CLOSE)
            .open(path)?;
        file.write_all(format!("{TAG} {number:032x}\n").as_bytes())?;
        Ok(Self { pipe, next, _file: file })
    }

    pub(super) async fn accept(&mut self) -> io::Result<Stream> {
        let connected = self.next.connect().await;
        let stream = std::mem::replace(&mut self.next, self.pipe.another_instance()?);
        connected.map(|()| stream)
    }
}

pub(super) async fn connect(path: &Path) -> io::Result<NamedPipeClient> {
    let name = pipe_named_in(path)?;
    loop {
        match ClientOptions::new().open(&name) {
            Err(error) if error.raw_os_error() == Some(ERROR_PIPE_BUSY.cast_signed()) => {
                tokio::time::sleep(BUSY_PAUSE).await
            }
            other => return other,
        }
    }
}

/// The directory that holds sockets by default, in this user's profile.
pub(super) fn directory() -> Result<PathBuf> {
    let path = PathBuf::from(env::var_os("LOCALAPPDATA").context("LOCALAPPDATA is not set")?).join("pacer");
    fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display()))?;
    Ok(path)
}

pub(super) fn is_socket(path: &Path) -> bool {
    pipe_named_in(path).is_ok()
}

/// Removes a file that a power cut left behind, and says whether it did.
pub(super) fn remove_if_stale(path: &Path) -> bool {
    let is_gone = |name| File::open(name).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    pipe_named_in(path).is_ok_and(is_gone) && fs::remove_file(path).is_ok()
}

fn pipe_name(number: u128) -> String {
    format!(r"\\.\pipe\pacer-{number:032x}")
}

fn pipe_named_in(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE).read_to_end(&mut bytes)?;
    let digits = str::from_utf8(&bytes).ok().and_then(|text| text.strip_prefix(TAG)?.strip_prefix(' '));
    let number = digits.and_then(|digits| u128::from_str_radix(digits.trim_end(), 16).ok());
    let message = "it is no status socket; give the path that `pacer connect` got as --status";
    number.map(pipe_name).ok_or_else(|| io::Error::new(ErrorKind::InvalidData, message))
}
