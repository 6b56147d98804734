// The decode matmul of up to 8 tokens on tensor cores, and the fallback matmul without them.
#include "matmul.cuh"

#if DTYPE != FLOAT32
struct AllTokens {
    __device__ bool has(int) const { return true; }
    __device__ int input_row(int slot) const { return slot; }
    __device__ int result_row(int slot) const { return slot; }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32, 2)
decode_matmul_8(const Value* input, const Value* matrix, int tokens, int depth, EpilogueArgs epilogue) {
    matmul(input, matrix, AllTokens{}, tokens, depth, epilogue);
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
        if (lane == 0 && first_token + i < tokens) apply_epilogue<1>(epilogue, first_token + i, output, {up}, {low});
    }
}
