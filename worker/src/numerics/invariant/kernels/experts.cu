// Mixture of experts: routing, the experts' matmuls and their weighted sum.
//
// The matmuls are the dense ones, on the picks that share an expert, and since no sum there reads
// another row, a pick's result depends neither on the other picks nor on its slot.
#include "matmul.cuh"
#include "picks.cuh"
#include "sequence.cuh"
#include "tiled_matmul.cuh"

constexpr int PER_LANE = (EXPERTS + 31) / 32;
// A token's weights are its picks', and then the shared expert's.
constexpr int WEIGHTS = ACTIVE + SHARED_EXPERT;

// A sort key that grows with the value, NaN included, and is never 0.
__device__ inline u32 ordered(float value) {
    const u32 bits = __float_as_uint(value);
    return max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u);
}

// One warp per token. Of experts that tie, the first is taken. Whatever the logits, a token's
// experts exist and differ.
extern "C" __global__ void route(Batch batch, const Value* logits, int tokens, int* experts, float* weights) {
    launch_dependents();
    await_inputs();
    const int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (token >= tokens) return;
    // Padding takes the first token's experts, so that no more weights are read for it.
    logits += (size_t)(batch.is_padding(token) ? 0 : token) * (EXPERTS + SHARED_EXPERT);

    float scores[PER_LANE], largest = -INFINITE;
    u32 keys[PER_LANE];
    int ranks[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        const bool exists = i * 32 + lane < EXPERTS;
        scores[i] = exists ? widen(logits[i * 32 + lane]) : -INFINITE;
        keys[i] = exists ? ordered(scores[i]) : 0;
        ranks[i] = NONE;
        largest = fmaxf(largest, scores[i]);
    }
    for (int distance = 16; distance > 0; distance /= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    }
    for (int rank = 0; rank < ACTIVE; rank++) {
        u32 key = 0, expert = EXPERTS;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (ranks[i] == NONE && keys[i] > key) key = keys[i], expert = i * 32 + lane;
        }
        const bool leads = key == __reduce_max_sync(ALL_LANES, key);
        const u32 chosen = __reduce_min_sync(ALL_LANES, leads ? expert : (u32)EXPERTS);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (i * 32 + lane == chosen) ranks[i] = rank;
        }
    }

    float total = 0.f;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        scores[i] = expf(scores[i] - largest);
        if (!RENORMALIZES || ranks[i] != NONE) total += scores[i];
    }
    total = warp_sum(total);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        if (ranks[i] == NONE) continue;
        experts[token * ACTIVE + ranks[i]] = i * 32 + lane;
        weights[token * WEIGHTS + ranks[i]] = scores[i] / total;
    }
    if (SHARED_EXPERT && lane == 0) weights[token * WEIGHTS + ACTIVE] = sigmoid(widen(logits[EXPERTS]));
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
    int rows;
    int depth;
    int picks_per_input;

    __device__ const Value* matrix(int expert) const { return matrices + (size_t)expert * rows * depth; }
};

#if DTYPE != FLOAT32
// For up to 8 tokens, each pick has a row of blocks. The first pick of an expert does the work of
// all its picks, with each in its token's slot, so the expert is read once.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 2)
expert_decode_matmul_8(ExpertOperands operands, const int* experts, EpilogueArgs epilogue) {
    launch_dependents();
    await_inputs();
    const int expert = experts[blockIdx.y], tokens = gridDim.y / ACTIVE, token = threadIdx.x;
    int pick = NONE;
    if (token < tokens) {
#pragma unroll
        for (int rank = 0; rank < ACTIVE; rank++) {
            if (experts[token * ACTIVE + rank] == expert) pick = token * ACTIVE + rank;
        }
    }
    if (token < SLOTS) Picks::set(token, pick, operands.picks_per_input);
    if (__syncthreads_or(pick != NONE && pick < (int)blockIdx.y)) return;
    matmul(operands.input, operands.matrix(expert), Picks{}, SLOTS, operands.depth, epilogue);
}

using ExpertTiling = Tiling<EXPERT_TILING>;

extern "C" __global__ void __launch_bounds__(ExpertTiling::THREADS, ExpertTiling::BLOCKS_PER_SM)
expert_tiled_matmul(ExpertOperands operands, const int* experts, int picks, EpilogueArgs epilogue) {
    for_own_picks<ExpertTiling::TOKENS>(experts, picks, operands.picks_per_input, [&](int expert, auto slots, int count) {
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
        if (lane == 0) apply_epilogue<1>(epilogue, pick, output, {first}, {second});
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
    apply_epilogue<1>(epilogue, token, column, {sum}, {0.f});
}
