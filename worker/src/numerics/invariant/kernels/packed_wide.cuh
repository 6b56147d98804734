// The decode matmul of more tokens with a packed matrix. A block's warps share the input, and divide
// its rows and tokens. They take the partial sums one after another. Where that makes too few
// blocks, each takes only one, and `add_partials` follows.
#pragma once
#include "packed_sums.cuh"

// `cuda/packed/tiling.rs` chooses and explains the parameters.
template <int TILES_, int TOKENS_, int STAGES_, int WARP_TILES, int WARP_TOKENS>
struct Wide {
    static constexpr int TILES = TILES_, TOKENS = TOKENS_, STAGES = STAGES_;
    static constexpr int ROW_WARPS = TILES / WARP_TILES, WARPS = ROW_WARPS * (TOKENS / WARP_TOKENS), THREADS = WARPS * 32;

    struct alignas(16) Stage {
        Block weights[TILES];
        InputRow input[TOKENS];
    };
    struct Shared {
        union {
            Stage ring[STAGES];
            // Padded so that a warp writes to different banks.
            float sums[TOKENS][TILES * TILE_ROWS + 4];
        };
        SharedGroups groups[WARPS][WARP_TILES];
    };

    // `partials` is null, or `[PARTIALS, tokens, all tiles × TILE_ROWS]` for block z to fill its part of.
    __device__ static void matmul(Shared& shared, const Value* input, const PackedMatrix& matrix, int tokens,
                                  float* partials, const EpilogueArgs& epilogue) {
        const TileRange<TILES> range = {matrix, (int)blockIdx.y};
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
        const int first_token = blockIdx.x * TOKENS, own_tokens = min(tokens - first_token, TOKENS);
        const int blocks = matrix.blocks(), first = blockIdx.z, end = min(partials ? first + 1 : PARTIALS, blocks);
        const u32 ring = opaque(shared_address(shared.ring));

        // Blocks are fetched in the order in which they are used. `blocks` is past the last.
        auto after = [&](int number) {
            if (number + PARTIALS < blocks) return number + PARTIALS;
            return number < blocks && number % PARTIALS + 1 < end ? number % PARTIALS + 1 : blocks;
        };
        static_assert(TILES % WARPS == 0, "each warp copies whole tiles");
        const unsigned char* weights[TILES / WARPS];
#pragma unroll
        for (int i = 0; i < TILES / WARPS; i++) weights[i] = matrix.block(range.tile(i * WARPS + warp), 0) + lane * 16;
        auto fetch_weights = [&](int stage, int number) {
#pragma unroll
            for (int i = 0; i < TILES / WARPS; i++) {
                const u32 to = ring + stage * sizeof(Stage) + (i * WARPS + warp) * BLOCK_BYTES + lane * 16;
                if (number < blocks) copy_block(to, weights[i] + number * BLOCK_BYTES);
            }
        };
        auto fetch_input = [&](int stage, int number) {
            constexpr int PER_ROW = BLOCK_COLUMNS / 8;
            const int own = threadIdx.x % PER_ROW * 8, column = number * BLOCK_COLUMNS + own;
            const Value* from = input + first_token * matrix.depth + min(column, matrix.depth - 8);
#pragma unroll
            for (int slots = 0; slots < TOKENS; slots += THREADS / PER_ROW) {
                const int slot = slots + threadIdx.x / PER_ROW;
                const u32 to = ring + stage * sizeof(Stage) + TILES * BLOCK_BYTES + slot * sizeof(InputRow) + own * 2;
                if (number < blocks && slot < own_tokens) copy_async(to, from + slot * matrix.depth, column < matrix.depth);
            }
            commit_copies();
        };

        int next = first;
        for (int stage = 0; stage < STAGES - 1; stage++, next = after(next)) fetch_weights(stage, next);
        await_inputs();
        next = first;
        for (int stage = 0; stage < STAGES - 1; stage++, next = after(next)) fetch_input(stage, next);

        const int first_tile = warp % ROW_WARPS * WARP_TILES, first_slot = warp / ROW_WARPS * WARP_TOKENS;
        WarpSums<WARP_TILES, WARP_TOKENS> all;
        int stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
        for (int partial = first; partial < end; partial++) {
            WarpSums<WARP_TILES, WARP_TOKENS> sums;
#pragma unroll 1
            for (int number = partial; number < blocks; number += PARTIALS) {
                await_copies<STAGES - 2>();
                fetch_weights(free_stage, next);
                fetch_input(free_stage, next);
                next = after(next);
                sums.add(shared.ring[stage].weights + first_tile, shared.ring[stage].input + first_slot, shared.groups[warp]);
                free_stage = stage;
                stage = stage + 1 < STAGES ? stage + 1 : 0;
            }
            all += sums;
        }

        if (partials) {
            const int width = matrix.halves * matrix.half_tiles() * TILE_ROWS;
            float* own = partials + (size_t)(first * tokens + first_token + first_slot) * width + lane / 4 * 2;
            // A tile past the matrix's end repeats its last, with the same sums.
            all.for_each([&](int slot, int m, float2 both) {
                if (first_slot + slot < own_tokens) *(float2*)&own[slot * width + range.tile(first_tile + m) * TILE_ROWS] = both;
            });
            return;
        }
        __syncthreads();
        all.for_each([&](int slot, int m, float2 both) {
            *(float2*)&shared.sums[first_slot + slot][(first_tile + m) * TILE_ROWS + lane / 4 * 2] = both;
        });
        __syncthreads();
        range.finish(TokensFrom{first_token}, own_tokens, epilogue,
                     [&](int slot, int m, int row) { return shared.sums[slot][m * TILE_ROWS + row]; });
    }
};
