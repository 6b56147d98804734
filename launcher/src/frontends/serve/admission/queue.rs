//! The bounded queue: a request holds a permit from its first byte until its task has ended.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;
use tokio::sync::SetOnce;

use crate::util::units::Bytes;
use crate::web::http::ApiError;

/// A request takes about as much memory as its body, so however long the queue is, its bodies may
/// only add up to this many of the largest.
const LARGEST_BODIES: usize = 64;

#[derive(Clone)]
pub struct RequestQueue(Arc<Inner>);

struct Inner {
    capacity: usize,
    byte_capacity: usize,
    state: Mutex<QueueState>,
    released: Condvar,
    aborted: SetOnce<()>,
}

#[derive(Default)]
struct QueueState {
    in_flight: usize,
    body_bytes: usize,
    is_closed: bool,
}

pub struct Permit {
    queue: RequestQueue,
    body_bytes: AtomicUsize,
}

impl RequestQueue {
    pub fn new(capacity: usize, max_body_bytes: usize) -> Self {
        let (state, released, aborted) = Default::default();
        let byte_capacity = LARGEST_BODIES * max_body_bytes;
        Self(Arc::new(Inner { capacity, byte_capacity, state, released, aborted }))
    }

    pub fn try_acquire(&self) -> Result<Permit, ApiError> {
        let mut state = self.state();
        if state.is_closed {
            return Err(shutting_down());
        }
        if state.in_flight == self.0.capacity {
            let why = format!("the queue is full at {} (--max-queue); try again", self.0.capacity);
            return Err(queue_full(why));
        }
        state.in_flight += 1;
        Ok(Permit { queue: self.clone(), body_bytes: AtomicUsize::new(0) })
    }

    /// Refuses further requests, and returns how many are in flight.
    pub fn close(&self) -> usize {
        let mut state = self.state();
        state.is_closed = true;
        state.in_flight
    }

    /// Waits for the requests in flight, and returns how many remain at the deadline.
    pub fn drain(&self, deadline: Instant) -> usize {
        let state = self.state();
        let timeout = deadline.saturating_duration_since(Instant::now());
        let waited = self.0.released.wait_timeout_while(state, timeout, |it| it.in_flight > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0.in_flight
    }

    /// Ends the requests in flight with an error.
    pub fn abort(&self) {
        self.close();
        let _ = self.0.aborted.set(());
    }

    fn state(&self) -> MutexGuard<'_, QueueState> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Permit {
    /// Counts more bytes of the request's body, until the permit is dropped.
    pub fn reserve(&self, bytes: usize) -> Result<(), ApiError> {
        let (mut state, capacity) = (self.queue.state(), self.queue.0.byte_capacity);
        if state.body_bytes + bytes > capacity {
            return Err(queue_full(format!(
                "the bodies in the queue fill its {} ({LARGEST_BODIES} times --max-body-mib); try again",
                Bytes(capacity as u64)
            )));
        }
        state.body_bytes += bytes;
        self.body_bytes.fetch_add(bytes, Ordering::Relaxed);
        Ok(())
    }

    pub async fn unless_aborted<T>(&self, work: impl Future<Output = T>) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            () = async { *self.queue.0.aborted.wait().await } => Err(shutting_down()),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.queue.state();
        state.in_flight -= 1;
        state.body_bytes -= *self.body_bytes.get_mut();
        self.queue.0.released.notify_all();
    }
}

fn queue_full(why: String) -> ApiError {
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", why)
}

fn shutting_down() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is shutting down")
}
