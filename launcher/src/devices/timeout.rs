//! A timeout for calls into the NVIDIA driver.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// Runs a driver query on a thread of its own, and abandons that thread if it is late: a call
/// into a hung driver cannot be interrupted.
pub(super) fn with_timeout<T: Send + 'static>(
    timeout: Duration,
    query: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().name("driver-query".into()).spawn(move || sender.send(query())).ok()?;
    receiver.recv_timeout(timeout).ok()
}
