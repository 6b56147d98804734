//! The weights that a kernel asks the L2 cache for, on behalf of a later one.

use super::{Source, kernel_struct, source};
use crate::sys::kernel::Address;

pub const PREFETCH_HEADER: Source = source!("", "prefetch.cuh", Prefetch);

kernel_struct! {
    /// The default asks for nothing.
    #[derive(Default)]
    pub struct Prefetch {
        pub start: Address,
        pub half_bytes: u64,
        pub stride: u64,
        pub halves: i32,
        pub parts: i32,
        pub bytes: i32,
    }
}
