//! Lets the control thread abort a generation while the compute thread or the card is blocked in it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use crate::error::{Error, Result};
use crate::sys::nccl::Communicator;
use crate::sys::shared::HostMemory;

#[derive(Default)]
pub struct AbortHandle {
    aborted: AtomicBool,
    communicator: OnceLock<Arc<Communicator>>,
    /// Those of an exchange that has been dropped no longer count.
    wait_flags: Mutex<Vec<Weak<HostMemory>>>,
}

/// The two words that the waits of one exchange read, as `Deadline` in `exchange.cu` has them.
pub(super) struct WaitFlags(Arc<HostMemory>);

impl WaitFlags {
    pub fn memory(&self) -> &Arc<HostMemory> {
        &self.0
    }

    pub fn abort(&self) {
        self.0.word(0).store(1, SeqCst);
    }

    fn has_timed_out(&self) -> bool {
        self.0.word(1).load(SeqCst) != 0
    }
}

impl AbortHandle {
    /// Makes every wait of the generation fail, now and later. It does not block.
    pub fn abort(&self) {
        self.aborted.store(true, SeqCst);
        self.live_wait_flags().iter().for_each(WaitFlags::abort);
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
        if self.live_wait_flags().iter().any(WaitFlags::has_timed_out) {
            return Err(Error::collective("a peer's bytes did not arrive in time"));
        }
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

    /// Flags that an abort sets. Fails if the generation was aborted before there were any.
    pub(super) fn new_wait_flags(&self) -> Result<WaitFlags> {
        let flags = WaitFlags(HostMemory::zeroed(4096)?);
        self.wait_flags
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(Arc::downgrade(&flags.0));
        self.check().map(|()| flags)
    }

    fn live_wait_flags(&self) -> Vec<WaitFlags> {
        let all = self.wait_flags.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter_map(Weak::upgrade).map(WaitFlags).collect()
    }
}
