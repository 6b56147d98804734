//! Launches the kernels of one packed segment.

use crynux_protocol::description::{
    MAX_DEQUANTIZED_WEIGHTS, MAX_FUSED_TOKENS, MAX_PARTIAL_SUM_BYTES, TILE_ROWS,
};
use tch::{Kind, Tensor};

use super::super::abi::{EpilogueArgs, PackedMatrix};
use super::super::experts::Routes;
use super::super::kernels::{CudaKernels, THREADS, WARPS};
use super::super::prefill_matmul::{self, TILE_OUTPUTS, TILE_TOKENS};
use super::programs::ADDED_TILES;
use super::tiling::{Family, choose, partials};
use crate::error::{Error, Result};
use crate::sys::kernel::{Address, Argument, Kernel};
use crate::weights::Packed;

/// The most rows that a tile of cuBLASLt's has. Slices are cut at multiples of it.
const BLAS_TILE_ROWS: usize = 256;

impl From<&Packed> for PackedMatrix {
    fn from(packed: &Packed) -> Self {
        Self {
            bytes: Address::of(&packed.bytes),
            factors: Address::or_null(&packed.factors),
            halves: packed.halves as i32,
            half_rows: packed.half_rows as i32,
            depth: packed.tiles.depth as i32,
        }
    }
}

/// The blocks of a prefill matmul for each tile of tokens.
fn prefill_parts(packed: &Packed) -> usize {
    (packed.halves * packed.tiles_per_half()).div_ceil(TILE_OUTPUTS / TILE_ROWS)
}

