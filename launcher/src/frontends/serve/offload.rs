//! Keeps blocking work off the server's thread.

use tokio::sync::Semaphore;

use crate::web::http::ApiError;

/// Parsing and tokenising take hundreds of times the memory of their text, so only this much text
/// is worked on at once.
static TEXT_BYTES: Semaphore = Semaphore::const_new(2 * LARGE_BYTES);
/// Anything larger counts as this much.
const LARGE_BYTES: usize = 512 << 10;
/// Work up to this size never waits behind larger work.
const SMALL_BYTES: usize = 16 << 10;
/// Each piece of small work takes a thread, and a full queue may arrive at once.
static SMALL_WORK: Semaphore = Semaphore::const_new(64);

/// `json_bytes` is about the size of the text that the work reads or writes.
pub async fn offload<T: Send + 'static>(
    json_bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    let permit = match json_bytes {
        ..=SMALL_BYTES => SMALL_WORK.acquire().await.ok(),
        bytes => TEXT_BYTES.acquire_many(bytes.min(LARGE_BYTES) as u32).await.ok(),
    };
    let work = move || {
        let _permit = permit;
        work()
    };
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)
}
