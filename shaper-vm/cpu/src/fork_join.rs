//! Running one job on several cores at once, with no allocation and no lock.
//!
//! Core 0 lends each other core a closure on its own stack, runs its own, and returns only when all have finished. A
//! fork and its join each move one cache line.

#![allow(unsafe_code)]

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

type Task<'a> = &'a mut (dyn FnMut() + Send + 'a);

/// How cores wait for each other.
pub trait Parking: Send + Sync {
    /// Keeps `core`, which is the caller's, waiting while `is_ready` is false. It may return sooner.
    fn park(&self, core: usize, is_ready: &dyn Fn() -> bool);

    /// What `core` waits for has just become true.
    fn unpark(&self, core: usize);
}

/// Processors fetch cache lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Slot {
    /// A [`Task`] that the worker owns until it makes this null again.
    task: AtomicPtr<()>,
    /// One end has been dropped, perhaps by a panic.
    is_closed: AtomicBool,
}

/// Core 0's end. Dropping it ends the workers.
pub struct ForkJoin<P: Parking> {
    parking: Arc<P>,
    /// For cores 1 and up.
    slots: Vec<Arc<Slot>>,
}

/// Another core's end.
pub struct Worker<P: Parking> {
    core: usize,
    parking: Arc<P>,
    slot: Arc<Slot>,
}

impl<P: Parking> ForkJoin<P> {
    /// For so many cores in all. Each worker must be [served](Worker::serve) or dropped.
    pub fn new(cores: usize, parking: Arc<P>) -> (Self, Vec<Worker<P>>) {
        let worker = |core| Worker { core, parking: parking.clone(), slot: Arc::default() };
        let workers: Vec<_> = (1..cores).map(worker).collect();
        (Self { slots: workers.iter().map(|worker| worker.slot.clone()).collect(), parking }, workers)
    }

    /// How many cores there are, with core 0.
    pub fn cores(&self) -> usize {
        self.slots.len() + 1
    }

    /// Has each core call `job` with its item, and waits for all. A core whose item is `None` is left alone.
    ///
    /// # Panics
    ///
    /// If there are more items than cores, or a worker has panicked or been dropped.
    pub fn run<T: Send>(&mut self, items: impl IntoIterator<Item = Option<T>>, job: impl Fn(T) + Sync) {
        let mut items = items.into_iter().enumerate();
        let own = items.next().and_then(|(_, item)| item);
        self.fork(items.filter_map(|(core, item)| Some((core, item?))), &job, own);
    }

    /// Recursion gives each lent closure a place on the stack.
    fn fork<T: Send>(
        &self,
        mut others: impl Iterator<Item = (usize, T)>,
        job: &(impl Fn(T) + Sync),
        own: Option<T>,
    ) {
        let Some((core, item)) = others.next() else { return own.into_iter().for_each(job) };
        let (slot, mut item) = (&*self.slots[core - 1], Some(item));
        let mut closure = || item.take().into_iter().for_each(job);
        let mut task: Task<'_> = &mut closure;
        let join = Join { slot, parking: &*self.parking };
        slot.task.store(ptr::from_mut(&mut task).cast(), Release);
        self.parking.unpark(core);
        self.fork(others, job, own);
        drop(join);
        assert!(slot.task.load(Relaxed).is_null(), "transmitter core {core} has stopped");
    }
}

impl<P: Parking> Drop for ForkJoin<P> {
    fn drop(&mut self) {
        for (core, slot) in (1..).zip(&self.slots) {
            slot.is_closed.store(true, Release);
            self.parking.unpark(core);
        }
    }
}

/// Waits until a worker has no more use for its task, even if core 0 is unwinding.
struct Join<'a, P: Parking> {
    slot: &'a Slot,
    parking: &'a P,
}

impl<P: Parking> Drop for Join<'_, P> {
    fn drop(&mut self) {
        let is_done = || self.slot.task.load(Acquire).is_null() || self.slot.is_closed.load(Acquire);
        while !is_done() {
            self.parking.park(0, &is_done);
        }
    }
}

impl<P: Parking> Worker<P> {
    /// Its number, from 1.
    pub fn core(&self) -> usize {
        self.core
    }

    /// Runs this core's jobs until the [`ForkJoin`] is dropped. It calls `between` after each, while core 0 goes on.
    pub fn serve(self, mut between: impl FnMut()) {
        let Slot { task, is_closed } = &*self.slot;
        while !is_closed.load(Acquire) {
            let lent = task.load(Acquire).cast::<Task<'_>>();
            if lent.is_null() {
                self.parking.park(self.core, &|| !task.load(Relaxed).is_null() || is_closed.load(Relaxed));
                continue;
            }
            // SAFETY: `fork` stored a pointer to a task that may be sent to another thread. Its `Join` keeps that alive
            // and untouched until the pointer is null again, or until this worker has been dropped.
            unsafe { (*lent)() };
            task.store(ptr::null_mut(), Release);
            self.parking.unpark(0);
            between();
        }
    }
}

impl<P: Parking> Drop for Worker<P> {
    fn drop(&mut self) {
        self.slot.is_closed.store(true, Release);
        self.parking.unpark(0);
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::thread;

    use super::*;

    struct Yield;

    impl Parking for Yield {
        fn park(&self, _: usize, _: &dyn Fn() -> bool) {
            thread::yield_now();
        }

        fn unpark(&self, _: usize) {}
    }

    fn start(cores: usize) -> ForkJoin<Yield> {
        let (pool, workers) = ForkJoin::new(cores, Arc::new(Yield));
        workers.into_iter().for_each(|worker| drop(thread::spawn(|| worker.serve(|| {}))));
        pool
    }

    #[test]
    fn each_item_is_handled_once_by_its_own_core() {
        let (mut pool, mut seen) = (start(4), [const { Vec::new() }; 4]);
        for round in 0..64 {
            let items = (0..).zip(&mut seen).map(|(core, seen)| (round >> core & 1 == 1).then_some(seen));
            pool.run(items, |seen| seen.push(thread::current().id()));
        }
        assert!(seen.iter().all(|seen| seen.len() == 32 && seen.iter().all(|id| *id == seen[0])));
        let threads: std::collections::HashSet<_> = seen.iter().map(|seen| seen[0]).collect();
        assert_eq!((threads.len(), seen[0][0]), (4, thread::current().id()));
    }

    #[test]
    fn a_panic_on_any_core_reaches_core_0_only_once_the_others_have_finished() {
        for failing in 0..3 {
            let (mut pool, mut finished) = (start(3), [false; 3]);
            let job = |(core, finished): (usize, &mut bool)| {
                assert_ne!(core, failing);
                (0..100).for_each(|_| thread::yield_now());
                *finished = true;
            };
            let run = || pool.run(finished.iter_mut().enumerate().map(Some), job);
            assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
            assert_eq!(finished, [0, 1, 2].map(|core| core != failing));
        }
    }
}