impl CudaKernels<'_> {
    pub fn packed_decode_matmul(
        &self,
        input: &Tensor,
        packed: &Packed,
        args: &EpilogueArgs,
    ) -> Result<()> {
        let (kernels, input) =
            (self.packed.of(&packed.tiles)?, self.permuted(input, packed, None)?);
        let (tokens, halves, tiles) =
            (input.size2()?.0 as usize, packed.halves, packed.tiles_per_half());
        let multiprocessors = self.narrow.multiprocessors;
        let (tiling, kernel) = choose(&kernels.decode, tokens, [halves, tiles], multiprocessors);
        let (input, matrix, count) =
            (Address::of(&input), PackedMatrix::from(packed), tokens as i32);
        let (batches, parts) = (tokens.div_ceil(tiling.tokens), tiling.parts(halves, tiles));
        let launch = |splits, arguments: &[&dyn Argument]| {
            kernel.launch(self.stream, [batches, parts, splits], tiling.threads(), arguments)
        };
        match tiling.family {
            Family::Narrow => return launch(1, &[&input, &matrix, &count, args]),
            Family::Persistent { .. } => {
                let grid = [1, parts.div_ceil(parts.div_ceil(multiprocessors)), 1];
                let arguments: &[&dyn Argument] = &[&input, &matrix, &count, args, &(parts as i32)];
                return kernel.launch(self.stream, grid, tiling.threads(), arguments);
            }
            Family::Wide { .. } => {}
        }
        let (splits, rows) = (partials(&packed.tiles), halves * tiles * TILE_ROWS);
        let has_room = splits * tokens * rows * size_of::<f32>() <= MAX_PARTIAL_SUM_BYTES;
        if !(has_room && tiling.splits_depth(batches * parts)) {
            return launch(1, &[&input, &matrix, &count, args, &Address::NULL]);
        }
        let partials = self.empty(Kind::Float, splits * tokens, rows)?;
        let (sums, grid) =
            (Address::of(&partials), [tokens, tiles.div_ceil(ADDED_TILES / halves), 1]);
        launch(splits, &[&input, &matrix, &count, args, &sums])?;
        kernels.add_partials.launch(self.stream, grid, THREADS, &[&sums, &matrix, args])
    }

    /// A long chunk pays for dequantising the matrix, a slice at a time, since the dense matmul is
    /// then much faster. Both ways give the same bits.
    pub fn packed_prefill_matmul(
        &self,
        dense_matmul: &Kernel,
        input: &Tensor,
        packed: &Packed,
        sums: &Tensor,
    ) -> Result<()> {
        let (kernels, input) =
            (self.packed.of(&packed.tiles)?, self.permuted(input, packed, None)?);
        let (tokens, matrix) = (input.size2()?.0 as usize, PackedMatrix::from(packed));
        if tokens <= MAX_FUSED_TOKENS {
            let grid = [tokens / TILE_TOKENS, prefill_parts(packed), 1];
            let arguments: &[&dyn Argument] =
                &[&Address::of(&input), &matrix, &Address::of(sums), &(sums.stride()[0] as i32)];
            return kernels.prefill.launch(self.stream, grid, prefill_matmul::THREADS, arguments);
        }
        let Packed { tiles, halves, half_rows, .. } = *packed;
        let (most, all) =
            (MAX_DEQUANTIZED_WEIGHTS / tiles.depth, half_rows.div_ceil(BLAS_TILE_ROWS));
        let step = all.div_ceil(all.div_ceil((most / BLAS_TILE_ROWS).max(1))) * BLAS_TILE_ROWS;
        let slice = self.stage.matrix(step.min(half_rows), tiles.depth)?;
        for half in 0..halves {
            for first in (0..half_rows).step_by(step) {
                let rows = step.min(half_rows - first);
                let dense = slice.f_narrow(0, 0, rows as i64)?;
                let tile = half * packed.tiles_per_half() + first / TILE_ROWS;
                let blocks = tiles.depth.div_ceil(tiles.layout.columns);
                let grid = [blocks.div_ceil(WARPS), rows.div_ceil(TILE_ROWS), 1];
                let arguments: &[&dyn Argument] =
                    &[&matrix, &(tile as i32), &(rows as i32), &Address::of(&dense)];
                kernels.dequantize.launch(self.stream, grid, THREADS, arguments)?;
                let columns = sums.f_narrow(1, (half * half_rows + first) as i64, rows as i64)?;
                self.prefill_matmuls.multiply(dense_matmul, &input, &dense, &columns)?;
            }
        }
        Ok(())
    }

    pub fn packed_expert_matmul(
        &self,
        (routes, knows_routes): (&Routes, bool),
        input: &Tensor,
        packed: &Packed,
        args: &EpilogueArgs,
    ) -> Result<()> {
        let kernels = self.packed.of(&packed.tiles)?.experts.as_ref();
        let kernels = kernels.ok_or_else(|| Error::fault("the model has no experts"))?;
        let (input, picks) = (self.permuted(input, packed, Some(routes))?, routes.experts.numel());
        let picks_per_input = (picks / input.size2()?.0 as usize) as i32;
        let (input, matrices) = (Address::of(&input), PackedMatrix::from(packed));
        let places = self.expert_places(&packed.bytes);
        if self.prompt.is_some() {
            let (tiles, count) = routes.tiles()?;
            let grid = [count, prefill_parts(packed), 1];
            let arguments: &[&dyn Argument] =
                &[&input, &matrices, &places, &picks_per_input, &tiles, &args.result, &args.width];
            return kernels.prefill.launch(self.stream, grid, prefill_matmul::THREADS, arguments);
        }
        let (halves, tiles) = (packed.halves, packed.tiles_per_half());
        let (tiling, kernel) =
            choose(&kernels.decode, self.tokens, [halves, tiles], self.narrow.multiprocessors);
        let grid = [tiling.parts(halves, tiles), picks.min(packed.experts), 1];
        let chosen = Address::of(&routes.experts);
        let arguments: &[&dyn Argument] = &[
            &input,
            &matrices,
            &places,
            &picks_per_input,
            &chosen,
            &(picks as i32),
            &i32::from(knows_routes),
            args,
        ];
        kernel.launch(self.stream, grid, tiling.threads(), arguments)
    }

    /// Fills `hidden` with each token's row of `table`.
    pub fn look_up_rows(&self, table: &Packed, hidden: &Tensor) -> Result<()> {
        let (matrix, order) = (PackedMatrix::from(table), Address::or_null(&table.column_order));
        let arguments: &[&dyn Argument] = &[&self.batch(), &matrix, &order, &Address::of(hidden)];
        let kernel = &self.packed.of(&table.tiles)?.look_up_rows;
        kernel.launch(self.stream, [self.tokens, 1, 1], THREADS, arguments)
    }

    /// The input in the order of the matrix's columns. Each expert has its own, so with `routes` a
    /// permuted input has a row for each pick.
    fn permuted(&self, input: &Tensor, packed: &Packed, routes: Option<&Routes>) -> Result<Tensor> {
        let Some(orders) = &packed.column_order else { return Ok(input.shallow_clone()) };
        let (inputs, depth) = (input.size2()?.0 as usize, packed.tiles.depth);
        let rows = routes.map_or(inputs, |routes| routes.experts.numel());
        let experts = routes.map_or(Address::NULL, |routes| Address::of(&routes.experts));
        let permuted = self.stage.matrix(rows, depth)?;
        let [input, orders, result] = [input, orders, &permuted].map(Address::of);
        self.packed.of(&packed.tiles)?.permute_columns.launch(
            self.stream,
            [rows, depth.div_ceil(THREADS), 1],
            THREADS,
            &[&input, &orders, &experts, &((rows / inputs) as i32), &(depth as i32), &result],
        )?;
        Ok(permuted)
    }
}
