// Chooses a token's experts, with one warp.
#pragma once
#include "picks.cuh"
#include "sequence.cuh"

// A token's weights are its picks', and then the shared expert's.
constexpr int WEIGHTS = ACTIVE + SHARED_EXPERT;

// The router's logits, and where each token's experts and weights go.
struct Routes {
    const Value* logits;
    int* experts;
    float* weights;
};

// Of experts that tie, the first is taken. Whatever the logits, a token's experts exist and differ.
struct Route {
    static constexpr int PER_LANE = (EXPERTS + 31) / 32;

    const Value* logits;
    // Of each of the lane's experts, the logit and the place among the picks.
    float scores[PER_LANE];
    int ranks[PER_LANE];

    // Padding takes the first token's experts, so that no more weights are read for it.
    __device__ Route(const Routes& routes, int token, bool is_padding)
        : logits(routes.logits + (size_t)(is_padding ? 0 : token) * (EXPERTS + SHARED_EXPERT)) {
        u32 keys[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            scores[i] = expert(i) < EXPERTS ? widen(logits[expert(i)]) : -INFINITE;
            keys[i] = expert(i) < EXPERTS ? ordered(scores[i]) : 0;
            ranks[i] = NONE;
        }
        for (int rank = 0; rank < ACTIVE; rank++) {
            u32 key = 0, best = EXPERTS;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) {
                if (ranks[i] == NONE && keys[i] > key) key = keys[i], best = expert(i);
            }
            const bool leads = key == __reduce_max_sync(ALL_LANES, key);
            const u32 chosen = __reduce_min_sync(ALL_LANES, leads ? best : (u32)EXPERTS);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) {
                if (expert(i) == chosen) ranks[i] = rank;
            }
        }
    }

    __device__ void store_experts(int* experts, int token) const {
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (ranks[i] != NONE) experts[token * ACTIVE + ranks[i]] = expert(i);
        }
    }

    __device__ void store_weights(float* weights, int token) {
        float largest = -INFINITE, total = 0.f;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) largest = fmaxf(largest, scores[i]);
        largest = warp_max(largest);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            scores[i] = expf(scores[i] - largest);
            if (!RENORMALIZES || ranks[i] != NONE) total += scores[i];
        }
        total = warp_sum(total);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (ranks[i] != NONE) weights[token * WEIGHTS + ranks[i]] = scores[i] / total;
        }
        if (SHARED_EXPERT && threadIdx.x % 32 == 0) weights[token * WEIGHTS + ACTIVE] = sigmoid(widen(logits[EXPERTS]));
    }

  private:
    __device__ static int expert(int i) { return i * 32 + threadIdx.x % 32; }

    // A sort key that grows with the value, NaN included, and is never 0.
    __device__ static u32 ordered(float value) {
        const u32 bits = __float_as_uint(value);
        return max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u);
    }
};
