//! Compiles `exchange.cu`, and declares the types that it takes.

use crynux_protocol::links::MAX_RANKS;
use tch::Kind;

use super::mailbox::SLOT_WORDS;
use crate::error::Result;
use crate::kernels::{Build, PREFETCH_HEADER, Source, kernel_struct, source};
use crate::sys::cuda::Card;
use crate::sys::kernel::{Address, Kernel};

pub const SOURCE: Source = source!("", "exchange.cu", Deadline);

kernel_struct! {
    /// Lets the kernel that computes a rank's part send it too. The default sends nothing.
    #[derive(Default)]
    pub struct Put {
        pub outboxes: Address,
        pub counted: Address,
        pub outbox_count: i32,
        pub index: i32,
        pub columns: i32,
        pub first_column: i32,
    }
}

kernel_struct! {
    pub struct Deadline {
        pub flags: Address,
        pub limit: u64,
    }
}

/// Lets a build's kernels include `put.cuh`.
pub fn with_put(build: Build) -> Build {
    build.with_headers(&[source!("", "put.cuh", Put)]).define("SLOT_WORDS", SLOT_WORDS)
}

pub fn build() -> Build {
    with_put(Build::new(Kind::Float, &[PREFETCH_HEADER])).define("MAX_RANKS", MAX_RANKS)
}

pub struct Kernels {
    pub send_part: Kernel,
    pub gather_parts: Kernel,
    pub advance_count: Kernel,
    pub await_counts: Kernel,
}

impl Kernels {
    pub fn load(card: Card) -> Result<Self> {
        let [module] = build().load(card, [SOURCE])?;
        Ok(Self {
            send_part: module.kernel("send_part")?,
            gather_parts: module.kernel("gather_parts")?,
            advance_count: module.kernel("advance_count")?,
            await_counts: module.kernel("await_counts")?,
        })
    }
}
