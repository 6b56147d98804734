//! Work that blocks, kept off the server's thread.

use tokio::sync::Semaphore;

use crate::http::ApiError;

/// As a tree, JSON takes up to fifty times the memory of its text, so large ones take turns.
static LARGE_TREES: Semaphore = Semaphore::const_new(2);
const SMALL_BYTES: usize = 256 << 10;

/// `json_bytes` is about the size of the text that the work reads or writes.
pub async fn offload<T: Send + 'static>(
    json_bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    let turn = if json_bytes > SMALL_BYTES { LARGE_TREES.acquire().await.ok() } else { None };
    let work = move || {
        let _turn = turn;
        work()
    };
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)
}
