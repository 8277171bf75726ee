//! Loading a page for real, with a browser's connections and pauses.

use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};

use crate::http::{self, CONNECTIONS, Client, GZIP};
use crate::page_load::{PageLoad, Request};

/// What a browser holds of a page's objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cache {
    /// Nothing.
    Cold,
    /// All of them, and it asks whether they have changed.
    Warm,
}

struct Browser<'a> {
    load: &'a PageLoad<'a>,
    cache: Cache,
    client: Client,
    /// Holds a token for each connection that is free.
    free: Mutex<Receiver<()>>,
    freed: Sender<()>,
    error: OnceLock<Error>,
}

/// Makes a load's requests on new connections to `address`, and returns how long they took.
pub(crate) fn load(load: &PageLoad<'_>, address: SocketAddr, cache: Cache) -> Result<Duration> {
    let (freed, free) = mpsc::channel();
    (0..CONNECTIONS).try_for_each(|_| freed.send(()))?;
    let browser = Browser {
        load,
        cache,
        client: Client::new(address),
        free: free.into(),
        freed,
        error: OnceLock::new(),
    };
    let start = Instant::now();
    for first in [&[0], &load.last[..]] {
        thread::scope(|scope| browser.start(scope, first));
    }
    browser.error.into_inner().map_or(Ok(start.elapsed()), Err)
}

impl Browser<'_> {
    fn start<'s>(&'s self, scope: &'s Scope<'s, '_>, requests: &[usize]) {
        for &place in requests {
            scope.spawn(move || {
                if let Err(error) = self.fetch(scope, place) {
                    // The first error is the one to report.
                    let _ = self.error.set(error);
                }
            });
        }
    }

    fn fetch<'s>(&'s self, scope: &'s Scope<'s, '_>, place: usize) -> Result<()> {
        let Request { resource, pause, after_start, after_end } = &self.load.requests[place];
        thread::sleep(*pause);
        self.free.lock().unwrap_or_else(PoisonError::into_inner).recv()?;
        let validator = resource.validator.clone().filter(|_| self.cache == Cache::Warm && place > 0);
        let result =
            self.client.get(&resource.url, [GZIP].into_iter().chain(validator)).and_then(|response| {
                self.start(scope, after_start);
                http::finish(response, &[resource.status, 304], u64::MAX)
            });
        self.freed.send(())?;
        result.with_context(|| http::target(&resource.url).to_owned())?;
        self.start(scope, after_end);
        Ok(())
    }
}
