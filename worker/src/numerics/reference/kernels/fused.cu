// Fuses runs of libtorch's small kernels, and keeps every rounding and every order of summing.
#include "common.cuh"

__device__ inline float rounded(float value) { return widen(narrow(value)); }

// libtorch spreads a row's mean over `lanes` threads, which take turns at four values and keep a
// sum for each of the four. This is one lane's part. `width` must be a multiple of 4.
__device__ inline float lane_squares(const Value* row, int width, int lane, int lanes) {
    float sums[4] = {};
    for (int column = 4 * lane; column < width; column += 4 * lanes) {
        const auto values = Pack<4>::at(row + column);
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i] += values[i] * values[i];
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
}

// With a scale in float32, only the product is rounded.
#if HAS_WIDE_SCALE
struct alignas(16) Scales {
    float values[8];

    __device__ float operator[](int index) const { return values[index]; }
};
#else
typedef Pack<8> Scales;
#endif

__device__ inline float scaled(float value, float mean_square, float epsilon, float scale) {
    const float unit = value * rsqrtf(mean_square + epsilon);
    return rounded(scale * (HAS_WIDE_SCALE ? unit : rounded(unit)));
}

constexpr int NORM_THREADS = 512;
constexpr int PACKS = (HIDDEN / 8 + NORM_THREADS - 1) / NORM_THREADS;

// One block per token: `sum` = `residual` + `delta`, and `output` is its RMS norm. Without `delta`
// there is no sum. `means` is only for checking the order.
extern "C" __global__ void __launch_bounds__(NORM_THREADS)
add_and_normalize(const Value* residual, const Value* delta, const Scales* scale, Value* sum,
                  Value* output, float* means, int lanes, float inverse_width, float epsilon) {
    launch_dependents();
    __shared__ __align__(16) Value row[HIDDEN];
    __shared__ float of_lane[NORM_THREADS];
    auto each = [](auto body) {
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            const int column = (pack * NORM_THREADS + threadIdx.x) * 8;
            if (column < HIDDEN) body(pack, column, (size_t)blockIdx.x * HIDDEN + column);
        }
    };
    Scales scales[PACKS];
    Pack<8> values[PACKS];
    each([&](int pack, int column, size_t) { scales[pack] = scale[column / 8]; });
    await_inputs();
    each([&](int pack, int column, size_t index) {
        values[pack] = Pack<8>::at(residual + index);
        if (delta) {
            const auto added = Pack<8>::at(delta + index);
            for (int i = 0; i < 8; i++) values[pack].values[i] = narrow(values[pack][i] + added[i]);
            values[pack].store(sum + index);
        }
        values[pack].store(row + column);
    });
    __syncthreads();
    of_lane[threadIdx.x] = threadIdx.x < lanes ? lane_squares(row, HIDDEN, threadIdx.x, lanes) : 0.f;
    __syncthreads();

    // The lanes are folded in half until one is left.
    float folded[NORM_THREADS / 32];
#pragma unroll
    for (int i = 0; i < NORM_THREADS / 32; i++) folded[i] = of_lane[i * 32 + threadIdx.x % 32];
#pragma unroll
    for (int fold = 3; fold >= 0; fold--) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (i < 1 << fold) folded[i] += folded[i + (1 << fold)];
        }
    }
    const float mean_square = warp_sum(folded[0]) * inverse_width;
    if (means && threadIdx.x == 0) means[blockIdx.x] = mean_square;
    each([&](int pack, int, size_t index) {
        Pack<8> result;
        for (int i = 0; i < 8; i++) {
            result.values[i] = narrow(scaled(values[pack][i], mean_square, epsilon, scales[pack][i]));
        }
        result.store(output + index);
    });
}

struct RopeArgs {
    // [tokens, heads, HEAD_DIM]. The queries are rotated in place.
    Value* queries;
    const Value* keys;
    const Value* values;
    // Null without head norms.
    const Value* query_scale;
    const Value* key_scale;
    // [positions, HEAD_DIM]
    const Value* cosines;
    const Value* sines;
    // The first position, then the address of the task's cache and how many positions it has room
    // for. The cache is [layers, 2, rows, kv_heads, positions, HEAD_DIM].
    const i64* cache_info;
    int layer;
    int count;
    int kv_count;
    float epsilon;
};

// One warp per head: its norm, its rotation, and for keys and values the write to the cache. The
// grid is (positions, heads in eights, rows).
extern "C" __global__ void rotate_and_store(RopeArgs heads) {
    launch_dependents();
    await_inputs();
    const int lane = threadIdx.x % 32, head = (blockIdx.y * blockDim.x + threadIdx.x) / 32;
    if (head >= heads.count + 2 * heads.kv_count) return;
    const size_t token = (size_t)blockIdx.z * gridDim.x + blockIdx.x;
    const bool is_query = head < heads.count, is_value = head >= heads.count + heads.kv_count;

    Value* target = heads.queries + (token * heads.count + head) * HEAD_DIM;
    const Value* source = target;
    if (!is_query) {
        const int kv_head = (head - heads.count) % heads.kv_count;
        const size_t row = (size_t)(2 * heads.layer + is_value) * gridDim.z + blockIdx.z;
        const size_t slot = (row * heads.kv_count + kv_head) * heads.cache_info[2] + heads.cache_info[0] + blockIdx.x;
        source = (is_value ? heads.values : heads.keys) + (token * heads.kv_count + kv_head) * HEAD_DIM;
        target = (Value*)heads.cache_info[1] + slot * HEAD_DIM;
    }
    if (is_value) {
        for (int i = lane; i < HEAD_DIM; i += 32) target[i] = source[i];
        return;
    }

    const Value* scale = is_query ? heads.query_scale : heads.key_scale;
    const float mean_square = scale ? warp_sum(lane_squares(source, HEAD_DIM, lane, 32)) / HEAD_DIM : 0.f;
    __syncwarp();
    const size_t rope_row = (size_t)blockIdx.x * HEAD_DIM;
    float pairs[(HEAD_DIM / 2 + 31) / 32][2];
    auto each = [&](auto body) {
#pragma unroll
        for (int i = 0; i < (HEAD_DIM / 2 + 31) / 32 * 2; i++) {
            const int pair = i / 2 * 32 + lane;
            if (pair < HEAD_DIM / 2) body(pairs[i / 2], i % 2, pair + i % 2 * (HEAD_DIM / 2));
        }
    };
    each([&](float (&pair)[2], int side, int i) {
        pair[side] = scale ? scaled(widen(source[i]), mean_square, heads.epsilon, widen(scale[i])) : widen(source[i]);
    });
    each([&](float (&pair)[2], int side, int i) {
        const float rotated_half = side == 0 ? -pair[1] : pair[0];
        target[i] = narrow(rounded(pair[side] * widen(heads.cosines[rope_row + i])) +
                           rounded(rotated_half * widen(heads.sines[rope_row + i])));
    });
}

// `gate` becomes SiLU of itself, times `up`. A thread takes four values.
extern "C" __global__ void silu_and_mul(Value* gate, const Value* up, int fours) {
    launch_dependents();
    await_inputs();
    const size_t four = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (four >= fours) return;
    auto values = Pack<4>::at(gate + 4 * four);
    const auto factors = Pack<4>::at(up + 4 * four);
#pragma unroll
    for (int i = 0; i < 4; i++) values.values[i] = narrow(rounded(values[i] / (1.f + expf(-values[i]))) * factors[i]);
    values.store(gate + 4 * four);
}
