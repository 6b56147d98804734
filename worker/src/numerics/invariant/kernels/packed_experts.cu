// The experts' matmuls with packed matrices. They are the dense ones, as in `experts.cu`.
#include "expert_places.cuh"
#include "packed_narrow.cuh"
#include "packed_prefill.cuh"
#include "picks.cuh"

__device__ inline PackedMatrix matrix_of(int expert, const PackedMatrix& all, const ExpertPlaces& places) {
    PackedMatrix own = all.of_expert(expert);
    own.bytes = places.find(all.bytes, expert, all.of_expert(1).bytes - all.bytes);
    return own;
}

#define NARROW(name, SHARED_BYTES, BLOCKS_PER_SM, ...)                                                           \
    using name##_tiling = Narrow<__VA_ARGS__>;                                                                   \
    extern "C" __global__ void __launch_bounds__(name##_tiling::THREADS, BLOCKS_PER_SM)                          \
    name(const Value* input, PackedMatrix matrices, ExpertPlaces places, int picks_per_input,                    \
         const int* experts, int picks, int knows_routes, EpilogueArgs epilogue) {                               \
        auto& shared = shared_memory<name##_tiling, SHARED_BYTES>();                                             \
        for_own_picks<name##_tiling::TOKENS>(experts, picks, picks_per_input, knows_routes,                     \
                                             [&](int expert, auto slots, int count) {                            \
            const PackedMatrix matrix = matrix_of(expert, matrices, places);                                     \
            name##_tiling::matmul(shared, input, matrix, slots, count, blockIdx.x, epilogue);                    \
        });                                                                                                      \
    }

PACKED_EXPERT_KERNELS

extern "C" __global__ void __launch_bounds__(128)
packed_expert_prefill_matmul(const Value* input, PackedMatrix matrices, ExpertPlaces places, int picks_per_input,
                             const Tile* tiles, Value* sums, int width) {
    await_inputs();
    const Tile& tile = tiles[blockIdx.x];
    if (tile.expert == NONE) return;
    Picks::set_all(tile, picks_per_input);
    packed_tile_matmul(input, matrix_of(tile.expert, matrices, places), Picks{}, sums, width);
}
