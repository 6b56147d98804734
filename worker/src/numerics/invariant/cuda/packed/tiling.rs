//! The tilings of the packed decode matmuls, and the choice among them. All give the same bits.

use std::fmt;

use crynux_protocol::description::{Offset, Scale, TILE_ROWS};
use crynux_quant::Tiles;

use super::super::tiling::{SMS, max_shared_bytes};

/// With more, their rings are too short to keep memory busy. A kernel also starts while the previous
/// one ends, so the blocks of a small matrix would crowd onto the first SMs that come free.
const BLOCKS_PER_SM: usize = 3;
/// What each block takes of an SM's shared memory besides its ring.
const RESERVED_BYTES: usize = 2 << 10;
/// From this many tiles on, there are enough blocks if each takes two, which share their input.
const MANY_TILES: usize = 512;

/// The tiles and tokens of a block of `packed_narrow.cuh`.
const NARROW: [[usize; 2]; 6] = [[1, 1], [2, 1], [1, 4], [2, 4], [1, 8], [2, 8]];
const NARROW_FOR_EXPERTS: [[usize; 2]; 2] = [[2, 1], [2, 8]];
/// The tiles of a block of `packed_persistent.cuh`, and a warp's share of them.
const PERSISTENT: [[usize; 2]; 3] = [[3, 1], [4, 2], [6, 3]];
/// With half as many, the input is too small to hold the narrow tilings back.
const PERSISTENT_TOKENS: usize = 8;
/// They take most of an SM's shared memory on the cards that have this much.
const PERSISTENT_BYTES: usize = 227 << 10;
/// The tiles and tokens of a block of `packed_wide.cuh`, and then a warp's share of them.
/// Two blocks of 32 tokens are faster than one of 64.
const WIDE: [[[usize; 2]; 2]; 2] = [[[8, 16], [2, 16]], [[8, 32], [2, 32]]];

/// The kernels, which differ in what a warp takes of its block's work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// One partial sum of it all.
    Narrow,
    /// One partial sum of some tiles.
    Persistent { warp_tiles: usize },
    /// Every partial sum of some tiles and tokens.
    Wide { warp_tiles: usize, warp_tokens: usize },
}

#[derive(Clone, Copy)]
pub struct PackedTiling {
    layout: Tiles,
    /// A block's tiles of the matrix, and its tokens.
    pub tiles: usize,
    pub tokens: usize,
    pub family: Family,
    /// How many blocks of the depth a ring in shared memory holds.
    stages: usize,
    /// Limits a thread's registers, so that this many blocks fit.
    blocks_per_sm: usize,
}

/// How many partial sums make a sum, so changing it changes the bits. A round takes 1,024 columns,
/// unless the blocks are short.
pub fn partials(layout: &Tiles) -> usize {
    (1024 / layout.layout.columns).min(8)
}

/// A block's columns make one group if the format has none.
pub fn group_columns(layout: &Tiles) -> usize {
    layout.format.groups.map_or(layout.layout.columns, |groups| groups.columns)
}

impl PackedTiling {
    /// By rising number of tokens.
    pub fn all(layout: Tiles, architecture: u32) -> Vec<Self> {
        let narrow = NARROW.map(|block| Self::narrow(layout, block, architecture));
        let persistent =
            PERSISTENT.into_iter().filter_map(|it| Self::persistent(layout, it, architecture));
        let wide = WIDE.into_iter().filter_map(|it| Self::wide(layout, it, architecture));
        narrow.into_iter().chain(persistent).chain(wide).collect()
    }

    pub fn for_experts(layout: Tiles, architecture: u32) -> Vec<Self> {
        NARROW_FOR_EXPERTS.map(|block| Self::narrow(layout, block, architecture)).into()
    }

    fn narrow(layout: Tiles, [tiles, tokens]: [usize; 2], architecture: u32) -> Self {
        let blocks_per_sm = BLOCKS_PER_SM;
        let most = Self { layout, tiles, tokens, family: Family::Narrow, stages: 6, blocks_per_sm };
        most.fitted_to(architecture).unwrap_or(Self { stages: 1, blocks_per_sm: 1, ..most })
    }

    fn persistent(
        layout: Tiles,
        [tiles, warp_tiles]: [usize; 2],
        architecture: u32,
    ) -> Option<Self> {
        let (tokens, family) = (PERSISTENT_TOKENS, Family::Persistent { warp_tiles });
        let tiling = Self { layout, tiles, tokens, family, stages: 2, blocks_per_sm: 1 };
        // With four partial sums and one tile to a warp, the narrow tilings are faster.
        let pays = partials(&layout) > 4 || warp_tiles > 1;
        let has_room = max_shared_bytes(architecture) >= PERSISTENT_BYTES;
        tiling.fitted_to(architecture).filter(|_| pays && has_room)
    }

    fn wide(layout: Tiles, [block, warp]: [[usize; 2]; 2], architecture: u32) -> Option<Self> {
        let ([tiles, tokens], [warp_tiles, warp_tokens]) = (block, warp);
        let family = Family::Wide { warp_tiles, warp_tokens };
        let blocks_per_sm = BLOCKS_PER_SM + usize::from(tokens <= 16);
        Self { layout, tiles, tokens, family, stages: 3, blocks_per_sm }.fitted_to(architecture)
    }

