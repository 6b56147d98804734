//! A binary search over numbers.

/// The largest number up to `most` that `fits`, or `least` if none above that does.
pub fn largest(least: usize, most: usize, mut fits: impl FnMut(usize) -> bool) -> usize {
    let (mut fitting, mut too_large) = (least, most.max(least) + 1);
    while too_large - fitting > 1 {
        let middle = fitting.midpoint(too_large);
        if fits(middle) { fitting = middle } else { too_large = middle }
    }
    fitting
}
