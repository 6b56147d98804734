// The decode matmul of up to 8 tokens with a large packed matrix. In `packed_narrow.cuh` the blocks
// would read more of such an input from L2 than they read weights. Here one block stays on each SM,
// and takes several tiles at a time. The warps that take one partial sum of them share a ring.
#pragma once
#include "packed_sums.cuh"

// `cuda/packed/tiling.rs` chooses and explains the parameters.
template <int TILES_, int TOKENS_, int STAGES_, int WARP_TILES>
struct Persistent {
    static constexpr int TILES = TILES_, TOKENS = TOKENS_, STAGES = STAGES_;
    static constexpr int RING_WARPS = TILES / WARP_TILES, THREADS = PARTIALS * RING_WARPS * 32;

    struct alignas(16) Stage {
        Block weights[TILES];
        InputRow input[TOKENS];
    };
    struct Partial {
        Stage ring[STAGES];
        // Padded so that a warp writes to different banks.
        float sums[TOKENS][TILES * TILE_ROWS + 4];
        SharedGroups groups[TILES];
    };
    typedef Partial Shared[PARTIALS];

    // The block takes every `gridDim.y`-th of the matrix's parts, and its rings run on from one to the next.
    __device__ static void matmul(Shared& shared, const Value* input, const PackedMatrix& matrix, int tokens, int parts,
                                  const EpilogueArgs& epilogue) {
        // The shuffle tells the compiler that the warp's loops are uniform.
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
        const int partial = warp / RING_WARPS, member = warp % RING_WARPS, first_tile = member * WARP_TILES;
        const int steps = (matrix.blocks() - partial + PARTIALS - 1) / PARTIALS;
        Partial& own = shared[partial];
        auto sync_ring = [&] { asm volatile("bar.sync %0, %1;" ::"r"(1 + partial), "n"(RING_WARPS * 32) : "memory"); };

        const u32 weight_ring = opaque(shared_address(own.ring[0].weights + first_tile) + lane * 16);
        const unsigned char* weights[WARP_TILES];
        int next_part = blockIdx.y, left_steps = 0;
        auto fetch_weights = [&](int stage) {
            if (left_steps-- == 0) {
                const TileRange<TILES> range = {matrix, next_part};
#pragma unroll
                for (int m = 0; m < WARP_TILES; m++) weights[m] = matrix.block(range.tile(first_tile + m), partial) + lane * 16;
                next_part += gridDim.y;
                left_steps = steps - 1;
            }
#pragma unroll
            for (int m = 0; m < WARP_TILES; m++) {
                copy_block(weight_ring + stage * sizeof(Stage) + m * BLOCK_BYTES, weights[m]);
                weights[m] += PARTIALS * BLOCK_BYTES;
            }
        };
        constexpr int PER_ROW = BLOCK_COLUMNS / 8, ROWS_AT_ONCE = RING_WARPS * 32 / PER_ROW;
        const int first_slot = (member * 32 + lane) / PER_ROW, first_column = partial * BLOCK_COLUMNS + lane % PER_ROW * 8;
        const u32 input_ring = opaque(shared_address(own.ring[0].input) + first_slot * sizeof(InputRow) + lane % PER_ROW * 16);
        input += first_slot * matrix.depth;
        int next_step = 0;
        auto fetch_input = [&](int stage) {
            const int column = first_column + next_step * PARTIALS * BLOCK_COLUMNS;
            const Value* from = input + min(column, matrix.depth - 8);
#pragma unroll
            for (int slot = 0; slot < TOKENS; slot += ROWS_AT_ONCE) {
                const u32 to = input_ring + stage * sizeof(Stage) + slot * sizeof(InputRow);
                if (first_slot + slot < tokens) copy_async(to, from + slot * matrix.depth, column < matrix.depth);
            }
            next_step = next_step + 1 < steps ? next_step + 1 : 0;
        };

        // The ring's weights are on their way before the input is ready.
        int left = steps * ((parts - blockIdx.y + gridDim.y - 1) / gridDim.y), stage = 0;
#pragma unroll
        for (int each = 0; each < STAGES; each++) {
            if (each < left) fetch_weights(each);
        }
        await_inputs();
#pragma unroll
        for (int each = 0; each < STAGES; each++) {
            if (each < left) fetch_input(each);
            commit_copies();
        }
#pragma unroll 1
        for (int part = blockIdx.y; part < parts; part += gridDim.y) {
            WarpSums<WARP_TILES, TOKENS> sums;
#pragma unroll 1
            for (int step = 0; step < steps; step++, left--, stage = stage + 1 < STAGES ? stage + 1 : 0) {
                await_own_copies<STAGES - 1>();
                sync_ring();
                sums.add(own.ring[stage].weights + first_tile, own.ring[stage].input, own.groups + first_tile);
                sync_ring();
                if (left > STAGES) {
                    fetch_weights(stage);
                    fetch_input(stage);
                }
                commit_copies();
            }
            __syncthreads();
            sums.for_each([&](int slot, int m, float2 both) {
                *(float2*)&own.sums[slot][(first_tile + m) * TILE_ROWS + lane / 4 * 2] = both;
            });
            __syncthreads();
            TileRange<TILES>{matrix, part}.finish(TokensFrom{0}, tokens, epilogue, [&](int slot, int m, int row) {
                float total = 0.f;
#pragma unroll
                for (const Partial& each : shared) total += each.sums[slot][m * TILE_ROWS + row];
                return total;
            });
        }
    }
};
