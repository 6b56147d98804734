// Chooses a token's experts, with one warp.
#pragma once
#include "picks.cuh"
#include "sequence.cuh"

// A token's weights are its picks', and then the shared expert's.
constexpr int WEIGHTS = ACTIVE + SHARED_EXPERT;

// The router's logits and vectors, and where each token's experts and weights go.
struct Routes {
    const Value* logits;
    const float* choice_bias;
    const Value* expert_scales;
    int* experts;
    float* weights;
};

// Of experts that tie, the first is taken. Whatever the logits, a token's experts exist and differ.
struct Route {
    static constexpr int PER_LANE = (EXPERTS + 31) / 32;
    static constexpr bool HAS_GROUPS = ACTIVE_GROUPS < EXPERT_GROUPS;

    const Value* logits;
    // Of each of the lane's experts, the logit and the place among the picks.
    float scores[PER_LANE];
    int ranks[PER_LANE];

    // Padding takes the first token's experts, so that no more weights are read for it.
    __device__ Route(const Routes& routes, int token, bool is_padding)
        : logits(routes.logits + (size_t)(is_padding ? 0 : token) * (EXPERTS + SHARED_GATE)) {
        float choices[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            choices[i] = scores[i] = exists(i) ? widen(logits[expert(i)]) * LOGIT_FACTOR : -INFINITE;
            ranks[i] = NONE;
        }
        // Otherwise the logits have the same order, and fewer ties.
        if (CHOICE_BIAS || HAS_GROUPS) {
            const float total = to_scores(choices, false);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) {
                choices[i] = choices[i] / total + (CHOICE_BIAS && exists(i) ? routes.choice_bias[expert(i)] : 0.f);
            }
        }
        if (HAS_GROUPS) keep_best_groups(choices);
        u32 keys[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) keys[i] = exists(i) ? ordered(choices[i]) : 0;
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

    __device__ void store_weights(const Routes& routes, int token) {
        float* weights = routes.weights + token * WEIGHTS;
        const float total = to_scores(scores, RENORMALIZES);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (ranks[i] == NONE) continue;
            const float scale = EXPERT_SCALES ? widen(routes.expert_scales[expert(i)]) : 1.f;
            weights[ranks[i]] = scores[i] / total * WEIGHT_FACTOR * scale;
        }
        if (SHARED_EXPERT && threadIdx.x % 32 == 0) weights[ACTIVE] = SHARED_GATE ? sigmoid(widen(logits[EXPERTS])) : 1.f;
    }

  private:
    __device__ static int expert(int i) { return i * 32 + threadIdx.x % 32; }
    __device__ static bool exists(int i) { return expert(i) < EXPERTS; }

    // Turns logits into scores, and gives what they must be divided by.
    __device__ float to_scores(float (&values)[PER_LANE], bool picks_add_up_to_1) const {
        float largest = -INFINITE, total = 0.f;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) largest = fmaxf(largest, values[i]);
        if (!SIGMOID_SCORES) largest = warp_max(largest);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            values[i] = SIGMOID_SCORES ? sigmoid(values[i]) : expf(values[i] - largest);
            if (!picks_add_up_to_1 || ranks[i] != NONE) total += values[i];
        }
        // Sigmoids may all be 0.
        return SIGMOID_SCORES && !picks_add_up_to_1 ? 1.f : warp_sum(total) + 1e-20f;
    }

    // A group's worth is the sum of its best two.
    __device__ static void keep_best_groups(float (&choices)[PER_LANE]) {
        constexpr int SIZE = EXPERTS / EXPERT_GROUPS;
        u32 worths[EXPERT_GROUPS];
#pragma unroll
        for (int group = 0; group < EXPERT_GROUPS; group++) {
            float best = -INFINITE, second = -INFINITE;
            auto take = [&](float value) { second = fmaxf(second, fminf(best, value)), best = fmaxf(best, value); };
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) take(expert(i) / SIZE == group ? choices[i] : -INFINITE);
            for (int distance = 16; distance > 0; distance /= 2) {
                const float others[] = {__shfl_xor_sync(ALL_LANES, best, distance), __shfl_xor_sync(ALL_LANES, second, distance)};
                take(others[0]), take(others[1]);
            }
            worths[group] = ordered(best + second);
        }
#pragma unroll
        for (int group = 0; group < EXPERT_GROUPS; group++) {
            int better = 0;
#pragma unroll
            for (int other = 0; other < EXPERT_GROUPS; other++) {
                better += worths[other] > worths[group] || (worths[other] == worths[group] && other < group);
            }
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) {
                if (better >= ACTIVE_GROUPS && expert(i) / SIZE == group) choices[i] = -INFINITE;
            }
        }
    }

    // A sort key that grows with the value, NaN included, and is never 0.
    __device__ static u32 ordered(float value) {
        const u32 bits = __float_as_uint(value);
        return max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u);
    }
};
