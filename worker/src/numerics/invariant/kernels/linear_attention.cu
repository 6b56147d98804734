// Linear attention: a causal convolution, the gated delta rule, and a gated norm, all in float32.
// No sum crosses heads or rows.
#include "sequence.cuh"

// All that one token does to one layer's state. A span with drafts only stores these, and
// `apply_updates` later takes those of the accepted tokens.
struct StateUpdate {
    float* keys;
    float* deltas;
    float* decays;
    // The channels before the convolution.
    Value* inputs;
};

// The heads that this rank holds, in one layer.
struct LinearHeadLayout {
    // The layer's index among those of a row's recurrent state.
    int layer;
    int layers;
    // How many floats a layer's state has, and a `StateUpdate`.
    int state_size;
    int update_size;
    int key_count;
    int value_count;
    // The first value head's index among those that share its key head.
    int group_offset;

    __device__ int keys() const { return key_count * KEY_DIM; }
    __device__ int values() const { return value_count * VALUE_DIM; }
    // The queries, keys and values.
    __device__ int channels() const { return 2 * keys() + values(); }
    // After the channels come the gates, each head's beta, and each head's dt.
    __device__ int qkv_width() const { return channels() + values() + 2 * value_count; }
    // [values, KEY_DIM]
    __device__ float* matrices(float* state) const { return state + (size_t)layer * state_size; }
    // [TAPS - 1, channels], the oldest position first.
    __device__ float* conv_state(float* state) const { return matrices(state) + values() * KEY_DIM; }
    __device__ int key_head_of(int value_head) const { return (value_head + group_offset) / VALUES_PER_KEY; }
    __device__ StateUpdate update(float* of_span, int offset) const {
        float *own = of_span + (offset * layers + layer) * update_size, *decays = own + keys() + values();
        return {own, own + keys(), decays, (Value*)(decays + value_count)};
    }
};

// A token's decay and beta for one head.
struct alignas(8) Rates {
    float decay;
    float beta;
};

constexpr int PER_LANE = ((KEY_DIM > VALUE_DIM ? KEY_DIM : VALUE_DIM) + 31) / 32;

// One warp per query, key or value head of a token. `conv_out` is [tokens, channels], and `rates`
// is [tokens, value heads]. Several tokens may read the convolution's state, so `delta_rule` is
// left to move it on.
extern "C" __global__ void causal_conv(Batch batch, LinearHeadLayout heads, const Value* qkv, const Value* taps,
                                    const Value* dt_bias, const Value* a_log, float* conv_out, Rates* rates) {
    launch_dependents();
    await_inputs();
    const int token = blockIdx.x, lane = threadIdx.x % 32, channels = heads.channels();
    const int head = (blockIdx.y * blockDim.x + threadIdx.x) / 32, value_head = head - 2 * heads.key_count;
    if (value_head >= heads.value_count || batch.is_padding(token)) return;
    const bool is_value = value_head >= 0;
    const int first = is_value ? 2 * heads.keys() + value_head * VALUE_DIM : head * KEY_DIM;
    auto each = [&](auto body) {
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (i * 32 + lane < (is_value ? VALUE_DIM : KEY_DIM)) body(i, first + i * 32 + lane);
        }
    };

    const Sequence& sequence = batch.sequence(token);
    const float* conv_state = heads.conv_state(sequence.recurrent_state);
    const int offset = batch.offset(token);
    float values[PER_LANE], squares = 0.f;
    each([&](int i, int channel) {
        float sum = 0.f;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            const int age = TAPS - 1 - tap;
            const float input = age > offset ? conv_state[(tap + offset) * channels + channel]
                                             : widen(qkv[(size_t)(token - age) * heads.qkv_width() + channel]);
            sum = fmaf(widen(taps[tap * channels + channel]), input, sum);
        }
        values[i] = sum * sigmoid(sum);
        squares = fmaf(values[i], values[i], squares);
    });
    float factor = is_value ? 1.f : rsqrtf(warp_sum(squares) + L2_NORM_EPSILON);
    if (head < heads.key_count) factor *= rsqrtf((float)KEY_DIM);
    each([&](int i, int channel) { conv_out[(size_t)token * channels + channel] = values[i] * factor; });
    const StateUpdate update = heads.update(sequence.state_updates, offset);
    if (sequence.state_updates) {
        each([&](int i, int channel) {
            update.inputs[channel] = qkv[(size_t)token * heads.qkv_width() + channel];
            if (!is_value && head >= heads.key_count) update.keys[channel - heads.keys()] = values[i] * factor;
        });
    }

    if (!is_value || lane > 0) return;
    const Value* scalars = qkv + (size_t)token * heads.qkv_width() + channels + heads.values();
    const float raw = widen(scalars[heads.value_count + value_head]) + widen(dt_bias[value_head]);
    const float dt = fmaxf(raw, 0.f) + log1pf(expf(-fabsf(raw)));
    const float decay = expf(-expf(widen(a_log[value_head])) * dt);
    rates[(size_t)token * heads.value_count + value_head] = {decay, sigmoid(widen(scalars[value_head]))};
    if (sequence.state_updates) update.decays[value_head] = decay;
}

