//! A thread pool for work that lasts microseconds. The calling thread works too.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::views::DisjointMut;
use crate::error::{Error, Result};

/// How long an idle thread spins. It is longer than the gaps within a step, which are far shorter
/// than a sleep and a wake-up.
const SPIN: Duration = Duration::from_micros(300);
/// Fewer values than this are not worth handing to another thread.
const MIN_VALUES: usize = 16 << 10;

pub struct ThreadPool {
    shared: Arc<SharedState>,
    workers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct SharedState {
    batch: RwLock<Option<Arc<ParallelFor>>>,
    /// How many times `batch` has changed. A change to `None` ends the workers.
    changes: AtomicUsize,
    may_spin: AtomicBool,
}

type Work<'a> = dyn Fn(usize) + Sync + 'a;

struct ParallelFor {
    /// This dangles once every item is finished.
    work: *const Work<'static>,
    /// A range of items for each thread, so that each reads memory in order.
    ranges: Vec<ItemRange>,
    unfinished: AtomicUsize,
    caller: Thread,
}

// SAFETY: `work` points to something that is `Sync`, and all else is `Send`.
unsafe impl Send for ParallelFor {}
// SAFETY: `work` points to something that is `Sync`, as all else is.
unsafe impl Sync for ParallelFor {}

#[repr(align(128))]
struct ItemRange {
    next: AtomicUsize,
    end: usize,
}

impl ThreadPool {
    pub fn new(count: usize) -> Result<Self> {
        let mut threads = Self { shared: Arc::default(), workers: Vec::new() };
        for index in 1..count {
            let shared = threads.shared.clone();
            let worker = thread::Builder::new().name(format!("kernels-{index}"));
            threads.workers.push(worker.spawn(move || shared.run_worker(index)).map_err(
                |error| {
                    Error::configuration(format!(
                        "cannot start {count} threads: {error}; ask for fewer with --threads"
                    ))
                },
            )?);
        }
        Ok(threads)
    }

    pub fn count(&self) -> usize {
        self.workers.len() + 1
    }

    /// Spinning is only for threads that have a core each.
    pub fn allow_spinning(&self, may_spin: bool) {
        self.shared.may_spin.store(may_spin, Relaxed);
    }

    /// Calls `work` once for each of `0..items`. A thread that is late is not waited for.
    pub fn for_each(&self, items: usize, work: &Work) {
        if items <= 1 || self.workers.is_empty() {
            return (0..items).for_each(work);
        }
        let start = |thread: usize| thread * items / self.count();
        let range = |thread| ItemRange { next: start(thread).into(), end: start(thread + 1) };
        let batch = Arc::new(ParallelFor {
            // SAFETY: only the lifetime changes, and this call outlasts every use.
            work: unsafe { std::mem::transmute::<*const Work, *const Work<'static>>(work) },
            ranges: (0..self.count()).map(range).collect(),
            unfinished: items.into(),
            caller: thread::current(),
        });
        self.publish(Some(batch.clone()), items - 1);
        batch.work_on(0);
        self.shared.wait_until(|| batch.unfinished.load(Acquire) == 0);
    }

    pub fn for_each_mut<T: Send>(&self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        let (count, grid) = (items.len(), DisjointMut::new(items, 1));
        // SAFETY: each item is taken once.
        self.for_each(count, &|item| work(&mut unsafe { grid.part(item, 0..1) }[0]));
    }

    /// Calls `work` with some rows of `values` at a time, and their numbers.
    pub fn for_rows<T: Send>(
        &self,
        values: &mut [T],
        width: usize,
        work: impl Fn(Range<usize>, &mut [T]) + Sync,
    ) {
        let (rows, each) = (values.len() / width, MIN_VALUES.div_ceil(width));
        let grid = DisjointMut::new(values, rows * width);
        self.for_each(rows.div_ceil(each), &|item| {
            let own = item * each..rows.min((item + 1) * each);
            // SAFETY: each item has rows of its own.
            work(own.clone(), unsafe { grid.part(0, own.start * width..own.end * width) });
        });
    }

    fn publish(&self, batch: Option<Arc<ParallelFor>>, wanted_workers: usize) {
        *self.shared.batch.write().unwrap_or_else(PoisonError::into_inner) = batch;
        self.shared.changes.fetch_add(1, Release);
        self.workers.iter().take(wanted_workers).for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.publish(None, self.workers.len());
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl SharedState {
    fn run_worker(&self, thread: usize) {
        let mut seen = 0;
        loop {
            self.wait_until(|| self.changes.load(Acquire) != seen);
            seen = self.changes.load(Acquire);
            let batch = self.batch.read().unwrap_or_else(PoisonError::into_inner).clone();
            let Some(batch) = batch else { return };
            batch.work_on(thread);
        }
    }

    fn wait_until(&self, is_over: impl Fn() -> bool) {
        let spin_until = self.may_spin.load(Relaxed).then(|| Instant::now() + SPIN);
        while !is_over() {
            match spin_until {
                Some(end) if Instant::now() < end => std::hint::spin_loop(),
                _ => thread::park(),
            }
        }
    }
}

impl ParallelFor {
    /// Works through the thread's own range, and then steals what is left of the others.
    fn work_on(&self, thread: usize) {
        let mut finished = 0;
        for range in self.ranges[thread..].iter().chain(&self.ranges[..thread]) {
            while range.next.load(Relaxed) < range.end
                && let item = range.next.fetch_add(1, Relaxed)
                && item < range.end
            {
                // SAFETY: this item is unfinished, so the caller is still in `for_each`.
                let work = unsafe { &*self.work };
                // Unwinding would free what the other threads are using.
                if catch_unwind(AssertUnwindSafe(|| work(item))).is_err() {
                    std::process::abort();
                }
                finished += 1;
            }
        }
        if finished > 0 && self.unfinished.fetch_sub(finished, AcqRel) == finished && thread > 0 {
            self.caller.unpark();
        }
    }
}
