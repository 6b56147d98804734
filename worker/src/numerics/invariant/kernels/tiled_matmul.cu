// The tiled decode matmul, as a kernel for each tiling that `cuda/tiling.rs` lists.
#include "tiled_matmul.cuh"

#if DTYPE != FLOAT32
// Blocks with the same matrix rows are neighbours, so they run together and share their weights in
// the L2 cache.
template <class T>
__device__ inline void dense_matmul(const Value* input, const Value* matrix, int tokens, int depth,
                                    const EpilogueArgs& epilogue) {
    launch_dependents();
    const int first = blockIdx.x * T::TOKENS;
    tiled_matmul<T>(input, matrix, TokensFrom{first}, min(tokens - first, T::TOKENS), depth, blockIdx.y, epilogue);
}

#define KERNEL(name, ...)                                                                              \
    using name##_tiling = Tiling<__VA_ARGS__>;                                                         \
    extern "C" __global__ void __launch_bounds__(name##_tiling::THREADS, name##_tiling::BLOCKS_PER_SM) \
    name(const Value* input, const Value* matrix, int tokens, int depth, EpilogueArgs epilogue) {      \
        dense_matmul<name##_tiling>(input, matrix, tokens, depth, epilogue);                           \
    }

TILED_KERNELS
#endif
