// The decode matmuls of up to 16 tokens on tensor cores, and the fallback matmul without them.
#include "matmul.cuh"
#include "norm.cuh"

#if DTYPE != FLOAT32
struct AllTokens {
    __device__ bool has(int) const { return true; }
    __device__ int input_row(int slot) const { return slot; }
    __device__ int result_row(int slot) const { return slot; }
    __device__ int expert() const { return 0; }
};

// With `keeps_input` a block first copies the input to shared memory, so that no step waits for L2.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 2)
decode_matmul_8(const Value* input, const Value* matrix, int tokens, int depth, EpilogueArgs epilogue, Schedule schedule,
                int keeps_input) {
    matmul(matrix, AllTokens{}, tokens, depth, schedule, epilogue, [&](Value* kept) -> const Value* {
        await_inputs();
        launch_dependents();
        if (!keeps_input) return input;
#pragma unroll 2
        for (int i = threadIdx.x * 8; i < tokens * depth; i += WARPS * 32 * 8) Pack<8>::at(input + i).store(kept + i);
        __syncthreads();
        return kept;
    });
}

// For an input that is too large for shared memory, which would otherwise come from L2 for every tile.
template <int TOKENS, int AHEAD>
__device__ inline void register_matmul(const Value* input, const Value* matrix, int tokens, int depth,
                                       const EpilogueArgs& epilogue, const Schedule& schedule) {
    matmul<TOKENS, AHEAD, REGISTER_STAGES>(matrix, AllTokens{}, tokens, depth, schedule, epilogue, [&](Value*) {
        await_inputs();
        launch_dependents();
        return input;
    });
}

// Its registers leave room on the SM for a block of `normalize`.
extern "C" __global__ void __maxnreg__(96)
register_matmul_8(const Value* input, const Value* matrix, int tokens, int depth, EpilogueArgs epilogue, Schedule schedule) {
    register_matmul<8, REGISTER_STEPS_8>(input, matrix, tokens, depth, epilogue, schedule);
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
register_matmul_16(const Value* input, const Value* matrix, int tokens, int depth, EpilogueArgs epilogue, Schedule schedule) {
    register_matmul<16, REGISTER_STEPS_16>(input, matrix, tokens, depth, epilogue, schedule);
}

// Each block normalises the input for itself, which is quicker than waiting for a kernel that does.
// The first one also stores it.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 2)
norm_matmul_8(const Value* input, NormArgs args, const Value* matrix, int tokens, EpilogueArgs epilogue, Schedule schedule) {
    static_assert(NORM_THREADS == WARPS * 32);
    // Its scales must not queue behind the weights.
    const RowNorm norm(args);
    matmul(matrix, AllTokens{}, tokens, HIDDEN, schedule, epilogue, [&](Value* kept) {
        await_inputs();
        launch_dependents();
#pragma unroll 1
        for (int token = 0; token < tokens; token++) {
            norm.apply(input + token * HIDDEN, nullptr, [&](int column, auto values) {
                values.store(kept + token * HIDDEN + column);
                if (blockIdx.x == 0) values.store(args.result + token * HIDDEN + column);
            });
        }
        __syncthreads();
        return kept;
    });
}
#endif

// For float32, and for depths that tensor cores cannot load. A warp takes an output of 8 tokens.
extern "C" __global__ void
fallback_matmul(const Value* input, const Value* matrix, int tokens, int depth, EpilogueArgs epilogue) {
    await_inputs();
    const int lane = threadIdx.x % 32, output = (blockIdx.y * blockDim.x + threadIdx.x) / 32;
    if (output >= epilogue.outputs) return;
    const Value* upper = matrix + (size_t)output * depth;
    const Value* lower = upper + (size_t)epilogue.outputs * depth;
    const int first_token = blockIdx.x * 8;

    float first[8] = {}, second[8] = {};
    for (int column = lane; column < depth; column += 32) {
        const float up = widen(upper[column]), low = epilogue.is_paired() ? widen(lower[column]) : 0.f;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float x = widen(input[(size_t)min(first_token + i, tokens - 1) * depth + column]);
            first[i] = fmaf(up, x, first[i]);
            second[i] = fmaf(low, x, second[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float up = warp_sum(first[i]), low = warp_sum(second[i]);
        if (lane == 0 && first_token + i < tokens) apply_epilogue<1>(epilogue, 0, first_token + i, output, {up}, {low});
    }
}
