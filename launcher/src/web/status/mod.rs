//! What an operator sees: the page, its JSON, the probes and the metrics.
//!
//! A front end reports its engine and its tasks to a [`StatusTracker`], and [`routes`] serves it.

mod fault;
mod hardware;
mod metrics;
mod routes;
mod routing;
mod snapshot;
mod task_stats;
mod tracker;

pub use routes::routes;
pub use routing::{DelegatedTasks, Routing, Verification};
pub use task_stats::{TaskRecorder, truncated};
pub use tracker::StatusTracker;

#[cfg(test)]
mod tests;

/// A panic elsewhere must not take the page down: its figures are then at worst one update off.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
