//! The deadline of a drain, which a signal and any number of callers may set.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

#[derive(Clone, Default)]
pub(crate) struct Drain(watch::Sender<Option<Instant>>);

impl Drain {
    /// Begins the drain, or moves its deadline earlier. The deadline never moves later.
    pub(crate) fn begin(&self, time_limit: Duration) {
        let new = Instant::now() + time_limit;
        self.0.send_modify(|deadline| *deadline = Some(deadline.map_or(new, |old| old.min(new))));
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub(crate) async fn begun(&self) {
        // The sender is in `self`, so the wait cannot fail.
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
    }

    /// Waits until `grace` after the deadline.
    pub(crate) async fn overdue(&self, grace: Duration) {
        let mut deadlines = self.0.subscribe();
        loop {
            let deadline = *deadlines.borrow_and_update();
            tokio::select! {
                Some(()) = async { sleep_until(deadline? + grace).await; Some(()) } => return,
                _ = deadlines.changed() => {}
            }
        }
    }
}
