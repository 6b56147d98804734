// The matmul of a tile of a prompt's tokens with a matrix. Each sum runs once through the depth, 16
// columns at a time.
#pragma once
#include "tensor_core.cuh"

constexpr int TILE_TOKENS = 64;

#if DTYPE != FLOAT32
// A block of four warps takes 64 tokens and 128 outputs.
constexpr int OUTPUTS = 128;
constexpr int SLICE = 32;
constexpr int PITCH = SLICE + 8;
constexpr int STAGES = 3;

struct WholeTile {
    __device__ bool has(int) const { return true; }
    __device__ int input_row(int slot) const { return (int)(blockIdx.x * TILE_TOKENS) + slot; }
    __device__ int result_row(int slot) const { return input_row(slot); }
};

// `Rows` is as in `matmul.cuh`, and the input row of every slot is read. `depth` must be a multiple
// of 8. `sums_out` has rows that lie `width` apart.
template <class Rows>
__device__ inline void tile_matmul(const Value* input, const Value* matrix, Rows slots,
                                    Value* sums_out, int width, int outputs, int depth) {
    __shared__ __align__(16) Value tiles[STAGES][TILE_TOKENS + OUTPUTS][PITCH];
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first_output = blockIdx.y * OUTPUTS;

    auto fetch = [&](int slice) {
        const int column = slice * SLICE + t * 8;
#pragma unroll
        for (int rows = 0; rows < TILE_TOKENS + OUTPUTS; rows += 32) {
            const int row = rows + threadIdx.x / 4;
            const Value* from = rows < TILE_TOKENS
                                    ? input + (size_t)slots.input_row(row) * depth
                                    : matrix + (size_t)min(first_output + row - TILE_TOKENS, outputs - 1) * depth;
            copy_async(&tiles[slice % STAGES][row][t * 8], from + min(column, depth - 8), column < depth);
        }
        commit_copies();
    };
    for (int slice = 0; slice < STAGES - 1; slice++) fetch(slice);

    float sums[4][4][4] = {};
    for (int slice = 0; slice * SLICE < depth; slice++) {
        await_copies<STAGES - 2>();
        fetch(slice + STAGES - 1);
#pragma unroll
        for (int column = 0; column < SLICE; column += 16) {
            u32 a[4], b[2][4];
            load_b_from_columns(b[0], &tiles[slice % STAGES][TILE_TOKENS + warp * 32][column], PITCH);
            load_b_from_columns(b[1], &tiles[slice % STAGES][TILE_TOKENS + warp * 32 + 16][column], PITCH);
#pragma unroll
            for (int m = 0; m < 4; m++) {
                load_a(a, &tiles[slice % STAGES][m * 16][column], PITCH);
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    mma(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
                }
            }
        }
    }
    await_copies<0>();

#pragma unroll
    for (int i = 0; i < 64; i++) {
        const int m = i / 16, n = i / 4 % 4, element = i % 4;
        const int slot = m * 16 + g + element / 2 * 8;
        const int output = first_output + warp * 32 + n * 8 + 2 * t + element % 2;
        if (output < outputs && slots.has(slot)) {
            sums_out[(size_t)slots.result_row(slot) * width + output] = narrow(sums[m][n][element]);
        }
    }
}
#endif
