//! The log, on standard error.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::Layer;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

/// Lines that may wait for a slow reader. More are dropped.
const BACKLOG: usize = 1024;
/// Each place in the code may warn this often in each [`WINDOW`].
const BURST: u64 = 20;
const WINDOW: Duration = Duration::from_secs(10);

/// Starts the log of a command that ends by itself.
pub(crate) fn start(level: Level) {
    subscriber(level, BoxMakeWriter::new(io::stderr)).init();
}

/// Starts the log of a command that carries traffic. It never waits for its reader, and leaves out floods of warnings.
/// Dropping the guard writes the lines that remain.
pub(crate) fn start_for_service(level: Level) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).finish(io::stderr());
    let limit =
        RateLimit { dropped: writer.error_counter(), writer: writer.clone(), state: Mutex::default() };
    subscriber(level, BoxMakeWriter::new(writer)).with(limit).init();
    guard
}

fn subscriber(level: Level, writer: BoxMakeWriter) -> impl Subscriber {
    let builder = tracing_subscriber::fmt().with_writer(writer).with_ansi(false).with_target(false);
    builder.with_max_level(level).log_internal_errors(false).finish()
}

/// Limits warnings, and says how many lines were left out or dropped.
struct RateLimit {
    writer: NonBlocking,
    dropped: ErrorCounter,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When each place's window began, and its warnings since.
    windows: HashMap<Identifier, (Instant, u64)>,
    /// The dropped lines that have been reported.
    reported: usize,
}

impl RateLimit {
    /// A subscriber cannot log, so this writes the line itself.
    fn remark(&self, text: &str) {
        // This writer drops what it has no room for, and never fails.
        let _ = self.writer.clone().write_all(format!("({text})\n").as_bytes());
    }
}

impl<S: Subscriber> Layer<S> for RateLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let (state, now) = (&mut *self.state.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        let dropped = self.dropped.dropped_lines();
        if dropped > state.reported {
            self.remark(&format!(
                "{} lines were dropped, because nothing read the log",
                dropped - state.reported
            ));
            // If that line was dropped too, it does not count.
            state.reported =
                if self.dropped.dropped_lines() == dropped { dropped } else { state.reported + 1 };
        }
        if *event.metadata().level() != Level::WARN {
            return true;
        }
        let (start, count) = state.windows.entry(event.metadata().callsite()).or_insert((now, 0));
        if now >= *start + WINDOW {
            if *count > BURST {
                self.remark(&format!("{} warnings like the next were left out", *count - BURST));
            }
            (*start, *count) = (now, 0);
        }
        *count += 1;
        *count <= BURST
    }
}
