//! Views of matrices that the borrow checker or the optimiser cannot work out alone.

use std::marker::PhantomData;
use std::ops::Range;

/// A matrix that several threads fill at once.
pub struct DisjointMut<'a, T> {
    start: *mut T,
    rows: usize,
    width: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the values only through `part`, whose callers keep them apart.
unsafe impl<T: Send> Sync for DisjointMut<'_, T> {}

impl<'a, T> DisjointMut<'a, T> {
    pub fn new(values: &'a mut [T], width: usize) -> Self {
        let rows = values.len().checked_div(width).unwrap_or(0);
        Self { start: values.as_mut_ptr(), rows, width, borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is in use may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &'a mut [T] {
        assert!(row < self.rows && columns.start <= columns.end && columns.end <= self.width);
        let offset = row * self.width + columns.start;
        // SAFETY: it lies within the borrowed values, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), columns.len()) }
    }
}

/// Rows that an inner loop reads side by side, with one check of the index for all of them.
pub struct ZippedRows<'a, T, const ROWS: usize> {
    rows: [&'a [T]; ROWS],
    length: usize,
}

impl<'a, T, const ROWS: usize> ZippedRows<'a, T, ROWS> {
    /// The first `length` values of each row.
    #[inline(always)]
    pub fn new(length: usize, row: impl Fn(usize) -> &'a [T]) -> Self {
        let mut rows = [[].as_slice(); ROWS];
        for (index, slot) in rows.iter_mut().enumerate() {
            *slot = &row(index)[..length];
        }
        Self { rows, length }
    }

    #[inline(always)]
    pub fn at(&self, row: usize, index: usize) -> &'a T {
        assert!(index < self.length);
        // SAFETY: every row has that length.
        unsafe { self.rows[row].get_unchecked(index) }
    }
}
