// The decode matmul of up to 8 tokens with a packed matrix, which is read once at memory speed.
// Each of a block's warps takes one partial sum, through a ring of its own.
#pragma once
#include "packed_sums.cuh"

// As `copy_async`, but through the L1 cache, where the SM's other blocks find it.
__device__ inline void copy_input(u32 to, const Value* from, bool wanted) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

// `cuda/packed/tiling.rs` chooses and explains the parameters.
template <int TILES_, int TOKENS_, int STAGES_>
struct Narrow {
    static constexpr int TILES = TILES_, TOKENS = TOKENS_, STAGES = STAGES_, THREADS = PARTIALS * 32;

    struct alignas(16) Stage {
        Block weights[TILES];
        InputRow input[TOKENS];
    };
    struct Warp {
        union {
            Stage ring[STAGES];
            float sums[TOKENS][TILES][TILE_ROWS];
        };
        SharedGroups groups[TILES];
    };
    typedef Warp Shared[PARTIALS];

    // Multiplies the first `tokens` slots by the tiles of `part`. `Rows` is as in `matmul.cuh`, with
    // all these slots taken.
    template <class Rows>
    __device__ static void matmul(Shared& shared, const Value* input, const PackedMatrix& matrix, Rows slots, int tokens,
                                  int part, const EpilogueArgs& epilogue) {
        const TileRange<TILES> range = {matrix, part};
        // The shuffle tells the compiler that the warp's loop is uniform.
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
        const int steps = (matrix.blocks() - warp + PARTIALS - 1) / PARTIALS;
        Warp& own = shared[warp];
        const u32 ring = opaque(shared_address(own.ring) + lane * 16);

        const unsigned char* weights[TILES];
#pragma unroll
        for (int m = 0; m < TILES; m++) weights[m] = matrix.block(range.tile(m), warp) + lane * 16;
        auto fetch_weights = [&](int stage) {
#pragma unroll
            for (int m = 0; m < TILES; m++) {
                copy_block(ring + stage * sizeof(Stage) + m * BLOCK_BYTES, weights[m]);
                weights[m] += PARTIALS * BLOCK_BYTES;
            }
        };
        int column = warp * BLOCK_COLUMNS + lane * 8;
        auto fetch_input = [&](int stage) {
#pragma unroll
            for (int slot = 0; slot < TOKENS; slot++) {
                if ((slot > 0 && slot >= tokens) || (BLOCK_COLUMNS < 256 && lane >= BLOCK_COLUMNS / 8)) continue;
                const Value* from = input + (size_t)slots.input_row(slot) * matrix.depth + min(column, matrix.depth - 8);
                copy_input(ring + stage * sizeof(Stage) + TILES * BLOCK_BYTES + slot * sizeof(InputRow), from,
                           column < matrix.depth);
            }
            column += PARTIALS * BLOCK_COLUMNS;
        };

        // The ring's weights are on their way before the input is ready.
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) {
            if (stage < steps) fetch_weights(stage);
        }
        await_inputs();
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) {
            if (stage < steps) fetch_input(stage);
            commit_copies();
        }
        WarpSums<TILES, TOKENS> sums;
#pragma unroll 1
        for (int left = steps, stage = 0; left > 0; left--, stage = stage + 1 < STAGES ? stage + 1 : 0) {
            await_own_copies<STAGES - 1>();
            __syncwarp();
            sums.add(own.ring[stage].weights, own.ring[stage].input, own.groups);
            __syncwarp();
            if (left > STAGES) {
                fetch_weights(stage);
                fetch_input(stage);
            }
            commit_copies();
        }

        sums.for_each([&](int slot, int m, float2 both) { *(float2*)&own.sums[slot][m][lane / 4 * 2] = both; });
        __syncthreads();
        range.finish(slots, tokens, epilogue, [&](int slot, int m, int row) {
            float total = 0.f;
#pragma unroll
            for (const Warp& each : shared) total += each.sums[slot][m][row];
            return total;
        });
    }
};
