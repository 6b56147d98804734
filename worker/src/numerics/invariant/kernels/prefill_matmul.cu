// The prefill matmul, and its epilogue.
//
// `prefill_matmul` defines the bits. A faster kernel of cuBLASLt stands in only where it has been
// seen to give the same.
#include "epilogue.cuh"
#include "prefill_matmul.cuh"

#if DTYPE != FLOAT32
// There must be a multiple of TILE_TOKENS tokens.
extern "C" __global__ void __launch_bounds__(128)
prefill_matmul(const Value* input, const Value* matrix, Value* sums, int width, int outputs, int depth) {
    await_inputs();
    tile_matmul(input, matrix, WholeTile{}, sums, width, outputs, depth);
}

// `experts` has that of each row, if they are picks.
template <int COUNT>
__device__ inline void epilogue_columns(const Value* sums, const int* experts, const EpilogueArgs& epilogue) {
    launch_dependents();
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
    apply_epilogue<COUNT>(epilogue, experts ? experts[token] : 0, token, column, first, second);
}

extern "C" __global__ void epilogue_by_8(const Value* sums, const int* experts, EpilogueArgs epilogue) {
    epilogue_columns<8>(sums, experts, epilogue);
}

extern "C" __global__ void epilogue_by_1(const Value* sums, const int* experts, EpilogueArgs epilogue) {
    epilogue_columns<1>(sums, experts, epilogue);
}
#endif
