// Mixture of experts: routing, the experts' matmuls and their weighted sum.
//
// The matmuls are the dense ones, on the picks that share an expert, and since no sum there reads
// another row, a pick's result depends neither on the other picks nor on its slot.
#include "expert_places.cuh"
#include "matmul.cuh"
#include "route.cuh"
#include "tiled_matmul.cuh"

// One warp per token.
extern "C" __global__ void route(Batch batch, Routes routes, int tokens) {
    launch_dependents();
    await_inputs();
    const int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (token >= tokens) return;
    Route route(routes, token, batch.is_padding(token));
    route.store_experts(routes.experts, token);
    route.store_weights(routes, token);
}

// One block sorts the picks into tiles, of which there must be enough for any routes.
extern "C" __global__ void __launch_bounds__(1024)
sort_picks(const int* experts, int picks, Tile* tiles, int tile_count) {
    await_inputs();
    // First how many picks each expert has, and then its next free slot.
    __shared__ int slots[EXPERTS];
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) slots[expert] = 0;
    for (int i = threadIdx.x; i < tile_count * (1 + TILE_TOKENS); i += blockDim.x) ((int*)tiles)[i] = NONE;
    __syncthreads();
    for (int pick = threadIdx.x; pick < picks; pick += blockDim.x) atomicAdd(&slots[experts[pick]], 1);
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int expert = 0, next = 0; expert < EXPERTS; expert++) {
            const int count = slots[expert];
            slots[expert] = next;
            next += (count + TILE_TOKENS - 1) / TILE_TOKENS * TILE_TOKENS;
        }
    }
    __syncthreads();
    for (int pick = threadIdx.x; pick < picks; pick += blockDim.x) {
        const int expert = experts[pick], slot = atomicAdd(&slots[expert], 1);
        tiles[slot / TILE_TOKENS].picks[slot % TILE_TOKENS] = pick;
        if (slot % TILE_TOKENS == 0) tiles[slot / TILE_TOKENS].expert = expert;
    }
}

// Every expert's `[rows, depth]`, and the input, in which `picks_per_input` picks share a row.
struct ExpertOperands {
    const Value* input;
    const Value* matrices;
    ExpertPlaces places;
    int rows;
    int depth;
    int picks_per_input;
    int knows_routes;

    __device__ const Value* matrix(int expert) const { return places.find(matrices, expert, (size_t)rows * depth); }
};

#if DTYPE != FLOAT32
// For up to 8 tokens, and no more picks than threads. Each pick has a row of blocks. The first pick of
// an expert does the work of all its picks, with each in its token's slot, so the expert is read once.
//
// If it is given logits, each block routes the tokens for itself, which is quicker than waiting for
// `route`. The first one also stores the routes.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 2)
expert_decode_matmul_8(ExpertOperands operands, Batch batch, Routes routes, EpilogueArgs epilogue, Schedule schedule) {
    __shared__ int experts[SLOTS * ACTIVE];
    const int tokens = gridDim.y / ACTIVE, token = threadIdx.x / 32, pick = threadIdx.x;
    const bool is_routing = routes.logits && token < tokens, is_padding = is_routing && batch.is_padding(token);
    await_routes(operands.knows_routes);
    if (is_routing) {
        Route route(routes, token, is_padding);
        route.store_experts(experts, token);
        if (blockIdx.x + blockIdx.y == 0) {
            route.store_experts(routes.experts, token);
            route.store_weights(routes, token);
            __threadfence();
        }
    }
    if (!routes.logits && pick < gridDim.y) experts[pick] = __ldcg(routes.experts + pick);
    if (pick < SLOTS) Picks::set(pick, NONE, 1);
    __syncthreads();
    launch_dependents();
    const int expert = experts[blockIdx.y];
    const bool is_its_pick = pick < gridDim.y && experts[pick] == expert;
    if (is_its_pick) Picks::set(pick / ACTIVE, pick, operands.picks_per_input);
    if (__syncthreads_or(is_its_pick && pick < (int)blockIdx.y)) return;
    matmul(operands.matrix(expert), Picks{expert}, tokens, operands.depth, schedule, epilogue, [&](Value*) {
        if (operands.knows_routes) await_inputs();
        return operands.input;
    });
}

using ExpertTiling = Tiling<EXPERT_TILING>;

extern "C" __global__ void __launch_bounds__(ExpertTiling::THREADS, ExpertTiling::BLOCKS_PER_SM)
expert_tiled_matmul(ExpertOperands operands, const int* experts, int picks, EpilogueArgs epilogue) {
    for_own_picks<ExpertTiling::TOKENS>(experts, picks, operands.picks_per_input, operands.knows_routes, [&](int expert, auto slots, int count) {
        tiled_matmul<ExpertTiling>(operands.input, operands.matrix(expert), slots, count, operands.depth, blockIdx.x, epilogue);
    });
}

// An expert's tiles are neighbours, so they run together and share its weights in the L2 cache.
extern "C" __global__ void __launch_bounds__(128)
expert_prefill_matmul(ExpertOperands operands, const Tile* tiles, Value* sums, int width) {
    await_inputs();
    const Tile& tile = tiles[blockIdx.x];
    if (tile.expert == NONE) return;
    Picks::set_all(tile, operands.picks_per_input);
    tile_matmul(operands.input, operands.matrix(tile.expert), Picks{}, sums, width, operands.rows, operands.depth);
}
#endif

// For float32, and for depths that tensor cores cannot load. A warp takes an output of a tile's
// picks in turn, so its rows of the matrix stay in the cache.
extern "C" __global__ void expert_fallback_matmul(ExpertOperands operands, const Tile* tiles, EpilogueArgs epilogue) {
    await_inputs();
    const Tile& tile = tiles[blockIdx.x];
    const int lane = threadIdx.x % 32, output = (blockIdx.y * blockDim.x + threadIdx.x) / 32;
    if (tile.expert == NONE || output >= epilogue.outputs) return;
    const Value* upper = operands.matrix(tile.expert) + (size_t)output * operands.depth;
    const Value* lower = upper + (size_t)epilogue.outputs * operands.depth;
    for (int slot = 0; slot < TILE_TOKENS && tile.picks[slot] != NONE; slot++) {
        const int pick = tile.picks[slot];
        const Value* input = operands.input + (size_t)(pick / operands.picks_per_input) * operands.depth;
        float first = 0.f, second = 0.f;
        for (int column = lane; column < operands.depth; column += 32) {
            first = fmaf(widen(upper[column]), widen(input[column]), first);
            if (epilogue.is_paired()) second = fmaf(widen(lower[column]), widen(input[column]), second);
        }
        first = warp_sum(first), second = warp_sum(second);
        if (lane == 0) apply_epilogue<1>(epilogue, tile.expert, pick, output, {first}, {second});
    }
}

// A thread adds one column of a token's picks in order, and then of the shared expert.
extern "C" __global__ void
combine_experts(const Value* picks, const Value* shared, const float* weights, EpilogueArgs epilogue) {
    launch_dependents();
    await_inputs();
    const int token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= epilogue.outputs) return;
    float sum = 0.f;
#pragma unroll
    for (int rank = 0; rank < WEIGHTS; rank++) {
        const Value* term = rank < ACTIVE ? picks + (size_t)(token * ACTIVE + rank) * epilogue.outputs
                                          : shared + (size_t)token * epilogue.outputs;
        sum = fmaf(weights[token * WEIGHTS + rank], widen(term[column]), sum);
    }
    apply_epilogue<1>(epilogue, 0, token, column, {sum}, {0.f});
}
