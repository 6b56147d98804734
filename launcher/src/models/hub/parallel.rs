//! Runs a function over several files on a few threads.

use std::sync::{Mutex, OnceLock};
use std::thread;

use super::HubError;

const THREADS: usize = 4;

/// The results of `work`, in any order. Nothing new starts after the first error.
pub(super) fn in_parallel<T: Sync, U: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U, HubError> + Sync,
) -> Result<Vec<U>, HubError> {
    let (queue, failure) = (Mutex::new(items.iter()), OnceLock::new());
    let next = || queue.lock().ok()?.next().filter(|_| failure.get().is_none());
    let drain = || {
        let done = std::iter::from_fn(next).map(&work);
        done.filter_map(|result| result.map_err(|error| failure.set(error)).ok())
            .collect::<Vec<U>>()
    };
    let results = thread::scope(|scope| {
        let workers: Vec<_> = (0..THREADS.min(items.len())).map(|_| scope.spawn(drain)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a thread panicked")).collect()
    });
    failure.into_inner().map_or(Ok(results), Err)
}
