// Attention of a warp's queries to pages in shared memory, on tensor cores.
#pragma once
#include "page_tiles.cuh"

constexpr float LOG2_E = 1.44269504f;

#if HEAD_PARTS
// A running softmax, in powers of two, of a warp's 16 queries. Lane 4g + t has queries g and g + 8.
struct Queries {
    const Value* rows[2];
    // Those of one part of the head.
    u32 fragments[SLICES][4];
    int positions[2];
    int lookaheads[2];
    float largest[2];
    // This lane's part of the sum of weights, until `join_totals`.
    float totals[2];
    float sums[2 * SLICES][4];

    __device__ Queries(const Value* upper, const Value* lower, int upper_position, int lower_position)
        : rows{upper, lower}, positions{upper_position, lower_position}, lookaheads{}, largest{-INFINITE, -INFINITE},
          totals{}, sums{} {
        if (HEAD_PARTS == 1) load(0);
    }

    __device__ void load(int part) {
#pragma unroll
        for (int i = 0; i < 4 * SLICES; i++) {
            const int dimension = part * PART_DIM + i / 2 * 8 + threadIdx.x % 4 * 2;
            fragments[i / 4][i % 4] = *(const u32*)(rows[i % 2] + dimension);
        }
    }

    template <int KEYS>
    __device__ void score(float (&scores)[KEYS / 8][4], const Value* keys) const {
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
#pragma unroll
            for (int key = 0; key < KEYS; key += 16) {
                u32 b[4];
                load_b_from_columns(b, keys + key * PITCH + slice * 16, PITCH);
                mma(scores[key / 8], fragments[slice], b[0], b[1]);
                mma(scores[key / 8 + 1], fragments[slice], b[2], b[3]);
            }
        }
    }

    template <int KEYS>
    __device__ void mask(float (&scores)[KEYS / 8][4], int first_key, const HeadLayout& heads) const {
        // Of a long prompt's pages, nearly all are wholly visible.
        const bool sees_all = positions[0] - first_key >= KEYS - 1 && positions[1] - first_key < heads.window;
        if (KEYS == PAGE_TOKENS && __all_sync(ALL_LANES, sees_all)) return;
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
            const int key = first_key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
            const int row = i / 2 % 2, ahead = WHOLE_PICTURES ? lookaheads[row] : 0;
            if ((u32)(positions[row] + ahead - key) >= (u32)heads.window + ahead) scores[i / 4][i % 4] = -INFINITE;
        }
    }

    // Turns scores into weights, and scales what has been summed so far to match.
    template <int KEYS>
    __device__ void update_softmax(float (&scores)[KEYS / 8][4], float scale) {
        float rescales[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float top = largest[row];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * row + i % 2];
                score *= scale * LOG2_E;
                top = fmaxf(top, score);
            }
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            const float base = top == -INFINITE ? 0.f : top;
            rescales[row] = power_of_two(largest[row] - base);
            largest[row] = top;
            totals[row] *= rescales[row];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * row + i % 2];
                score = power_of_two(score - base);
                totals[row] += score;
            }
        }
        // A long prompt's later pages seldom hold a new maximum.
        if (KEYS == PAGE_TOKENS && __all_sync(ALL_LANES, rescales[0] == 1.f && rescales[1] == 1.f)) return;
#pragma unroll
        for (int i = 0; i < 8 * SLICES; i++) sums[i / 4][i % 4] *= rescales[i / 2 % 2];
    }

    template <int KEYS>
    __device__ void add(const float (&weights)[KEYS / 8][4], const Value* values) {
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
            const auto &left = weights[key / 8], &right = weights[key / 8 + 1];
            const u32 a[4] = {narrow_pair(left[0], left[1]), narrow_pair(left[2], left[3]),
                              narrow_pair(right[0], right[1]), narrow_pair(right[2], right[3])};
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) {
                u32 b[4];
                load_b_from_rows(b, values + key * PITCH + slice * 16, PITCH);
                mma(sums[2 * slice], a, b[0], b[1]);
                mma(sums[2 * slice + 1], a, b[2], b[3]);
            }
        }
    }

    __device__ void join_totals() {
        for (float& total : totals) {
            total += __shfl_xor_sync(ALL_LANES, total, 1);
            total += __shfl_xor_sync(ALL_LANES, total, 2);
        }
    }

    // What a head's sink adds to the sum of weights that are relative to `largest`.
    __device__ static float sink_weight(float sink, float largest) { return SINKS ? power_of_two(sink * LOG2_E - largest) : 0.f; }

    __device__ static float power_of_two(float exponent) {
        float power;
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
        return power;
    }
};

// The warp attends to KEYS keys of each page, from `offset` on. `inspect(page, values)` sees their
// values first.
template <int KEYS, class Inspect>
__device__ inline void attend(Queries& queries, Pages& pages, int offset, Inspect inspect) {
    for (int page = pages.first; page <= pages.last; page += pages.step) {
        float scores[KEYS / 8][4] = {};
#pragma unroll
        for (int part = 0; part < HEAD_PARTS; part++) {
            if (HEAD_PARTS > 1) queries.load(part);
            queries.score<KEYS>(scores, pages.acquire(part, page) + offset * PITCH);
            pages.release(part, page);
        }
        queries.mask<KEYS>(scores, page * PAGE_TOKENS + offset, pages.heads);
        queries.update_softmax<KEYS>(scores, pages.heads.scale);
        Value* values = pages.acquire(VALUE_TILE, page) + offset * PITCH;
        inspect(page, values);
        queries.add<KEYS>(scores, values);
        pages.release(VALUE_TILE, page);
    }
    queries.join_totals();
}
#endif
