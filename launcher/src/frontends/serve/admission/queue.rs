//! The bounded queue: a request holds a ticket from its first byte until its task has ended.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;
use tokio::sync::SetOnce;

use crate::web::http::ApiError;

#[derive(Clone)]
pub struct Gate(Arc<Shared>);

struct Shared {
    places: usize,
    count: Mutex<Count>,
    returned: Condvar,
    abandoned: SetOnce<()>,
}

#[derive(Default)]
struct Count {
    in_hand: usize,
    is_closed: bool,
}

pub struct Ticket(Gate);

impl Gate {
    pub fn new(places: usize) -> Self {
        let (count, returned, abandoned) = Default::default();
        Self(Arc::new(Shared { places, count, returned, abandoned }))
    }

    pub fn enter(&self) -> Result<Ticket, ApiError> {
        let mut count = self.count();
        if count.is_closed {
            return Err(shutting_down());
        }
        if count.in_hand == self.0.places {
            let why = format!("the queue is full at {} (--max-queue); try again", self.0.places);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", why));
        }
        count.in_hand += 1;
        Ok(Ticket(self.clone()))
    }

    /// Lets nobody else in, and returns how many are in hand.
    pub fn close(&self) -> usize {
        let mut count = self.count();
        count.is_closed = true;
        count.in_hand
    }

    /// Returns how many are still in hand at the deadline.
    pub fn drain(&self, deadline: Instant) -> usize {
        let count = self.count();
        let patience = deadline.saturating_duration_since(Instant::now());
        let waited = self.0.returned.wait_timeout_while(count, patience, |it| it.in_hand > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0.in_hand
    }

    /// Ends the requests in hand with an error.
    pub fn abandon(&self) {
        self.close();
        let _ = self.0.abandoned.set(());
    }

    fn count(&self) -> MutexGuard<'_, Count> {
        self.0.count.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ticket {
    pub async fn unless_abandoned<T>(&self, work: impl Future<Output = T>) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            () = async { *self.0.0.abandoned.wait().await } => Err(shutting_down()),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.count().in_hand -= 1;
        self.0.0.returned.notify_all();
    }
}

fn shutting_down() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is shutting down")
}
