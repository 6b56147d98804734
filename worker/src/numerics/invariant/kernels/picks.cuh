// The picks that a block of an expert's matmul takes.
//
// A pick is one of a token's ACTIVE experts. Picks are numbered token by token, the likeliest first.
#pragma once
#include "prefill_matmul.cuh"

constexpr int NONE = -1;

// Picks of one expert. A slot that is not taken, and the expert of an empty tile, are NONE.
struct Tile {
    int expert;
    int picks[TILE_TOKENS];
};

#if DTYPE != FLOAT32
// The pick and the input row of each slot in a block's matmul.
__shared__ int picks_at[TILE_TOKENS], inputs_at[TILE_TOKENS];

// In each of these, `picks_per_input` picks share a row of the input.
struct Picks {
    int own_expert;

    __device__ static void set(int slot, int pick, int picks_per_input) {
        picks_at[slot] = pick;
        inputs_at[slot] = max(pick, 0) / picks_per_input;
    }
    __device__ static void set_all(const Tile& tile, int picks_per_input) {
        if (threadIdx.x < TILE_TOKENS) set(threadIdx.x, tile.picks[threadIdx.x], picks_per_input);
        __syncthreads();
    }
    __device__ bool has(int slot) const { return picks_at[slot] != NONE; }
    __device__ int input_row(int slot) const { return inputs_at[slot]; }
    __device__ int result_row(int slot) const { return picks_at[slot]; }
    __device__ int expert() const { return own_expert; }
};

struct PicksFrom {
    int own_expert, first;

    __device__ int input_row(int slot) const { return inputs_at[first + slot]; }
    __device__ int result_row(int slot) const { return picks_at[first + slot]; }
    __device__ int expert() const { return own_expert; }
};

// No kernel starts beside a layer's first expert matmul before that has the routes. So the second one
// `knows_routes`, and can load its weights while the first still runs.
__device__ inline void await_routes(bool knows_routes) {
    if (!knows_routes) await_inputs();
}

static_assert(BATCH_ROWS <= TILE_TOKENS, "every token may pick the same expert");

// For a decode step of any size. Each expert has a row of blocks, or each pick if those are fewer,
// and then an expert's first pick does the work. Few tokens share an expert, so a block gathers the
// expert's picks into neighbouring slots, and calls `multiply(expert, slots, count)` for each TOKENS
// of them, which is rarely more than once.
template <int TOKENS, class Multiply>
__device__ inline void for_own_picks(const int* experts, int picks, int picks_per_input, bool knows_routes,
                                     Multiply multiply) {
    __shared__ int taken;
    if (threadIdx.x == 0) taken = 0;
    __syncthreads();
    await_routes(knows_routes);
    launch_dependents();
    const bool by_pick = picks < EXPERTS;
    const int expert = by_pick ? __ldcg(experts + blockIdx.y) : blockIdx.y;
    bool has_earlier_pick = false;
    for (int pick = threadIdx.x; pick < picks; pick += blockDim.x) {
        if (__ldcg(experts + pick) != expert) continue;
        Picks::set(atomicAdd(&taken, 1), pick, picks_per_input);
        has_earlier_pick |= pick < (int)blockIdx.y;
    }
    if (__syncthreads_or(by_pick && has_earlier_pick)) return;
    for (int first = 0; first < taken; first += TOKENS) {
        multiply(expert, PicksFrom{expert, first}, min(taken - first, TOKENS));
        __syncthreads();
    }
}
#endif
