// The experts' matmuls with packed matrices. They are the dense ones, as in `experts.cu`.
#include "packed_narrow.cuh"
#include "packed_prefill.cuh"
#include "picks.cuh"

#define NARROW(name, SHARED_BYTES, BLOCKS_PER_SM, ...)                                                           \
    using name##_tiling = Narrow<__VA_ARGS__>;                                                                   \
    extern "C" __global__ void __launch_bounds__(name##_tiling::THREADS, BLOCKS_PER_SM)                          \
    name(const Value* input, PackedMatrix matrices, int picks_per_input, const int* experts, int picks,          \
         int knows_routes, EpilogueArgs epilogue) {                                                              \
        auto& shared = shared_memory<name##_tiling, SHARED_BYTES>();                                             \
        for_own_picks<name##_tiling::TOKENS>(experts, picks, picks_per_input, knows_routes,                     \
                                             [&](int expert, auto slots, int count) {                            \
            name##_tiling::matmul(shared, input, matrices.of_expert(expert), slots, count, blockIdx.x, epilogue); \
        });                                                                                                      \
    }

PACKED_EXPERT_KERNELS

extern "C" __global__ void __launch_bounds__(128)
packed_expert_prefill_matmul(const Value* input, PackedMatrix matrices, int picks_per_input, const Tile* tiles,
                             Value* sums, int width) {
    await_inputs();
    const Tile& tile = tiles[blockIdx.x];
    if (tile.expert == NONE) return;
    Picks::set_all(tile, picks_per_input);
    packed_tile_matmul(input, matrices.of_expert(tile.expert), Picks{}, sums, width);
}
