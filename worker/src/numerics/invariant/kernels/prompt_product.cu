// Products of a whole prompt with a matrix.
//
// `prompt_product` defines the bits: each sum runs once through the depth, 16 columns at a time.
// A faster kernel of cuBLASLt stands in only where it has been seen to give the same.
#include "epilogue.cuh"
#include "tensor_core.cuh"

#if DTYPE != FLOAT32
// A block of four warps takes 64 tokens and 128 outputs.
constexpr int TOKENS = 64;
constexpr int OUTPUTS = 128;
constexpr int SLICE = 32;
constexpr int PITCH = SLICE + 8;
constexpr int STAGES = 3;

// There must be a multiple of 64 tokens, and `depth` must be a multiple of 8.
extern "C" __global__ void __launch_bounds__(128)
prompt_product(const Value* input, const Value* matrix, Value* sums_out, int outputs, int depth) {
    await_inputs();
    __shared__ __align__(16) Value tiles[STAGES][TOKENS + OUTPUTS][PITCH];
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first_token = blockIdx.x * TOKENS, first_output = blockIdx.y * OUTPUTS;

    auto fetch = [&](int slice) {
        const int column = slice * SLICE + t * 8;
#pragma unroll
        for (int rows = 0; rows < TOKENS + OUTPUTS; rows += 32) {
            const int row = rows + threadIdx.x / 4;
            const Value* from = rows < TOKENS
                                    ? input + (size_t)(first_token + row) * depth
                                    : matrix + (size_t)min(first_output + row - TOKENS, outputs - 1) * depth;
            start_copy(&tiles[slice % STAGES][row][t * 8], from + min(column, depth - 8), column < depth);
        }
        close_copy_group();
    };
    for (int slice = 0; slice < STAGES - 1; slice++) fetch(slice);

    float sums[4][4][4] = {};
    for (int slice = 0; slice * SLICE < depth; slice++) {
        await_copies<STAGES - 2>();
        fetch(slice + STAGES - 1);
#pragma unroll
        for (int column = 0; column < SLICE; column += 16) {
            u32 a[4], b[2][4];
            load_b_from_columns(b[0], &tiles[slice % STAGES][TOKENS + warp * 32][column], PITCH);
            load_b_from_columns(b[1], &tiles[slice % STAGES][TOKENS + warp * 32 + 16][column], PITCH);
#pragma unroll
            for (int m = 0; m < 4; m++) {
                load_a(a, &tiles[slice % STAGES][m * 16][column], PITCH);
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    multiply_add(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
                }
            }
        }
    }
    await_copies<0>();

#pragma unroll
    for (int i = 0; i < 64; i++) {
        const int m = i / 16, n = i / 4 % 4, element = i % 4;
        const int token = first_token + m * 16 + g + element / 2 * 8;
        const int output = first_output + warp * 32 + n * 8 + 2 * t + element % 2;
        if (output < outputs) sums_out[(size_t)token * outputs + output] = narrow(sums[m][n][element]);
    }
}

template <int COUNT>
__device__ inline void finish_columns(const Value* sums, const Epilogue& epilogue) {
    let_next_kernel_start();
    await_inputs();
    const int token = blockIdx.x, column = (blockIdx.y * blockDim.x + threadIdx.x) * COUNT;
    if (column >= epilogue.outputs) return;
    const int halves = epilogue.is_paired() ? 2 : 1;
    const Value* own = sums + (size_t)token * halves * epilogue.outputs + column;
    const auto upper = Pack<COUNT>::at(own);
    const auto lower = Pack<COUNT>::at(own + (halves - 1) * epilogue.outputs);
    float first[COUNT], second[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        first[i] = upper[i];
        second[i] = lower[i];
    }
    finish<COUNT>(epilogue, token, column, first, second);
}

extern "C" __global__ void finish_by_8(const Value* sums, Epilogue epilogue) {
    finish_columns<8>(sums, epilogue);
}

extern "C" __global__ void finish_by_1(const Value* sums, Epilogue epilogue) {
    finish_columns<1>(sums, epilogue);
}
#endif
