// The decode matmuls with a packed matrix, as a kernel for each tiling that `cuda/packed/tiling.rs`
// lists.
#include "packed_narrow.cuh"
#include "packed_persistent.cuh"
#include "packed_wide.cuh"

#define NARROW(name, SHARED_BYTES, BLOCKS_PER_SM, ...)                                            \
    using name##_tiling = Narrow<__VA_ARGS__>;                                                    \
    extern "C" __global__ void __launch_bounds__(name##_tiling::THREADS, BLOCKS_PER_SM)           \
    name(const Value* input, PackedMatrix matrix, int tokens, EpilogueArgs epilogue) {            \
        launch_dependents();                                                                      \
        auto& shared = shared_memory<name##_tiling, SHARED_BYTES>();                              \
        name##_tiling::matmul(shared, input, matrix, TokensFrom{0}, tokens, blockIdx.y, epilogue); \
    }

#define PERSISTENT(name, SHARED_BYTES, BLOCKS_PER_SM, ...)                                        \
    using name##_tiling = Persistent<__VA_ARGS__>;                                                \
    extern "C" __global__ void __launch_bounds__(name##_tiling::THREADS, BLOCKS_PER_SM)           \
    name(const Value* input, PackedMatrix matrix, int tokens, EpilogueArgs epilogue, int parts) { \
        launch_dependents();                                                                      \
        auto& shared = shared_memory<name##_tiling, SHARED_BYTES>();                              \
        name##_tiling::matmul(shared, input, matrix, tokens, parts, epilogue);                    \
    }

// Blocks with the same matrix rows are neighbours, so they run together and share their weights in
// the L2 cache.
#define WIDE(name, SHARED_BYTES, BLOCKS_PER_SM, ...)                                                    \
    using name##_tiling = Wide<__VA_ARGS__>;                                                            \
    extern "C" __global__ void __launch_bounds__(name##_tiling::THREADS, BLOCKS_PER_SM)                 \
    name(const Value* input, PackedMatrix matrix, int tokens, EpilogueArgs epilogue, float* partials) { \
        launch_dependents();                                                                            \
        auto& shared = shared_memory<name##_tiling, SHARED_BYTES>();                                    \
        name##_tiling::matmul(shared, input, matrix, tokens, partials, epilogue);                       \
    }

PACKED_KERNELS

// Ends a wide matmul whose blocks took one partial each. A block takes some tiles of a token.
extern "C" __global__ void add_partials(const float* partials, PackedMatrix matrix, EpilogueArgs epilogue) {
    launch_dependents();
    await_inputs();
    const TileRange<ADDED_TILES> range = {matrix, (int)blockIdx.y};
    const size_t width = matrix.halves * matrix.half_tiles() * TILE_ROWS;
    range.finish(TokensFrom{(int)blockIdx.x}, 1, epilogue, [&](int, int m, int row) {
        float total = 0.f;
#pragma unroll
        for (int each = 0; each < PARTIALS; each++) {
            total += partials[(each * gridDim.x + blockIdx.x) * width + range.tile(m) * TILE_ROWS + row];
        }
        return total;
    });
}