    /// Gives up stages down to two, and then blocks, until an SM holds them.
    fn fitted_to(mut self, architecture: u32) -> Option<Self> {
        while self.blocks_per_sm * (self.shared_bytes() + RESERVED_BYTES)
            > max_shared_bytes(architecture)
        {
            match (self.stages, self.blocks_per_sm) {
                (2, 1) => return None,
                (2, _) => self.blocks_per_sm -= 1,
                _ => self.stages -= 1,
            }
        }
        Some(self)
    }

    pub fn name(&self) -> String {
        let family = match self.family {
            Family::Narrow => "narrow",
            Family::Persistent { .. } => "persistent",
            Family::Wide { .. } => "wide",
        };
        format!("packed_{family}_{}x{}", self.tokens, self.tiles * TILE_ROWS)
    }

    pub fn threads(&self) -> usize {
        32 * match self.family {
            Family::Narrow => partials(&self.layout),
            Family::Persistent { warp_tiles } => self.tiles / warp_tiles * partials(&self.layout),
            Family::Wide { warp_tiles, warp_tokens } => {
                self.tiles / warp_tiles * (self.tokens / warp_tokens)
            }
        }
    }

    /// The size of the kernel's `Shared`, which checks it.
    pub fn shared_bytes(&self) -> usize {
        let Self { layout: Tiles { format, layout: block, .. }, tiles, tokens, .. } = *self;
        let (group, warps) = (group_columns(&self.layout), self.threads() / 32);
        let input_row = 2 * (block.columns + group.clamp(16, 32));
        let ring = self.stages * (tiles * block.bytes + tokens * input_row);

        let shares =
            format.groups.is_some_and(|it| it.scale == Scale::E4m3 || it.scale.is_nested());
        let groups = Some(block.columns / group).filter(|&count| shares && count >= 4);
        let numbers = if format.offset() == Offset::Minimum { 2 } else { 1 };
        let scales = groups.unwrap_or(1) * TILE_ROWS * numbers * size_of::<f32>();
        let sums = |padding| tokens * (tiles * TILE_ROWS + padding) * size_of::<f32>();
        match self.family {
            Family::Narrow => warps * (ring.max(sums(0)) + tiles * scales),
            Family::Persistent { .. } => partials(&self.layout) * (ring + sums(4) + tiles * scales),
            Family::Wide { warp_tiles, .. } => ring.max(sums(4)) + warps * warp_tiles * scales,
        }
    }

    /// How many blocks a matrix's rows take.
    pub fn parts(&self, halves: usize, tiles_per_half: usize) -> usize {
        tiles_per_half.div_ceil(self.tiles / halves)
    }

    /// Whether a wide matmul has so few blocks that each had better take just one partial sum.
    pub fn splits_depth(&self, blocks: usize) -> bool {
        blocks < SMS * self.blocks_per_sm
    }
}

/// The persistent tiling that ends soonest, if one keeps three quarters of the SMs busy. Otherwise
/// the first that takes all the tokens, or else the widest.
pub fn choose<T>(
    all: &[(PackedTiling, T)],
    tokens: usize,
    [halves, tiles_per_half]: [usize; 2],
    multiprocessors: usize,
) -> &(PackedTiling, T) {
    let is_persistent = |tiling: &PackedTiling| matches!(tiling.family, Family::Persistent { .. });
    let turns = |it: &PackedTiling| it.parts(halves, tiles_per_half).div_ceil(multiprocessors);
    let persistent = all.iter().filter(|(it, _)| {
        is_persistent(it)
            && tokens.next_power_of_two() == it.tokens
            && it.tiles.is_multiple_of(halves)
            && 4 * halves * tiles_per_half >= 3 * turns(it) * it.tiles * multiprocessors
    });
    // A part's input costs about as much as another tile.
    let persistent = persistent.min_by_key(|(it, _)| turns(it) * (it.tiles + 1));
    let tiles = if tiles_per_half >= MANY_TILES { 2 } else { halves };
    let suits = |(it, _): &&(PackedTiling, T)| {
        !is_persistent(it) && it.tokens >= tokens && it.tiles >= tiles
    };
    persistent.or_else(|| all.iter().find(suits)).unwrap_or(&all[all.len() - 1])
}

/// A call of the macro that defines its kernel.
impl fmt::Display for PackedTiling {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { tiles, tokens, stages, blocks_per_sm, .. } = self;
        let (name, bytes) = (self.name(), self.shared_bytes());
        let common = format!("{name}, {bytes}, {blocks_per_sm}, {tiles}, {tokens}, {stages}");
        match self.family {
            Family::Narrow => write!(formatter, "NARROW({common})"),
            Family::Persistent { warp_tiles } => {
                write!(formatter, "PERSISTENT({common}, {warp_tiles})")
            }
            Family::Wide { warp_tiles, warp_tokens } => {
                write!(formatter, "WIDE({common}, {warp_tiles}, {warp_tokens})")
            }
        }
    }
}
