//! Waiting for work in blocking code, until the caller gives up.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

pub const CANCEL_POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfinished {
    #[error("the task was cancelled")]
    Cancelled,
    #[error("the launcher met an internal error, which stderr shows")]
    Panicked,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Drops the future once `cancelled` turns true.
pub fn block_unless<T>(
    cancelled: &dyn Fn() -> bool,
    future: impl Future<Output = T>,
) -> Result<T, Unfinished> {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    while !cancelled() {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return Ok(output),
            Poll::Pending => thread::park_timeout(CANCEL_POLL),
        }
    }
    Err(Unfinished::Cancelled)
}

/// Does `work` on another thread, which goes on alone once `cancelled` turns true.
pub fn spawn_unless<T: Send + 'static>(
    cancelled: &dyn Fn() -> bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Unfinished> {
    let (sender, output) = tokio::sync::oneshot::channel();
    thread::spawn(move || drop(sender.send(work())));
    block_unless(cancelled, output)?.map_err(|_| Unfinished::Panicked)
}
