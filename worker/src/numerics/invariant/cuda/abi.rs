//! The structures that kernels take, field for field. The meanings are in their sources.

use crate::sys::kernel::{Address, Argument};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sequence {
    pub pages: Address,
    pub state: Address,
    pub seen: Address,
    pub restricted: Address,
    pub seed: u64,
    pub position: i32,
    pub index: i32,
    pub fed: i32,
    pub pad_token: i32,
    pub end_count: i32,
    pub forced_count: i32,
    pub banned_count: i32,
    pub draws: i32,
    pub top_k: i32,
    pub penalty: f32,
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    pub memory: Address,
    pub placement: Address,
    pub step_place: i32,
    pub uses_long_rope: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Batch {
    pub sequences: Address,
    pub prompt: Address,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Heads {
    pub layer: i32,
    pub count: i32,
    pub kv_count: i32,
    pub phase: i32,
    pub window: i32,
    pub scale: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct LinearHeads {
    pub offset: i32,
    pub key_count: i32,
    pub value_count: i32,
    pub phase: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operands {
    pub input: Address,
    pub matrices: Address,
    pub rows: i32,
    pub depth: i32,
    pub picks_per_input: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Epilogue {
    pub bias: Address,
    pub residual: Address,
    pub result: Address,
    pub outputs: i32,
    pub width: i32,
    pub then: Then,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum Then {
    Keep,
    Activate,
    AddToResidual,
    Logits,
}

impl Argument for Batch {}
impl Argument for Heads {}
impl Argument for LinearHeads {}
impl Argument for Operands {}
impl Argument for Epilogue {}
