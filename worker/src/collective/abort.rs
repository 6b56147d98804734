//! Lets the control thread abort a generation while the compute thread is blocked in it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use crate::error::{Error, Result};
use crate::sys::nccl::Communicator;

#[derive(Default)]
pub struct AbortHandle {
    aborted: AtomicBool,
    communicator: OnceLock<Arc<Communicator>>,
}

impl AbortHandle {
    /// Makes every wait of the generation fail, now and later. It does not block.
    pub fn abort(&self) {
        self.aborted.store(true, SeqCst);
        if let Some(communicator) = self.communicator.get().cloned() {
            // The abort waits for the compute thread to destroy its graphs.
            std::thread::spawn(move || communicator.abort());
        }
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.load(SeqCst)
    }

    pub fn check(&self) -> Result<()> {
        if self.is_aborted() { Err(Error::collective("the generation has ended")) } else { Ok(()) }
    }

    /// Fails if what the card has finished so far may depend on a failed collective.
    pub fn check_results(&self) -> Result<()> {
        self.check()?;
        self.communicator.get().map_or(Ok(()), |communicator| communicator.check_health())
    }

    /// Waits until the communicator is freed. Its graphs must be gone by now.
    pub fn close(&self) {
        if let Some(communicator) = self.communicator.get() {
            communicator.abort();
        }
    }

    /// Registers the communicator. Fails if the generation was aborted before there was one.
    pub(super) fn attach(&self, communicator: &Arc<Communicator>) -> Result<()> {
        self.communicator.get_or_init(|| communicator.clone());
        self.check()
    }
}
