//! The tilings of `tiled_matmul.cuh`, and the choice among them. All give the same bits.

use std::fmt;

/// The SMs of an H100, on which the tilings were chosen.
pub const SMS: usize = 132;
/// The bytes in a run of 64 columns.
const RUN_BYTES: usize = 128;
/// With fewer stages, a block waits out the latency of every load.
const MIN_STAGES: usize = 3;

/// Each is a kernel of `tiled_matmul.cu`. Of two that cost the same, the earlier is chosen.
/// The arguments of `new` are in the order of the fields.
pub const DENSE: [(&str, Tiling); 9] = [
    ("tiled_matmul_16x16", Tiling::new([16, 16], [16, 16], 4, 4, 6, 2)),
    ("tiled_matmul_32x16", Tiling::new([32, 16], [32, 16], 8, 4, 4, 1)),
    ("tiled_matmul_32x32", Tiling::new([32, 32], [32, 16], 4, 4, 6, 1)),
    ("tiled_matmul_32x64", Tiling::new([32, 64], [32, 32], 4, 4, 4, 1)),
    ("tiled_matmul_32x96", Tiling::new([32, 96], [16, 48], 2, 2, 6, 1)),
    ("tiled_matmul_64x64", Tiling::new([64, 64], [32, 32], 2, 2, 6, 1)),
    ("tiled_matmul_64x96", Tiling::new([64, 96], [32, 48], 2, 2, 5, 1)),
    ("tiled_matmul_64x128", Tiling::new([64, 128], [32, 32], 1, 2, 8, 1)),
    ("tiled_matmul_64x192", Tiling::new([64, 192], [32, 48], 1, 2, 7, 1)),
];
/// Small enough for every card. An SM runs several blocks, so some load while others find picks.
pub const EXPERT: Tiling = Tiling::new([16, 32], [16, 16], 2, 2, 3, 4);

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// A block's tokens and matrix rows.
    pub tokens: usize,
    pub rows: usize,
    /// A consumer warp's share of them.
    warp_tokens: usize,
    warp_rows: usize,
    /// How many partial sums are computed at once. Each team has warps for the whole tile.
    teams: usize,
    /// The warps that load the input. As many load the weights.
    loader_warps: usize,
    /// How many spans of the depth shared memory holds.
    stages: usize,
    /// Limits a thread's registers, so that this many blocks fit.
    blocks_per_sm: usize,
}

impl Tiling {
    const fn new(
        [tokens, rows]: [usize; 2],
        [warp_tokens, warp_rows]: [usize; 2],
        teams: usize,
        loader_warps: usize,
        stages: usize,
        blocks_per_sm: usize,
    ) -> Self {
        Self { tokens, rows, warp_tokens, warp_rows, teams, loader_warps, stages, blocks_per_sm }
    }

    /// The same tile, with the stages and teams that fit in such a card's shared memory.
    pub fn fitted_to(self, architecture: u32) -> Self {
        let mut fitted = self;
        while fitted.shared_bytes() > max_shared_bytes(architecture) {
            if fitted.stages > MIN_STAGES {
                fitted.stages -= 1;
            } else {
                fitted = Self { teams: fitted.teams / 2, ..self };
            }
        }
        fitted
    }

    pub fn threads(&self) -> usize {
        let team_warps = self.tokens / self.warp_tokens * (self.rows / self.warp_rows);
        (self.teams * team_warps + 2 * self.loader_warps) * 32
    }

    pub fn shared_bytes(&self) -> usize {
        let ring = self.stages * (self.tokens + self.rows) * self.teams * RUN_BYTES;
        let partials = (self.teams - 1) * self.tokens * self.rows * size_of::<f32>();
        ring + partials
    }

    pub fn grid(&self, tokens: usize, rows: usize) -> [usize; 3] {
        [tokens.div_ceil(self.tokens), rows.div_ceil(self.rows), 1]
    }

    /// How many rows of either operand the busiest SM loads. Small tiles load the input again and
    /// again, and large ones leave SMs idle.
    pub fn cost(&self, tokens: usize, rows: usize) -> usize {
        let blocks: usize = self.grid(tokens, rows).iter().product();
        blocks.div_ceil(SMS) * (self.tokens + self.rows)
    }
}

/// The arguments of the template `Tiling`.
impl fmt::Display for Tiling {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { tokens, rows, warp_tokens, warp_rows, teams, .. } = self;
        write!(formatter, "{tokens}, {rows}, {warp_tokens}, {warp_rows}, {teams}, ")?;
        write!(formatter, "{}, {}, {}", self.loader_warps, self.stages, self.blocks_per_sm)
    }
}

/// The most shared memory that a block may have.
pub fn max_shared_bytes(architecture: u32) -> usize {
    let kibibytes = match architecture {
        80 => 163,
        90 | 100 | 103 => 227,
        _ => 99,
    };
    kibibytes << 10
}
