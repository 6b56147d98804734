// Products of a whole prompt with a matrix.
//
// `prompt_product` defines the bits. A faster kernel of cuBLASLt stands in only where it has been
// seen to give the same.
#include "epilogue.cuh"
#include "prefill_matmul.cuh"

#if DTYPE != FLOAT32
struct WholeTile {
    __device__ bool has(int) const { return true; }
    __device__ int input_row(int place) const { return (int)(blockIdx.x * TILE_TOKENS) + place; }
    __device__ int result_row(int place) const { return input_row(place); }
};

// There must be a multiple of TILE_TOKENS tokens.
extern "C" __global__ void __launch_bounds__(128)
prompt_product(const Value* input, const Value* matrix, Value* sums, int outputs, int depth) {
    await_inputs();
    tile_product(input, matrix, WholeTile{}, sums, outputs, depth);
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
