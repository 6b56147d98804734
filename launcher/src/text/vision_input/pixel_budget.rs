//! Limits how many pixels all threads decode at once, since a small file may hold very many.

use std::sync::{Condvar, Mutex, PoisonError};

use super::MAX_PIXELS;

/// Held while waiting, so that small images cannot starve a large one.
static QUEUE: Mutex<()> = Mutex::new(());
static IN_USE: Mutex<usize> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();

/// Permission to hold this many decoded pixels, released on drop.
pub struct PixelPermit(usize);

impl PixelPermit {
    /// Blocks until the pixels fit the budget. A request for more than the whole budget runs alone.
    pub fn acquire(pixels: usize) -> Self {
        let pixels = pixels.min(MAX_PIXELS);
        let _queue = QUEUE.lock().unwrap_or_else(PoisonError::into_inner);
        let in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        let in_use = RELEASED.wait_while(in_use, |in_use| *in_use + pixels > MAX_PIXELS);
        *in_use.unwrap_or_else(PoisonError::into_inner) += pixels;
        Self(pixels)
    }
}

impl Drop for PixelPermit {
    fn drop(&mut self) {
        *IN_USE.lock().unwrap_or_else(PoisonError::into_inner) -= self.0;
        RELEASED.notify_all();
    }
}
