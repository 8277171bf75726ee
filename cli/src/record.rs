//! `pacer serve --record`: writes the guest's trace to a log for `pacer profile`.
//!
//! A thread of its own formats and writes, so a slow disk drops records, which the log marks, and delays no cell.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use pacer_core::cell_capacity;
use pacer_schedule::{Server, log};
use pacer_user::{Listener, Step};
use tracing::warn;

const WRITE_INTERVAL: Duration = Duration::from_millis(50);
/// The most records that are buffered between two writes.
const TRACE_CAPACITY: usize = 1 << 16;

/// Records until it is dropped, and then writes what is left.
pub(crate) struct Recorder {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Recorder {
    /// Creates the log, for its owner alone: it holds what Pacer hides. An existing file may be readable by
    /// others, so none is reused.
    pub(crate) fn start(
        path: &Path,
        listener: &Arc<Listener>,
        classes_file: String,
        payload: usize,
        has_map: bool,
    ) -> Result<Self> {
        listener.start_trace(TRACE_CAPACITY).context("cannot start the trace for --record")?;
        let header = Server::new(classes_file, cell_capacity(payload) as u64, has_map)?;
        let file = (OpenOptions::new().write(true).create_new(true).mode(0o600).open(path))
            .and_then(|mut file| file.write_all(header.to_string().as_bytes()).and(Ok(file)))
            .with_context(|| format!("cannot create {}; give --record a new file", path.display()))?;

        let (stop, stopped) = mpsc::channel();
        let (listener, path) = (Arc::clone(listener), path.to_owned());
        let thread = thread::Builder::new().name("record".into()).spawn(move || {
            if let Err(error) = drain(&listener, file, &stopped) {
                warn!("stopped recording to {}: {error}", path.display());
                // If stopping the trace fails, it fills up and then does no more work.
                let _ = listener.start_trace(0);
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // These fail only if the thread has already ended, and it logs its own errors.
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn drain(listener: &Listener, mut file: File, stopped: &Receiver<()>) -> io::Result<()> {
    let mut has_warned = false;
    loop {
        let is_last = stopped.recv_timeout(WRITE_INTERVAL) != Err(RecvTimeoutError::Timeout);
        let records = listener.take_trace()?;
        file.write_all(log::lines(&records).as_bytes())?;
        if !has_warned && records.iter().any(|record| record.step == Step::Dropped) {
            warn!("--record fell behind and dropped records; the log marks each gap");
            has_warned = true;
        }
        if is_last {
            return Ok(());
        }
    }
}
