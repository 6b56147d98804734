// The per-token kernels: embedding, norms, RoPE with the cache write, and gates.
#include "fp8_cache.cuh"

// One block per token. Without a `table`, `hidden` holds the tokens' rows of it already.
extern "C" __global__ void embed(Batch batch, const Value* table, const Value* positions, Value* hidden) {
    launch_dependents();
    await_inputs();
    const int token = blockIdx.x, position = batch.position(token);
    const Value* row = table ? table + batch.token_id(token) * HIDDEN : hidden + (size_t)token * HIDDEN;
#pragma unroll 4
    for (int column = threadIdx.x; column < HIDDEN; column += blockDim.x) {
        float value = widen(row[column]);
#ifdef EMBEDDING_SCALE
        value *= widen(narrow(EMBEDDING_SCALE));
#endif
        if (positions) value += widen(positions[(size_t)position * HIDDEN + column]);
        hidden[(size_t)token * HIDDEN + column] = narrow(value);
    }
}

__device__ inline float norm_factor(float weight) { return NORM_FROM_ONE ? 1.f + weight : weight; }

constexpr int PACKED = HIDDEN % 8 == 0 ? 16 / sizeof(Value) : 1;
constexpr int PACKS = (HIDDEN / PACKED + NORM_THREADS - 1) / NORM_THREADS;

// One block per token. With a bias it is a layer norm, and otherwise an RMS norm.
template <bool ADDS>
__device__ inline void normalize_row(const Value* input, const Value* scale, const Value* bias,
                                     const Value* residual, Value* output, float epsilon) {
    launch_dependents();
    auto each = [](auto body) {
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            const int column = (pack * NORM_THREADS + threadIdx.x) * PACKED;
            if (column < HIDDEN) body(pack, column);
        }
    };
    Pack<PACKED> scales[PACKS], values[PACKS];
    each([&](int pack, int column) { scales[pack] = Pack<PACKED>::at(scale + column); });
    await_inputs();
    const size_t row = (size_t)blockIdx.x * HIDDEN;
    each([&](int pack, int column) { values[pack] = Pack<PACKED>::at(input + row + column); });

    float mean = 0.f, squares = 0.f;
    if (bias) {
        each([&](int pack, int) {
            for (int i = 0; i < PACKED; i++) mean += values[pack][i];
        });
        mean = block_sum(mean) / HIDDEN;
    }
    each([&](int pack, int) {
        for (int i = 0; i < PACKED; i++) squares = fmaf(values[pack][i] - mean, values[pack][i] - mean, squares);
    });
    const float factor = rsqrtf(block_sum(squares) / HIDDEN + epsilon);
    each([&](int pack, int column) {
        Pack<PACKED> result;
        if (ADDS) result = Pack<PACKED>::at(residual + row + column);
        for (int i = 0; i < PACKED; i++) {
            const float shift = bias ? widen(bias[column + i]) : 0.f;
            const float value = fmaf((values[pack][i] - mean) * factor, norm_factor(scales[pack][i]), shift);
            result.values[i] = narrow(ADDS ? value + result[i] : value);
        }
        result.store(output + row + column);
    });
}

extern "C" __global__ void __launch_bounds__(NORM_THREADS)
normalize(const Value* input, const Value* scale, const Value* bias, Value* output, float epsilon) {
    normalize_row<false>(input, scale, bias, nullptr, output, epsilon);
}

#if RESULT_NORMS
extern "C" __global__ void __launch_bounds__(NORM_THREADS)
add_normalized(const Value* input, const Value* scale, const Value* bias, Value* output, float epsilon,
               const Value* residual) {
    normalize_row<true>(input, scale, bias, residual, output, epsilon);
}
#endif

// RoPE rotates ROTARY_PAIRS pairs, each of a dimension and the one that many further on. The rest
// of a head is paired in the same way, and is left unchanged.
constexpr int HALF = (HEAD_DIM + 1) / 2;
constexpr int PAIRS = (HALF + 31) / 32;

__device__ inline bool is_rotary(int pair) { return ROTARY_PAIRS == HALF || pair < ROTARY_PAIRS; }

__device__ inline int dimension_of(int pair, int side) {
    return is_rotary(pair) ? pair + side * ROTARY_PAIRS : pair + (side ? HALF : ROTARY_PAIRS);
}

// `frequencies` is [3, ROTARY_PAIRS]: radians per position, the same for long RoPE, and the axes.
__device__ inline float angle_of(const Batch& batch, int token, int position, const float* frequencies, int pair) {
    const int rope_position =
        ROPE_AXES ? batch.rope_position_of(token, (int)frequencies[2 * ROTARY_PAIRS + pair]) : position;
    return rope_position * frequencies[LONG_ROPE && batch.sequence(token).uses_long_rope ? ROTARY_PAIRS + pair : pair];
}

