//! What libtorch's caching allocator takes from a card for a tensor.

pub const MIB: u64 = 1 << 20;
const BLOCK_UNIT: u64 = 512;
/// Holds tensors of up to 1 MiB. Those of 10 MiB or more have a segment that is a multiple of it.
const SMALL_SEGMENT: u64 = 2 * MIB;
/// Holds the tensors in between.
pub const MEDIUM_SEGMENT: u64 = 20 * MIB;

/// A lasting tensor's bytes, with its share of what its segment leaves unused.
pub fn allocated(bytes: u64, is_cuda: bool) -> u64 {
    if !is_cuda || bytes == 0 {
        return bytes;
    }
    let block = bytes.next_multiple_of(BLOCK_UNIT);
    let share_of = |segment: u64| segment.div_ceil(segment / block);
    match block {
        _ if block <= MIB => share_of(SMALL_SEGMENT),
        _ if block < 10 * MIB => share_of(MEDIUM_SEGMENT),
        _ => block.next_multiple_of(SMALL_SEGMENT),
    }
}

/// Adds a quarter to the peak of temporary tensors, for blocks that the allocator has cached and
/// cannot reuse.
pub fn with_fragmentation(bytes: u64) -> u64 {
    bytes + bytes / 4
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tensor_pays_for_its_share_of_a_segment() {
        for (bytes, expected) in [
            (1, 512),
            (700 << 10, MIB),
            (4 * MIB, 4 * MIB),
            (7 * MIB, 10 * MIB),
            (10 * MIB + 1, 12 * MIB),
        ] {
            assert_eq!((allocated(bytes, true), allocated(bytes, false)), (expected, bytes));
        }
    }
}
