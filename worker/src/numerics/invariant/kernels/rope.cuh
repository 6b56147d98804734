// The head norms and RoPE of one token, and the cache write, with a warp to a head.
#pragma once
#include "fp8_cache.cuh"
#include "norm.cuh"

struct RopeArgs {
    const Value* query_scale;
    const Value* key_scale;
    // [3, ROTARY_PAIRS]: radians per position, the same for long RoPE, and the axes.
    const float* frequencies;
    // This and `max_frequency` are those of `KeyBias`, if there is one.
    const Value* bias;
    float mscale;
    float epsilon;
    float max_frequency;
};

// RoPE rotates ROTARY_PAIRS pairs, each of a dimension and the one that many further on. The rest
// of a head is paired in the same way, and is left unchanged.
struct TokenRope {
    static constexpr int HALF = (HEAD_DIM + 1) / 2;
    static constexpr int PAIRS = (HALF + 31) / 32;

    // A lane's part of a head.
    struct Head {
        float values[PAIRS][2];
    };

    const HeadLayout& heads;
    const RopeArgs& args;
    Cached* page;
    int slot;
    Head query_scales, key_scales;
    float cosines[PAIRS], sines[PAIRS];
    float query_factor = 1.f;

    // It reads nothing that a kernel writes, so it need not wait for the one before.
    __device__ TokenRope(const Batch& batch, const HeadLayout& heads, const RopeArgs& args, int token)
        : heads(heads), args(args) {
        const int position = batch.position(token);
        page = heads.pages(batch.sequence(token))[position / PAGE_TOKENS];
        slot = position % PAGE_TOKENS;
#ifdef QUERY_BETA
        query_factor = fmaf(QUERY_BETA, log1pf(position / QUERY_PERIOD), 1.f);
#endif
        each([&](int pair, int side, int dimension, bool exists) {
            auto factor = [&](const Value* scale) { return scale && exists ? norm_factor(widen(scale[dimension])) : 1.f; };
            query_scales.values[pair][side] = factor(args.query_scale);
            key_scales.values[pair][side] = factor(args.key_scale);
            if (side == 0 && turns(pair)) {
                sincosf(exists ? angle_of(batch, token, position, dimension) : 0.f, &sines[pair], &cosines[pair]);
            }
        });
    }

    __device__ static Head load(const Value* source) {
        Head head;
        each([&](int pair, int side, int dimension, bool exists) {
            head.values[pair][side] = exists ? widen(source[dimension]) : 0.f;
        });
        return head;
    }

    __device__ void store_query(const Head& head, Value* target) const {
        Head query = rotated(head, args.query_scale, query_scales);
        each([&](int pair, int side, int, bool) { query.values[pair][side] *= query_factor; });
        store(query, target);
    }

    // `kv_head` counts the keys' heads and then the values'.
    __device__ void store_in_cache(Head head, int kv_head) const {
        const bool is_key = kv_head < heads.kv_count;
        if (is_key) head = rotated(head, args.key_scale, key_scales);
        if (VALUE_NORM && !is_key) {
            const float factor = inverse_rms(head);
            each([&](int pair, int side, int, bool) { head.values[pair][side] *= factor; });
        }
        Cached* cached = page + heads.keys_at(kv_head);
#if FP8_CACHE
        u32 largest = 0;
        each([&](int pair, int side, int dimension, bool exists) {
            float& value = head.values[pair][side];
            if (!exists) value = 0.f;
            if (exists && args.bias && is_key && (!turns(pair) || args.frequencies[index_of(pair)] <= args.max_frequency)) {
                value -= (turns(pair) ? args.mscale : 1.f) * widen(args.bias[(heads.count + kv_head) * HEAD_DIM + dimension]);
            }
            largest = max(largest, __float_as_uint(value) & 0x7fffffff);
        });
        const u32 exponent = exponent_for(__reduce_max_sync(ALL_LANES, largest));
        each([&](int pair, int side, int dimension, bool exists) {
            if (exists) cached[code_index(slot, dimension)] = encode(head.values[pair][side], exponent);
        });
        if (threadIdx.x % 32 == 0) cached[HEAD_CODES + slot] = exponent;
#else
        store(head, cached + slot * HEAD_DIM);
#endif
    }

  private:
    // Which of a head's pairs a lane's is.
    __device__ static int index_of(int pair) { return pair * 32 + threadIdx.x % 32; }
    __device__ static bool is_rotary(int pair) { return ROTARY_PAIRS == HALF || index_of(pair) < ROTARY_PAIRS; }
    __device__ bool turns(int pair) const { return args.frequencies && is_rotary(pair); }

    template <class Body>
    __device__ static void each(Body body) {
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            const int pair = i / 2, side = i % 2;
            const int dimension = index_of(pair) + (is_rotary(pair) ? side * ROTARY_PAIRS : side ? HALF : ROTARY_PAIRS);
            body(pair, side, dimension, index_of(pair) < HALF && dimension < HEAD_DIM);
        }
    }

    __device__ float angle_of(const Batch& batch, int token, int position, int index) const {
        if (ROPE_AXES) position = batch.rope_position_of(token, (int)args.frequencies[2 * ROTARY_PAIRS + index]);
        return position * args.frequencies[LONG_ROPE && batch.sequence(token).uses_long_rope ? ROTARY_PAIRS + index : index];
    }

    __device__ float inverse_rms(const Head& head) const {
        float squares = 0.f;
        each([&](int pair, int side, int, bool) { squares = fmaf(head.values[pair][side], head.values[pair][side], squares); });
        return rsqrtf(warp_sum(squares) / HEAD_DIM + args.epsilon);
    }

    __device__ Head rotated(Head head, bool has_norm, const Head& scales) const {
        const float factor = has_norm ? inverse_rms(head) : 1.f;
        each([&](int pair, int side, int, bool) { head.values[pair][side] *= factor * scales.values[pair][side]; });
        Head result = head;
        each([&](int pair, int side, int, bool) {
            const float own = head.values[pair][side], other = side == 0 ? -head.values[pair][1] : head.values[pair][0];
            if (turns(pair)) result.values[pair][side] = args.mscale * fmaf(own, cosines[pair], other * sines[pair]);
        });
        return result;
    }

    __device__ static void store(const Head& head, Value* target) {
        each([&](int pair, int side, int dimension, bool exists) {
            if (exists) target[dimension] = narrow(head.values[pair][side]);
        });
    }
};

// A gate's sigmoid scales what attention has rounded.
__device__ inline Value gated(Value attended, const HeadLayout& heads, const Value* qkv, int token, int column) {
    const Value* gates = qkv + (size_t)token * heads.qkv_width() + heads.first_gate();
    return narrow(widen(attended) * sigmoid(widen(gates[column])));
}
