//! The pause before another try.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(5);

/// Pauses that double, from 100 ms to 5 s.
#[derive(Debug, Default)]
pub struct Backoff {
    last: Duration,
}

impl Backoff {
    /// The next pause.
    pub fn pause(&mut self) -> Duration {
        self.last = (2 * self.last).clamp(FIRST, LONGEST);
        self.last
    }
}
