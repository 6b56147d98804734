//! The bounded queue: a request holds a permit from its first byte until its task has ended.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;
use tokio::sync::SetOnce;

use crate::web::http::ApiError;

#[derive(Clone)]
pub struct RequestQueue(Arc<Inner>);

struct Inner {
    capacity: usize,
    state: Mutex<QueueState>,
    released: Condvar,
    aborted: SetOnce<()>,
}

#[derive(Default)]
struct QueueState {
    in_flight: usize,
    is_closed: bool,
}

pub struct Permit(RequestQueue);

impl RequestQueue {
    pub fn new(capacity: usize) -> Self {
        let (state, released, aborted) = Default::default();
        Self(Arc::new(Inner { capacity, state, released, aborted }))
    }

    pub fn try_acquire(&self) -> Result<Permit, ApiError> {
        let mut state = self.state();
        if state.is_closed {
            return Err(shutting_down());
        }
        if state.in_flight == self.0.capacity {
            let why = format!("the queue is full at {} (--max-queue); try again", self.0.capacity);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", why));
        }
        state.in_flight += 1;
        Ok(Permit(self.clone()))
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
    pub async fn unless_aborted<T>(&self, work: impl Future<Output = T>) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            () = async { *self.0.0.aborted.wait().await } => Err(shutting_down()),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.state().in_flight -= 1;
        self.0.0.released.notify_all();
    }
}

fn shutting_down() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is shutting down")
}