// One warp per head of a token. Queries stay in `qkv`, and keys and values go to the cache. `bias`
// and `max_frequency` are those of `KeyBias`, if there is one.
extern "C" __global__ void rope_and_cache(Batch batch, HeadLayout heads, Value* qkv, const Value* query_scale,
                                       const Value* key_scale, const float* frequencies,
                                       float mscale, float epsilon, const Value* bias, float max_frequency) {
    launch_dependents();
    const int token = blockIdx.x, lane = threadIdx.x % 32;
    const int head = (blockIdx.y * blockDim.x + threadIdx.x) / 32, kv_head = head - heads.count;
    if (kv_head >= 2 * heads.kv_count || batch.is_padding(token)) return;
    const bool is_value = kv_head >= heads.kv_count;
    const Value* scale = is_value ? nullptr : kv_head < 0 ? query_scale : key_scale;
    const int position = batch.position(token);
    Value* source = qkv + (size_t)token * heads.qkv_width() + head * HEAD_DIM;
    const int slot = position % PAGE_TOKENS;
    Cached* cached = nullptr;
    if (kv_head >= 0) cached = heads.pages(batch.sequence(token))[position / PAGE_TOKENS] + heads.keys_at(kv_head);
#if FP8_CACHE
    Value* target = source;
#else
    Value* target = kv_head < 0 ? source : cached + slot * HEAD_DIM;
#endif

    float scales[PAIRS][2], cosines[PAIRS], sines[PAIRS], values[PAIRS][2], squares = 0.f;
    auto each = [&](auto body) {
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            const int pair = i / 2 * 32 + lane, dimension = dimension_of(pair, i % 2);
            body(i / 2, i % 2, dimension, pair < HALF && dimension < HEAD_DIM);
        }
    };
    each([&](int pair, int side, int dimension, bool exists) {
        scales[pair][side] = scale && exists ? norm_factor(widen(scale[dimension])) : 1.f;
        if (side == 0 && frequencies && !is_value && is_rotary(pair * 32 + lane)) {
            const float angle = exists ? angle_of(batch, token, position, frequencies, dimension) : 0.f;
            sincosf(angle, &sines[pair], &cosines[pair]);
        }
    });
    await_inputs();

    each([&](int pair, int side, int dimension, bool exists) {
        values[pair][side] = exists ? widen(source[dimension]) : 0.f;
        squares = fmaf(values[pair][side], values[pair][side], squares);
    });
    const float factor = scale ? rsqrtf(warp_sum(squares) / HEAD_DIM + epsilon) : 1.f;
    each([&](int pair, int side, int, bool) { values[pair][side] *= factor * scales[pair][side]; });
    auto rotated = [&](int pair, int side) {
        float value = values[pair][side];
        if (frequencies && !is_value && is_rotary(pair * 32 + lane)) {
            const float other = side == 0 ? -values[pair][1] : values[pair][0];
            value = mscale * fmaf(value, cosines[pair], other * sines[pair]);
        }
        return value;
    };
#if FP8_CACHE
    if (kv_head >= 0) {
        float stored[PAIRS][2];
        u32 largest = 0;
        each([&](int pair, int side, int dimension, bool exists) {
            float value = exists ? rotated(pair, side) : 0.f;
            const bool turns = frequencies && is_rotary(pair * 32 + lane);
            if (exists && bias && !is_value && (!turns || frequencies[pair * 32 + lane] <= max_frequency)) {
                value -= (turns ? mscale : 1.f) * widen(bias[head * HEAD_DIM + dimension]);
            }
            stored[pair][side] = value;
            largest = max(largest, __float_as_uint(value) & 0x7fffffff);
        });
        const u32 exponent = exponent_for(__reduce_max_sync(ALL_LANES, largest));
        each([&](int pair, int side, int dimension, bool exists) {
            if (exists) cached[code_index(slot, dimension)] = encode(stored[pair][side], exponent);
        });
        if (lane == 0) cached[HEAD_CODES + slot] = exponent;
        return;
    }
#endif
    each([&](int pair, int side, int dimension, bool exists) {
        if (exists) target[dimension] = narrow(rotated(pair, side));
    });
}

#if GATED_ATTENTION
// One thread per dimension of a token's heads. Their gates follow the values in `qkv`.
extern "C" __global__ void gate_heads(HeadLayout heads, const Value* qkv, Value* attended, int width) {
    launch_dependents();
    await_inputs();
    const int token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= heads.count * HEAD_DIM) return;
    const Value* gates = qkv + (size_t)token * heads.qkv_width() + (heads.count + 2 * heads.kv_count) * HEAD_DIM;
    Value& value = attended[(size_t)token * width + column];
    value = narrow(widen(value) * sigmoid(widen(gates[column])));
}
#endif
