//! Divides a dense matmul of a few tokens among the SMs, for `matmul.cuh`. No choice here changes a
//! result.

use super::abi::Schedule;
use super::programs::MATMUL_WARPS;
use super::tiling::max_shared_bytes;
use crate::error::Result;
use crate::kernels::Prefetch;
use crate::numerics::invariant::backend::NextMatmul;
use crate::sys::cuda::{Card, Stream};
use crate::sys::host_memory::byte_size;
use crate::sys::kernel::{Address, Argument, Kernel};
use crate::weights::Segment;

pub const NARROW_TOKENS: usize = 8;
pub const NARROW_THREADS: usize = MATMUL_WARPS * 32;
/// The most input that a block keeps in shared memory.
pub const MAX_KEPT_BYTES: usize = 16 << 10;

const TILE_ROWS: usize = 16;
/// A block that took fewer would spend its time starting.
const MIN_BLOCK_OUTPUTS: usize = 8;
/// A block holds the sums of this many tiles of one token, before its warps meet to add them up.
const HELD_SUMS: usize = 16;
const HELD_SUM_BYTES: usize = MATMUL_WARPS * TILE_ROWS * size_of::<f32>();
const STEP_COLUMNS: usize = MATMUL_WARPS * 64;
const STEP_ROW_BYTES: usize = STEP_COLUMNS * 2;
/// About what a consumer card reads during an exchange, and less than the L2 of any.
const PREFETCH_BYTES: usize = 4 << 20;

/// How many steps a block has in flight.
pub fn stages(architecture: u32) -> usize {
    if max_shared_bytes(architecture) >= shared_bytes(5) { 5 } else { 2 }
}

/// The same for a block whose input is in registers. It loads that through L1, which has what shared
/// memory leaves.
pub fn register_stages(architecture: u32) -> usize {
    stages(architecture).min(4)
}

/// How many steps of the input of 8 or 16 tokens a block has in registers.
pub fn register_steps(hidden: usize, tokens: usize) -> usize {
    hidden.div_ceil(STEP_COLUMNS).min(if tokens <= NARROW_TOKENS { 5 } else { 4 })
}

/// Whether registers hold all of a hidden state of so many tokens.
pub fn fits_registers(hidden: usize, tokens: usize) -> bool {
    tokens <= 2 * NARROW_TOKENS && hidden <= register_steps(hidden, tokens) * STEP_COLUMNS
}

/// The most shared memory that a block takes.
pub fn shared_bytes(stages: usize) -> usize {
    stages * TILE_ROWS * STEP_ROW_BYTES + HELD_SUMS * HELD_SUM_BYTES + MAX_KEPT_BYTES
}

/// Some matrices that are multiplied at once. Each has `halves` times `outputs` rows.
pub struct Shape {
    pub matrices: usize,
    pub halves: usize,
    pub outputs: usize,
    pub depth: usize,
}

pub struct Launch {
    pub schedule: Schedule,
    /// For each matrix.
    blocks: usize,
    shared_bytes: usize,
}

impl Launch {
    pub fn queue(
        &self,
        kernel: &Kernel,
        stream: Stream,
        matrices: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let grid = [self.blocks, matrices, 1];
        kernel.launch_with_shared_memory(stream, grid, NARROW_THREADS, self.shared_bytes, arguments)
    }
}

#[derive(Clone, Copy)]
pub struct Scheduler {
    pub multiprocessors: usize,
    stages: usize,
    register_stages: usize,
    /// A long matmul's block takes at least this much shared memory, so that it has its SM to itself.
    /// Where kernels overlap, two would otherwise share one SM, and leave another idle.
    exclusive_bytes: usize,
}

impl Scheduler {
    pub fn new(card: Card) -> Result<Self> {
        let (multiprocessors, architecture) =
            (card.multiprocessors()? as usize, card.architecture()?);
        let exclusive_bytes = max_shared_bytes(architecture) / 2 + 1024;
        let (stages, register_stages) = (stages(architecture), register_stages(architecture));
        Ok(Self { multiprocessors, stages, register_stages, exclusive_bytes })
    }

    pub fn launch(&self, shape: &Shape, tokens: usize, kept_bytes: usize) -> Launch {
        self.launch_with(shape, tokens, kept_bytes, [self.stages, HELD_SUMS])
    }

    /// With the input in registers, more sums take its place in shared memory.
    pub fn register_launch(&self, shape: &Shape, tokens: usize) -> Launch {
        let held_sums = HELD_SUMS + MAX_KEPT_BYTES / HELD_SUM_BYTES;
        self.launch_with(shape, tokens, 0, [self.register_stages, held_sums])
    }

    fn launch_with(
        &self,
        shape: &Shape,
        tokens: usize,
        kept_bytes: usize,
        [most_stages, held_sums]: [usize; 2],
    ) -> Launch {
        let block_outputs = self.block_outputs(shape.matrices, shape.outputs);
        let tiles = block_outputs.div_ceil(TILE_ROWS / shape.halves);
        let (tile_outputs, held_tiles) =
            (block_outputs.div_ceil(tiles), tiles.min(held_sums / tokens));
        let stages = most_stages.min(tiles * shape.depth.div_ceil(STEP_COLUMNS));
        let ring_bytes = stages * shape.halves * tile_outputs * STEP_ROW_BYTES;
        let sum_bytes = tokens * held_tiles * HELD_SUM_BYTES;
        let least_bytes = if stages == most_stages { self.exclusive_bytes } else { 0 };
        Launch {
            schedule: Schedule {
                block_outputs: block_outputs as i32,
                tile_outputs: tile_outputs as i32,
                stages: stages as i32,
                held_tiles: held_tiles as i32,
            },
            blocks: shape.outputs.div_ceil(block_outputs),
            shared_bytes: (ring_bytes + sum_bytes + kept_bytes).max(least_bytes),
        }
    }

    fn block_outputs(&self, matrices: usize, outputs: usize) -> usize {
        outputs.div_ceil((self.multiprocessors / matrices).max(1)).max(MIN_BLOCK_OUTPUTS)
    }

    /// What the matmul will read first.
    pub fn prefetch(&self, next: NextMatmul) -> Prefetch {
        let segments = &next.matrix.segments;
        let halves = if next.is_gated && segments.len() == 1 { 2 } else { 1 };
        let outputs = segments[0].rows() / halves;
        let (matrix, stride) = match &segments[0] {
            Segment::Dense(dense) => (
                dense,
                Some(self.block_outputs(1, outputs) * byte_size(dense) / (halves * outputs)),
            ),
            // Its blocks start in order, so the parts follow each other.
            Segment::Packed(packed) => (&packed.bytes, None),
        };
        let (half_bytes, bytes) =
            (byte_size(matrix) / halves, PREFETCH_BYTES / halves / self.multiprocessors);
        let stride = stride.unwrap_or(bytes);
        Prefetch {
            start: Address::of(matrix),
            half_bytes: half_bytes as u64,
            stride: stride as u64,
            halves: halves as i32,
            parts: half_bytes.div_ceil(stride).min(self.multiprocessors) as i32,
            bytes: bytes.min(stride) as i32,
        }
    }
}
