// Matmuls of up to 8 tokens with a matrix of [outputs, depth], which is read once at memory speed.
//
// The order of every sum depends on `depth` alone: not on the other tokens, and not on which other
// rows of the matrix this rank holds. `tiled_matmul.cuh` keeps the same order for more tokens.
//
// A matmul has a slot for each token. `Rows` says whether a slot is taken (`has`), and which row it
// reads (`input_row`) and writes (`result_row`).
#pragma once
#include "epilogue.cuh"
#include "tensor_core.cuh"

#if DTYPE != FLOAT32
// A block takes 16 rows and 8 slots. Its warps take turns at runs of 64 columns, and keep two runs
// in flight.
constexpr int WARPS = MATMUL_WARPS;
constexpr int SLOTS = 8;
constexpr int RUN = 64;
constexpr int ROUND = WARPS * RUN;
constexpr int RUNS_AHEAD = 2;
constexpr int RUNS_PREFETCHED = 2;

// Weights are used once, so they bypass the L1 cache and leave it to the tokens.
__device__ inline uint4 stream_weights(const Value* address, bool wanted) {
    uint4 values = {};
    if (wanted) {
        asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(values.x), "=r"(values.y), "=r"(values.z), "=r"(values.w)
                     : "l"(address));
    }
    return values;
}

// `depth` must be a multiple of 8.
template <class Rows>
__device__ inline void matmul(const Value* input, const Value* matrix, Rows rows, int tokens,
                               int depth, const EpilogueArgs& epilogue) {
    launch_dependents();
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const bool paired = epilogue.is_paired();
    const int first_output = blockIdx.x * (paired ? 8 : 16), last_output = epilogue.outputs - 1;
    const int upper_row = min(first_output + g, last_output);
    const int lower_row = paired ? upper_row + epilogue.outputs : min(upper_row + 8, last_output);
    const Value* upper = matrix + (size_t)upper_row * depth;
    const Value* lower = matrix + (size_t)lower_row * depth;

    // A lane loads 8 neighbouring columns, of the matrix and of its token alike. Which place of
    // the tensor core's 16 each column takes does not matter, as long as both sides agree.
    const int start = warp * RUN + t * 8;
    uint4 weights[RUNS_AHEAD][2][2];
    auto fetch = [&](int run, int half, int column) {
        weights[run][half][0] = stream_weights(upper + column, column < depth);
        weights[run][half][1] = stream_weights(lower + column, column < depth);
    };
#pragma unroll
    for (int run = 0; run < RUNS_AHEAD; run++) {
        fetch(run, 0, start + run * ROUND);
        fetch(run, 1, start + run * ROUND + 32);
    }
    // While the kernel before this one ends, the memory bus would otherwise be idle.
#pragma unroll
    for (int run = RUNS_AHEAD; run < RUNS_AHEAD + RUNS_PREFETCHED; run++) {
        const int column = warp * RUN + run * ROUND + t % 2 * 32;
        if (column < depth) prefetch((t < 2 ? upper : lower) + column);
    }
    await_inputs();

    float sums[4] = {};
    for (int round_start = 0; round_start < depth; round_start += RUNS_AHEAD * ROUND) {
#pragma unroll
        for (int piece = 0; piece < 2 * RUNS_AHEAD; piece++) {
            const int run = piece / 2, half = piece % 2;
            const int column = start + round_start + run * ROUND + half * 32;
            const uint4 up = weights[run][half][0], low = weights[run][half][1];
            uint4 x = {};
            if (g < tokens && column < depth && rows.has(g)) {
                x = *(const uint4*)(input + rows.input_row(g) * depth + column);
            }
            mma(sums, {up.x, low.x, up.y, low.y}, x.x, x.y);
            mma(sums, {up.z, low.z, up.w, low.w}, x.z, x.w);
            fetch(run, half, column + RUNS_AHEAD * ROUND);
        }
    }

    __shared__ float partial[WARPS][SLOTS][16];
#pragma unroll
    for (int i = 0; i < 4; i++) partial[warp][2 * t + i % 2][g + i / 2 * 8] = sums[i];
    __syncthreads();
    const int token = threadIdx.x / 16, row = threadIdx.x % 16;
    if (token >= tokens || (paired && row >= 8) || first_output + row > last_output) return;
    if (!rows.has(token)) return;
    float first = 0.f, second = 0.f;
#pragma unroll
    for (int each = 0; each < WARPS; each++) {
        first += partial[each][token][row];
        second += partial[each][token][row | 8];
    }
    apply_epilogue<1>(epilogue, rows.result_row(token), first_output + row, {first}, {second});
}
#endif
