// The matmul of a tile of a prompt's tokens with a packed matrix. Its bits are those that
// `prefill_matmul.cuh` gives for the dequantised matrix.
#pragma once
#include "packed.cuh"
#include "prefill_matmul.cuh"

// Each of a block's four warps takes two tiles. The input moves in slices, and a block of weights
// lasts at least two of them, which is how long the next one has to arrive.
constexpr int WARP_TILES = OUTPUTS / 4 / TILE_ROWS;
constexpr int INPUT_SLICE = BLOCK_COLUMNS > 64 ? 64 : 32;
constexpr int INPUT_PITCH = INPUT_SLICE + 8;

struct PrefillShared {
    Value input[STAGES][TILE_TOKENS][INPUT_PITCH];
    unsigned char weights[4][2][WARP_TILES][BLOCK_BYTES];
};
static_assert(sizeof(PrefillShared) == PREFILL_SHARED_BYTES, "the host counts the same");

// The arguments are as for `tile_matmul`.
template <class Rows>
__device__ inline void packed_tile_matmul(const Value* input, const PackedMatrix& matrix, Rows slots, Value* sums_out,
                                          int width) {
    extern __shared__ __align__(128) unsigned char prefill_memory[];
    auto& shared = *(PrefillShared*)prefill_memory;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first_tile = (blockIdx.y * 4 + warp) * WARP_TILES, depth = matrix.depth;
    auto tile_of = [&](int m) { return min(first_tile + m, matrix.halves * matrix.half_tiles() - 1); };

    auto fetch_weights = [&](int number) {
#pragma unroll
        for (int m = 0; m < WARP_TILES; m++) {
            if (number == matrix.blocks()) break;
            const int own = threadIdx.x % 32 * 16;
            copy_block(shared_address(shared.weights[warp][number % 2][m] + own), matrix.block(tile_of(m), number) + own);
        }
    };
    auto fetch_input = [&](int slice) {
        constexpr int PER_ROW = INPUT_SLICE / 8;
        const int own = threadIdx.x % PER_ROW * 8, column = slice * INPUT_SLICE + own;
#pragma unroll
        for (int rows = 0; rows < TILE_TOKENS; rows += 128 / PER_ROW) {
            const int row = rows + threadIdx.x / PER_ROW;
            const Value* from = input + (size_t)slots.input_row(row) * depth + min(column, depth - 8);
            copy_async(&shared.input[slice % STAGES][row][own], from, column < depth);
        }
        commit_copies();
    };
    fetch_weights(0);
    for (int slice = 0; slice < STAGES - 1; slice++) fetch_input(slice);
    float2 factors[WARP_TILES];
#pragma unroll
    for (int m = 0; m < WARP_TILES; m++) factors[m] = {matrix.factor(tile_of(m), 2 * g), matrix.factor(tile_of(m), 2 * g + 1)};

    // A tile's even rows make one operand, and its odd rows another.
    float sums[4][WARP_TILES][2][4] = {};
#pragma unroll 1
    for (int number = 0; number < matrix.blocks(); number++) {
        Group groups[WARP_TILES][2];
#pragma unroll
        for (int column = 0; column < BLOCK_COLUMNS; column += 16) {
            const int slice = number * (BLOCK_COLUMNS / INPUT_SLICE) + column / INPUT_SLICE;
            if (column % INPUT_SLICE == 0) {
                await_copies<STAGES - 2>();
                if (column == 0) fetch_weights(number + 1);
                fetch_input(slice + STAGES - 1);
            }
            uint2 b[WARP_TILES][2];
#pragma unroll
            for (int m = 0; m < WARP_TILES; m++) {
                const PackedBlock block = {shared.weights[warp][number % 2][m], g};
                if (column % GROUP == 0) block.groups(groups[m], column / GROUP, factors[m]);
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    // The lane and the pair that hold columns 2t and 2t + 1 of this half.
                    const int lane = GROUP == 16 ? 2 * half + t / 2 : column % CHUNK / 8 + half;
                    const int pair = GROUP == 16 ? column / 8 + t % 2 : column / CHUNK * 4 + t;
                    b[m][half] = block.weights(lane, pair, groups[m]);
                }
            }
#pragma unroll
            for (int n = 0; n < 4; n++) {
                u32 a[4];
                load_a(a, &shared.input[slice % STAGES][n * 16][column % INPUT_SLICE], INPUT_PITCH);
#pragma unroll
                for (int m = 0; m < WARP_TILES; m++) {
                    mma(sums[n][m][0], a, b[m][0].x, b[m][1].x);
                    mma(sums[n][m][1], a, b[m][0].y, b[m][1].y);
                }
            }
        }
    }
    await_copies<0>();

#pragma unroll
    for (int m = 0; m < WARP_TILES; m++) {
        const int half = (first_tile + m) / matrix.half_tiles(), tile = (first_tile + m) % matrix.half_tiles();
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const int n = i / 8, element = i / 2 % 4, parity = i % 2;
            const int slot = n * 16 + g + element / 2 * 8, row = tile * TILE_ROWS + 4 * t + element % 2 * 2 + parity;
            if (half < matrix.halves && row < matrix.half_rows && slots.has(slot)) {
                sums_out[(size_t)slots.result_row(slot) * width + half * matrix.half_rows + row] =
                    narrow(sums[n][m][parity][element]);
            }
        }
    }
}
