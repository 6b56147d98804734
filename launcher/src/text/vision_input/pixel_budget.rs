//! Bounds the pixels that all threads decode at once. A small file may hold very many.

use std::sync::{Condvar, Mutex, PoisonError};

use super::MAX_PIXELS;

/// Held while waiting, so that small images cannot keep a large one out.
static FIRST_IN_LINE: Mutex<()> = Mutex::new(());
static IN_USE: Mutex<usize> = Mutex::new(0);
static RETURNED: Condvar = Condvar::new();

pub struct Allowance(usize);

impl Allowance {
    /// Blocks until there is room. Whoever needs more than one largest image gets it alone.
    pub fn take(pixels: usize) -> Self {
        let pixels = pixels.min(MAX_PIXELS);
        let _first = FIRST_IN_LINE.lock().unwrap_or_else(PoisonError::into_inner);
        let in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        let in_use = RETURNED.wait_while(in_use, |in_use| *in_use + pixels > MAX_PIXELS);
        *in_use.unwrap_or_else(PoisonError::into_inner) += pixels;
        Self(pixels)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        *IN_USE.lock().unwrap_or_else(PoisonError::into_inner) -= self.0;
        RETURNED.notify_all();
    }
}
