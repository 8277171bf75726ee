//! Guests that misuse their own region. Each keeps a tunnel running, so that the shaper has reason to read it.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use pacer_abi::{Class, Command, GuestEnd, Key, MILLIS, Name, Schedule, Steady, Trouble};
use pacer_hosted::{Attachment, Mapping};

use super::host::EPOCH;

const CLASS: Class =
    Class { name: Name::DEFAULT, schedule: Schedule::Steady(Steady::new(20 * MILLIS, 100 * MILLIS)) };
/// A guest attaches anew after this many epochs, and so finds a shaper that has restarted.
const SESSION_EPOCHS: usize = 150;

#[derive(Clone, Copy)]
pub(super) enum Misbehaviour {
    /// Keeps its ring of commands full, and never reads an event.
    Flood,
    /// Writes noise all over its region.
    Corrupt,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    successes: AtomicU64,
}

pub(super) struct MaliciousGuest {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl MaliciousGuest {
    pub(super) fn start(misbehaviour: Misbehaviour, socket: PathBuf, key: Key, seed: u64) -> Self {
        let shared = Arc::new(Shared::default());
        let theirs = Arc::clone(&shared);
        let thread = thread::spawn(move || {
            let mut rng = Rng::with_seed(seed);
            while !theirs.stop.load(Relaxed) {
                // A session fails while the shaper is down. The count of successes shows that not all did.
                let _ = run_session(misbehaviour, &socket, key, &mut rng, &theirs);
                thread::sleep(10 * EPOCH);
            }
        });
        Self { shared, thread: Some(thread) }
    }

    /// Commands that the shaper took from a full ring, or sessions that noise ended.
    pub(super) fn successes(&self) -> u64 {
        self.shared.successes.load(Relaxed)
    }
}

impl Drop for MaliciousGuest {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        // A panic has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn run_session(
    misbehaviour: Misbehaviour,
    socket: &Path,
    key: Key,
    rng: &mut Rng,
    shared: &Shared,
) -> Result<()> {
    let stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(Duration::from_secs(2)))?;
    let region = Mapping::new(Attachment::receive(&stream)?.region)?;
    let mut end = GuestEnd::new(&*region);
    let mut epochs =
        (0..SESSION_EPOCHS).take_while(|_| !shared.stop.load(Relaxed)).inspect(|_| thread::sleep(EPOCH));
    end.greet().map_err(anyhow::Error::msg)?;
    if !epochs.any(|_| matches!(end.attachment(), Ok(pacer_abi::Attachment::Attached(_)))) {
        return Ok(());
    }
    for command in [Command::Class(CLASS), Command::Key(key), Command::Commit] {
        end.send(&command);
    }
    match misbehaviour {
        Misbehaviour::Flood => {
            let mut fill = || {
                let command = if rng.bool() { Command::Class(CLASS) } else { Command::HangUp { dial: 0 } };
                (0_u64..).take_while(|_| end.send(&command)).count() as u64
            };
            fill();
            epochs.for_each(|_| _ = shared.successes.fetch_add(fill(), Relaxed));
        }
        Misbehaviour::Corrupt => {
            // The region's identity header is left intact, or this guest could never attach again.
            let first = size_of::<pacer_abi::layout::Identity>() / size_of::<u64>();
            for _ in epochs.by_ref().skip(SESSION_EPOCHS / 3).take(SESSION_EPOCHS / 3) {
                for _ in 0..4096 {
                    // Indices and control words lie near the start.
                    let reach = (region.len() >> rng.u32(..12)).max(2 * first);
                    region[rng.usize(first..reach)].store(rng.u64(..) >> rng.u32(..64), Relaxed);
                }
            }
            // The noise has also hit the shaper's cut-off status, which its next heartbeat writes again.
            let is_cut_off = |_| matches!(end.attachment(), Err(Trouble::CutOff(_)));
            shared.successes.fetch_add(epochs.any(is_cut_off).into(), Relaxed);
        }
    }
    Ok(())
}
