//! A [`Path`] between two network devices, for kernels that have no netem.
//!
//! It copies Ethernet frames one by one, so it treats TCP and UDP alike.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};
use socket2::Socket;

use crate::path::{Channel, FRAME, Path};
use crate::tap::{self, HEADER};

/// How soon an idle emulator notices that it should stop.
const POLL: Duration = Duration::from_millis(50);

/// Dropping it stops its threads.
pub(crate) struct Emulator {
    path: Arc<Mutex<Path>>,
    threads: Vec<JoinHandle<Result<()>>>,
}

impl Emulator {
    /// What arrives at either [tap](tap::open) leaves from the other, if the path lets it.
    pub(crate) fn start([a, b]: [Socket; 2], path: Path) -> io::Result<Self> {
        let path = Arc::new(Mutex::new(path));
        let threads = [(a.try_clone()?, b.try_clone()?, 1), (b, a, 2)].map(|(from, to, seed)| {
            let path = Arc::downgrade(&path);
            thread::spawn(move || forward(&from, &to, &path, Channel::new(seed)))
        });
        Ok(Self { path, threads: threads.into() })
    }

    pub(crate) fn set_path(&self, path: Path) {
        *self.path.lock().unwrap_or_else(PoisonError::into_inner) = path;
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.path = Arc::default();
        for error in self.threads.drain(..).filter_map(|thread| thread.join().ok()?.err()) {
            eprintln!("the path emulator broke: {error}");
        }
    }
}

fn forward(mut from: &Socket, to: &Socket, path: &Weak<Mutex<Path>>, mut channel: Channel) -> Result<()> {
    tap::set_realtime_priority();
    let (start, mut buffer) = (Instant::now(), [0; 2048]);
    let (mut in_flight, mut numbers) = (BTreeMap::<(Duration, Option<u64>), Vec<u8>>::new(), 0..);
    while let Some(path) = path.upgrade().and_then(|path| path.lock().ok().map(|path| *path)) {
        while let Some(frame) = in_flight.first_entry().filter(|frame| frame.key().0 <= start.elapsed()) {
            // Nothing crosses to a device that is down.
            let _ = to.send(&frame.remove());
        }
        match from.read(&mut buffer) {
            Ok(length) => {
                let bytes = u32::try_from(length - HEADER)?;
                ensure!(bytes <= FRAME, "a batch of packets came as one frame");
                let due = channel.send(&path, bytes, start.elapsed());
                in_flight.extend(due.map(|due| ((due, numbers.next()), buffer[..length].to_vec())));
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let wait =
                    in_flight.keys().next().map_or(POLL, |(due, _)| due.saturating_sub(start.elapsed()));
                // After an interruption, the next turn waits again.
                let _ = ppoll(
                    &mut [PollFd::new(from.as_fd(), PollFlags::POLLIN)],
                    Some(wait.min(POLL).into()),
                    None,
                );
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