// Each value has KEY_DIM cells of the matrix, which no other value reads. A team of TEAM lanes
// keeps them in registers, and its members take turns at runs of RUN.
constexpr int RUN = KEY_DIM % 4 == 0 && VALUE_DIM % 4 == 0 ? 4 : 1;
constexpr int RUNS = (KEY_DIM / RUN + TEAM - 1) / TEAM;

// A member's part of KEY_DIM floats, with zeros past their end.
struct Fragment {
    struct alignas(4 * RUN) Run {
        float values[RUN];
    } runs[RUNS];

    __device__ static int index(int run) { return run * TEAM + threadIdx.x % TEAM; }

    __device__ static Fragment at(const float* all) {
        Fragment fragment = {};
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            if (index(run) < KEY_DIM / RUN) fragment.runs[run] = ((const Run*)all)[index(run)];
        }
        return fragment;
    }

    __device__ void store(float* all) const {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            if (index(run) < KEY_DIM / RUN) ((Run*)all)[index(run)] = runs[run];
        }
    }

    __device__ float& operator[](int i) { return runs[i / RUN].values[i % RUN]; }

    __device__ void update(Fragment& key, float delta, float decay) {
#pragma unroll
        for (int i = 0; i < RUNS * RUN; i++) (*this)[i] = fmaf(key[i], delta, decay * (*this)[i]);
    }

    // The whole team gets the same sum.
    __device__ float dot(Fragment& other) {
        float sum = 0.f;
#pragma unroll
        for (int i = 0; i < RUNS * RUN; i++) sum = fmaf((*this)[i], other[i], sum);
        for (int distance = TEAM / 2; distance > 0; distance /= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        }
        return sum;
    }
};

// Shifts the channels of `count` tokens, which are `pitch` apart, into the convolution's state.
__device__ inline void advance_conv_state(const LinearHeadLayout& heads, float* state, const Value* inputs, size_t pitch,
                                          int count) {
    const int channels = heads.channels();
    float* conv_state = heads.conv_state(state);
    for (int channel = blockIdx.x * blockDim.x + threadIdx.x; channel < channels; channel += gridDim.x * blockDim.x) {
        float kept[TAPS];
#pragma unroll
        for (int tap = 0; tap < TAPS - 1; tap++) {
            const int token = tap + count - (TAPS - 1);
            kept[tap] = token < 0 ? conv_state[(tap + count) * channels + channel] : widen(inputs[token * pitch + channel]);
        }
#pragma unroll
        for (int tap = 0; tap < TAPS - 1; tap++) conv_state[tap * channels + channel] = kept[tap];
    }
}

// A block has a team for each of some values of one head.
constexpr int TEAMS = 128 / TEAM, BLOCKS_PER_HEAD = (VALUE_DIM + TEAMS - 1) / TEAMS;

// What a block needs of a run of tokens, so that it waits for memory once for them all.
struct TokenRun {
    static constexpr int TOKENS = KEY_DIM <= 256 ? 16 : 4;

    Fragment::Run queries_and_keys[TOKENS][2][KEY_DIM / RUN];
    float values[TOKENS][TEAMS];
    Rates rates[TOKENS];

    // `conv_out` and `all_rates` start at the run's first token.
    __device__ void load(const LinearHeadLayout& heads, const float* conv_out, const Rates* all_rates, int count) {
        constexpr int PER_KEY = KEY_DIM / RUN;
        const int head = blockIdx.x / BLOCKS_PER_HEAD, channels = heads.channels();
        for (int i = threadIdx.x; i < count * 2 * PER_KEY; i += 128) {
            const int token = i / (2 * PER_KEY), is_key = i / PER_KEY % 2;
            const float* own = conv_out + token * channels + is_key * heads.keys() + heads.key_head_of(head) * KEY_DIM;
            copy(queries_and_keys[token][is_key][i % PER_KEY], (const Fragment::Run*)own + i % PER_KEY);
        }
        for (int i = threadIdx.x; i < count * TEAMS; i += 128) {
            const int dimension = min(blockIdx.x % BLOCKS_PER_HEAD * TEAMS + i % TEAMS, VALUE_DIM - 1);
            copy(values[i / TEAMS][i % TEAMS], conv_out + i / TEAMS * channels + 2 * heads.keys() + head * VALUE_DIM + dimension);
        }
        if (threadIdx.x < count) copy(rates[threadIdx.x], all_rates + threadIdx.x * heads.value_count + head);
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
    }

    template <class T>
    __device__ static void copy(T& to, const T* from) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"((u32)__cvta_generic_to_shared(&to)), "l"(from), "n"(sizeof(T))
                     : "memory");
    }
};

