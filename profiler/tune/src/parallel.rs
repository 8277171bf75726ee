//! Sharing a list of jobs among threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use pacer_profiler::progress;

/// Gives each job to whichever worker is free, under a progress bar. The results are in the jobs' order.
pub(crate) fn map<W: Sync, J: Sync, R: Send>(
    title: &str,
    workers: &[W],
    jobs: &[J],
    work: impl Fn(&W, &J) -> R + Sync,
) -> Vec<R> {
    let (bar, next) = (progress(title, jobs.len() as u64), AtomicUsize::new(0));
    let run = |worker| {
        let places = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let results = places.map_while(|place| Some((place, work(worker, jobs.get(place)?))));
        results.inspect(|_| bar.inc(1)).collect::<Vec<_>>()
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = workers.iter().map(|worker| scope.spawn(|| run(worker))).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_else(|why| panic::resume_unwind(why)))
            .collect()
    });
    results.sort_unstable_by_key(|&(place, _)| place);
    results.into_iter().map(|(_, result)| result).collect()
}
