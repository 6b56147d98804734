//! The open connections. At the limit, the one that has been idle longest makes room for a new one.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

/// The share of these that may be active must hold the longest `--max-queue`.
const MAX_CONNECTIONS: u64 = 2048;
/// These are kept for ranks, model files and other machines.
const RESERVED_DESCRIPTORS: u64 = 256;
/// The limit on open files that allows every connection.
pub const WANTED_DESCRIPTORS: u64 = MAX_CONNECTIONS + RESERVED_DESCRIPTORS;
/// A client gets this long to begin its request before it can be evicted.
const MIN_IDLE: Duration = Duration::from_millis(50);
const BUSY_RETRY: Duration = Duration::from_millis(10);

/// How many connections a process with this limit on open files can afford.
pub fn limit_for(descriptors: u64) -> usize {
    let reserved = RESERVED_DESCRIPTORS.min(descriptors / 2);
    (descriptors - reserved).min(MAX_CONNECTIONS) as usize
}

/// Whether a connection has a request in flight, and if not, since when.
#[derive(Clone)]
pub struct ConnectionActivity(Arc<Mutex<State>>);

struct State {
    requests: usize,
    idle_since: Instant,
}

/// A connection is not evicted while one of these guards exists.
pub struct InFlight(ConnectionActivity);

impl ConnectionActivity {
    pub fn begin(&self) -> InFlight {
        self.lock().requests += 1;
        InFlight(self.clone())
    }

    fn idle_since(&self) -> Option<Instant> {
        let state = self.lock();
        (state.requests == 0).then_some(state.idle_since)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.requests -= 1;
        state.idle_since = Instant::now();
    }
}

/// The connections' tasks must run on the thread that owns this, so that none takes a request while
/// it is being closed.
pub struct Connections {
    limit: usize,
    open: Vec<(ConnectionActivity, JoinHandle<()>)>,
}

impl Connections {
    pub fn new(limit: usize) -> Self {
        Self { limit, open: Vec::new() }
    }

    pub async fn spawn<F>(&mut self, serve: impl FnOnce(ConnectionActivity) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        while self.count() >= self.limit {
            self.evict_idle().await;
        }
        let state = State { requests: 0, idle_since: Instant::now() };
        let activity = ConnectionActivity(Arc::new(Mutex::new(state)));
        self.open.push((activity.clone(), tokio::spawn(serve(activity))));
        // Its request may be here already, and must be read before it can look idle.
        tokio::task::yield_now().await;
    }

    fn count(&mut self) -> usize {
        self.open.retain(|(_, task)| !task.is_finished());
        self.open.len()
    }

    /// Closes the connection that has been idle longest, or waits a moment if none is idle.
    pub async fn evict_idle(&mut self) {
        let open = self.open.iter().enumerate();
        let idle = open.filter_map(|(index, (activity, _))| Some((activity.idle_since()?, index)));
        let Some((_, index)) = idle.min().filter(|(since, _)| since.elapsed() > MIN_IDLE) else {
            return tokio::time::sleep(BUSY_RETRY).await;
        };
        let (_, task) = self.open.swap_remove(index);
        task.abort();
        let _ = task.await;
    }

    pub async fn join(self) {
        for (_, task) in self.open {
            let _ = task.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn descriptors_are_left_for_the_ranks() {
        let limits = [128, 512, 600, 1024, 1 << 20, u64::MAX];
        assert_eq!(limits.map(limit_for), [64, 256, 344, 768, 2048, 2048]);
    }
}