// The row of blocks of a span's first token takes all its tokens in order. `output` is
// [tokens, values].
extern "C" __global__ void __launch_bounds__(128)
delta_rule(Batch batch, LinearHeadLayout heads, const Value* qkv, const float* conv_out, const Rates* rates,
           float* output) {
    launch_dependents();
    const Sequence& sequence = batch.sequence(blockIdx.y);
    const int first = blockIdx.y, last = first + sequence.last - sequence.first;
    if (batch.is_padding(first) || batch.offset(first) > 0) return;
    const int team = threadIdx.x / TEAM, dimension = blockIdx.x % BLOCKS_PER_HEAD * TEAMS + team;
    // A surplus team stays for the shuffles, and writes nothing.
    const bool exists = dimension < VALUE_DIM;
    const int column = blockIdx.x / BLOCKS_PER_HEAD * VALUE_DIM + min(dimension, VALUE_DIM - 1);
    float* updates = sequence.state_updates;
    float* state_cells = heads.matrices(sequence.recurrent_state) + (size_t)column * KEY_DIM;
    for (int cell = threadIdx.x % TEAM * 16; cell < KEY_DIM; cell += TEAM * 16) prefetch(state_cells + cell);
    await_inputs();

    __shared__ TokenRun run;
    Fragment cells = Fragment::at(state_cells);
    for (int start = first; start <= last; start += run.TOKENS) {
        const int count = min(last + 1 - start, run.TOKENS);
        if (start > first) __syncthreads();
        run.load(heads, conv_out + (size_t)start * heads.channels(), rates + (size_t)start * heads.value_count, count);
#pragma unroll 2
        for (int i = 0; i < count; i++) {
            Fragment query = Fragment::at(run.queries_and_keys[i][0]->values), key = Fragment::at(run.queries_and_keys[i][1]->values);
            const Rates own = run.rates[i];
            const float delta = (run.values[i][team] - own.decay * cells.dot(key)) * own.beta;
            cells.update(key, delta, own.decay);
            const float result = cells.dot(query);
            if (!exists || threadIdx.x % TEAM > 0) continue;
            output[(size_t)(start + i) * heads.values() + column] = result;
            if (updates) heads.update(updates, start + i - first).deltas[column] = delta;
        }
    }
    if (updates) return;
    if (exists) cells.store(state_cells);
    const size_t pitch = heads.qkv_width();
    advance_conv_state(heads, sequence.recurrent_state, qkv + first * pitch, pitch, last - first + 1);
}

// Takes the first `count` tokens of a span's updates into its row's state, with a row of blocks for
// each layer.
extern "C" __global__ void __launch_bounds__(128)
apply_updates(LinearHeadLayout heads, float* state, float* updates, int count) {
    await_inputs();
    heads.layer = blockIdx.y;
    if (const int column = (blockIdx.x * blockDim.x + threadIdx.x) / TEAM; column < heads.values()) {
        const int head = column / VALUE_DIM;
        float* state_cells = heads.matrices(state) + (size_t)column * KEY_DIM;
        Fragment cells = Fragment::at(state_cells);
#pragma unroll 2
        for (int token = 0; token < count; token++) {
            const StateUpdate update = heads.update(updates, token);
            Fragment key = Fragment::at(update.keys + heads.key_head_of(head) * KEY_DIM);
            cells.update(key, update.deltas[column], update.decays[head]);
        }
        cells.store(state_cells);
    }
    const size_t pitch = heads.layers * heads.update_size * sizeof(float) / sizeof(Value);
    advance_conv_state(heads, state, heads.update(updates, 0).inputs, pitch, count);
}

// One warp per value head of a token. Padding, which the kernels above skip, becomes zeros.
extern "C" __global__ void gated_norm(Batch batch, LinearHeadLayout heads, const Value* qkv, const float* output,
                                      const Value* scale, float epsilon, Value* attended, int width) {
    launch_dependents();
    await_inputs();
    const int token = blockIdx.x, lane = threadIdx.x % 32, head = (blockIdx.y * blockDim.x + threadIdx.x) / 32;
    if (head >= heads.value_count) return;
    output += (size_t)token * heads.values() + head * VALUE_DIM;
    attended += (size_t)token * width + head * VALUE_DIM;
    const Value* gates = qkv + (size_t)token * heads.qkv_width() + heads.channels() + head * VALUE_DIM;

    float gated[PER_LANE] = {}, squares = 0.f;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        const int dimension = i * 32 + lane;
        if (dimension >= VALUE_DIM || batch.is_padding(token)) continue;
        const float value = output[dimension], gate = widen(gates[dimension]);
        squares = fmaf(value, value, squares);
        gated[i] = value * widen(scale[dimension]) * (gate * sigmoid(gate));
    }
    const float factor = rsqrtf(warp_sum(squares) / VALUE_DIM + epsilon);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        const int dimension = i * 32 + lane;
        if (dimension < VALUE_DIM) attended[dimension] = narrow(gated[i] * factor);
    }
}
