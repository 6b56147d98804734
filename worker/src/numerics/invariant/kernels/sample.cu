// Samples a token from logits without sorting, with one block of 1024 threads per position.
//
// Top-k, top-p and min-p each come down to a threshold on the scores, which a radix selection
// finds. It adds probabilities as integers, so the order of its atomics does not change the result.
#include "sequence.cuh"

constexpr int THREADS = 1024;
constexpr float TOTAL_MASS = 2147483648.f;

template <typename Body>
__device__ inline void for_each_score(const float* scores, Body body) {
    constexpr int AT_ONCE = 16;
    for (int first = threadIdx.x; first < VOCAB; first += AT_ONCE * THREADS) {
        float loaded[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) loaded[i] = scores[min(first + i * THREADS, VOCAB - 1)];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * THREADS < VOCAB) body(first + i * THREADS, loaded[i]);
        }
    }
}

// Maps floats to integers in the same order. Both zeros get one key.
__device__ inline u32 sort_key(float value) {
    const u32 bits = __float_as_uint(__fadd_rn(value, 0.f));
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline float value_of(u32 key) { return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key); }

struct Best {
    float value;
    int token;
};

// The largest value, and the lowest token that has it. NaN never wins.
template <typename Measure>
__device__ inline Best best_of(const float* scores, Measure measure) {
    Best own = {-INFINITE, 0};
    for_each_score(scores, [&](int token, float score) {
        const float value = measure(token, score);
        if (value > own.value) own = {value, token};
    });
    auto of_warp = [](u64 key) {
        for (int distance = 16; distance > 0; distance /= 2) key = max(key, __shfl_xor_sync(ALL_LANES, key, distance));
        return key;
    };
    __shared__ u64 keys[32];
    const u64 key = of_warp((u64)sort_key(own.value) << 32 | (u32)~own.token);
    __syncthreads();
    if (threadIdx.x % 32 == 0) keys[threadIdx.x / 32] = key;
    __syncthreads();
    const u64 best = of_warp(keys[threadIdx.x % 32]);
    return {value_of(best >> 32), (int)~(u32)best};
}

struct Entry {
    u32 key;
    u32 weight;
};

// A count for each lane, so that a warp's atomics never meet.
__shared__ u32 counts[256][32];

// The highest key at which the entries of that key and above weigh `needed(total)` or more.
template <typename Describe, typename Needed>
__device__ inline u32 select(const float* scores, Describe describe, Needed needed) {
    __shared__ u32 weights[256], found, missing;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (int digit = warp; digit < 256; digit += 32) counts[digit][lane] = 0;
        __syncthreads();
        for_each_score(scores, [&](int, float score) {
            const Entry entry = describe(score);
            if (entry.weight && (entry.key ^ prefix) >> shift >> 8 == 0) {
                atomicAdd(&counts[entry.key >> shift & 255][lane], entry.weight);
            }
        });
        __syncthreads();
        for (int digit = warp; digit < 256; digit += 32) {
            const u32 weight = __reduce_add_sync(ALL_LANES, counts[digit][lane]);
            if (lane == 0) weights[digit] = weight;
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            u32 total = 0;
            for (int digit = 0; shift == 24 && digit < 256; digit++) total += weights[digit];
            u32 left = shift == 24 ? min(max(needed(total), 1u), total) : missing;
            int digit = 255;
            while (digit > 0 && weights[digit] < left) left -= weights[digit--];
            found = digit;
            missing = left;
        }
        __syncthreads();
        prefix |= found << shift;
    }
    return prefix;
}

__device__ inline u64 splitmix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

// The token with the largest score plus this noise is a draw from the softmax.
__device__ inline float gumbel_noise(u64 stream, int token) {
    const float uniform = ((splitmix(stream + 0x9e3779b97f4a7c15ull * (token + 1)) >> 41) + 0.5f) / (1 << 23);
    return -logf(-logf(uniform));
}

// Returns -1 for NaN, and for a draw from probabilities that are not finite.
__device__ inline int choose(const Sequence& sequence, const float* scores) {
    const float inverse_temperature = 1.f / sequence.temperature;
    bool broken = false;
    const Best best = best_of(scores, [&](int, float score) {
        broken |= isnan(score * inverse_temperature);
        return score;
    });
    if (__syncthreads_or(broken)) return -1;
    if (!sequence.draws) return best.token;
    const float largest = best.value;
    if (isinf(largest * inverse_temperature)) return -1;

    float threshold = -INFINITE;
    auto log_weight = [&](float score) {
        return score < threshold ? -INFINITE : (score - largest) * inverse_temperature;
    };
    auto sum_of = [&](auto term) {
        float sum = 0.f;
        for_each_score(scores, [&](int, float score) {
            if (log_weight(score) > -INFINITE) sum += term(log_weight(score));
        });
        return block_sum(sum);
    };
    auto weight_of = [](float log) { return __expf(log); };
    auto mass = [&](float score, float total) {
        return __float2uint_rn(weight_of(log_weight(score)) * (TOTAL_MASS / total));
    };
    auto fraction = [](float part) { return [part](u32 total) { return __double2uint_ru((double)part * total); }; };

    if (const u32 k = sequence.top_k; k > 0 && k < VOCAB) {
        auto describe = [](float score) { return Entry{sort_key(score), 1}; };
        threshold = value_of(select(scores, describe, [k](u32) { return k; }));
    }
    if (sequence.top_p < 1.f) {
        const float total = sum_of(weight_of);
        auto describe = [&](float score) { return Entry{sort_key(score), mass(score, total)}; };
        threshold = value_of(select(scores, describe, fraction(sequence.top_p)));
    }
    if (sequence.min_p > 0.f) threshold = fmaxf(threshold, largest + logf(sequence.min_p) * sequence.temperature);

    // A token's surprise less the entropy is its log weight's distance from their mean.
    float mean = 0.f;
    u32 least_typical = 0;
    auto typicality = [&](float score) { return sort_key(-fabsf(__fsub_rn(log_weight(score), mean))); };
    if (sequence.typical_p < 1.f) {
        const float total = sum_of(weight_of);
        mean = sum_of([&](float log) { return weight_of(log) * log; }) / total;
        auto describe = [&](float score) { return Entry{typicality(score), mass(score, total)}; };
        least_typical = select(scores, describe, fraction(sequence.typical_p));
    }

    const u64 stream = splitmix(splitmix(sequence.seed + 1) + ((u64)sequence.index << 32 | sequence.position));
    return best_of(scores, [&](int token, float score) {
        const bool kept = score >= threshold && typicality(score) >= least_typical;
        return kept ? log_weight(score) + gumbel_noise(stream, token) : -INFINITE;
    }).token;
}

// The drafts up to a position's input, which its penalties count on top of the row's own tokens.
struct Drafts {
    const Sequence* first;
    int count;

    __device__ int operator[](int index) const { return first[index].input_token; }

    // A bit for each draft that is this token.
    __device__ u32 matching(int token) const {
        u32 bits = 0;
        for (int i = 0; i < count; i++) bits |= (u32)((*this)[i] == token) << i;
        return bits;
    }
};

__device__ inline void apply_counts(const Sequence& sequence, const Drafts& drafts, float* scores) {
    auto apply = [&](int token, int count) {
        // Rounded at each step, as on the CPU.
        scores[token] -= __fadd_rn(__fmul_rn(count, sequence.frequency_penalty), sequence.presence_penalty);
    };
    __shared__ u32 listed_drafts;
    if (threadIdx.x == 0) listed_drafts = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < sequence.counts[0].count; i += THREADS) {
        const TokenCount entry = sequence.counts[1 + i];
        const u32 matching = drafts.matching(entry.token);
        if (matching) atomicOr(&listed_drafts, matching);
        apply(entry.token, entry.count + __popc(matching));
    }
    __syncthreads();
    if (threadIdx.x >= drafts.count) return;
    const u32 unlisted = drafts.matching(drafts[threadIdx.x]) & ~listed_drafts;
    if (__ffs(unlisted) == threadIdx.x + 1) apply(drafts[threadIdx.x], __popc(unlisted));
}

// Applies the penalties, the biases and the constraints to a copy, and returns where the scores are.
__device__ inline const float* constrain_scores(const Sequence& sequence, const Drafts& drafts, const float* logits,
                                                float* copy) {
    const int forced = sequence.forced_count, banned = sequence.banned_count;
    const bool* seen = sequence.seen;
    const u32* mask = sequence.mask;
    if (!seen && !mask && !sequence.counts && sequence.bias_count + forced + banned == 0) return logits;
    const float penalty = sequence.penalty;
    auto copy_score = [&](int token, float score, bool is_seen) {
        if (is_seen) score = score < 0.f ? score * penalty : score / penalty;
        const bool is_masked = mask && !(__ldg(mask + token / 32) >> token % 32 & 1);
        copy[token] = forced > 0 || is_masked ? -INFINITE : score;
    };
    for_each_score(logits, [&](int token, float score) { copy_score(token, score, seen && seen[token]); });
    __syncthreads();
    if (const int own = threadIdx.x; seen && own < drafts.count && __ffs(drafts.matching(drafts[own])) == own + 1) {
        copy_score(drafts[own], logits[drafts[own]], true);
    }
    if (sequence.counts) apply_counts(sequence, drafts, copy);
    __syncthreads();
    for (int i = threadIdx.x; i < sequence.bias_count; i += THREADS) {
        copy[sequence.biases[i].token] += sequence.biases[i].bias;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < forced; i += THREADS) copy[sequence.constrained_tokens[i]] = 0.f;
    __syncthreads();
    for (int i = threadIdx.x; i < banned; i += THREADS) copy[sequence.constrained_tokens[forced + i]] = -INFINITE;
    __syncthreads();
    return copy;
}

// The whole block searches the list, which grows only by tokens that are new.
__device__ inline void count_token(TokenCount* counts, int token) {
    const int length = counts[0].count;
    bool is_listed = false;
    for (int i = 1 + threadIdx.x; i <= length; i += THREADS) {
        if (counts[i].token != token) continue;
        counts[i].count++;
        is_listed = true;
    }
    if (__syncthreads_or(is_listed) || threadIdx.x > 0) return;
    counts[1 + length] = {token, 1};
    counts[0].count = length + 1;
}

// Pads a row that has ended, and records its token. Only the first thread gets the result.
__device__ inline int record(const Sequence& sequence, int token, bool is_last) {
    if (sequence.counts) count_token(sequence.counts, max(token, 0));
    if (threadIdx.x > 0) return token;
    i64* state = sequence.state;
    if (state[1]) token = sequence.pad_token;
    for (int i = 0; i < sequence.eos_count; i++) state[1] |= token == state[3 + i];
    // The next step may already be queued, and must find a token of the vocabulary.
    if (is_last) state[0] = max(token, 0);
    if (sequence.seen) sequence.seen[max(token, 0)] = true;
    return token;
}

// Each block of a span with drafts calls this once it has stored its token. The last to do so knows
// that no other still reads the row's state, and records the tokens up to the first wrong draft.
__device__ inline void record_accepted(const Sequence* span, const i64* tokens) {
    const int length = span->last - span->first + 1;
    u64* finished = (u64*)span->state + 2;
    __threadfence();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(finished, 1) == length - 1)) return;
    __threadfence();
    const int lane = threadIdx.x % 32, own = __ldcg(tokens + min(lane, length - 1));
    const int count = __ffs(__ballot_sync(ALL_LANES, lane + 1 >= length || span[lane + 1].input_token != own));
    if (threadIdx.x == 0) *finished = 0;
    for (int offset = span->seen || span->counts ? 0 : count - 1; offset < count; offset++) {
        record(*span, __shfl_sync(ALL_LANES, own, offset), offset == count - 1);
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample(const Sequence* sequences, const float* logits, float* scratch, i64* tokens) {
    Sequence sequence = sequences[blockIdx.x];
    const int offset = sequence.position - sequence.first, first_slot = blockIdx.x - offset;
    // Where a draw depends on those before it, and no drafts stand in for them, the first block of a
    // span takes them all.
    const bool is_serial = !sequence.has_drafts && (sequence.seen || sequence.counts || sequence.eos_count > 0);
    if (sequence.is_padding || (is_serial && offset > 0)) return;
    // Even with nothing to sample, the kernel must not end before the logits are complete.
    await_inputs();
    if (sequence.holds_logits) return;
    const Drafts drafts = {sequences + first_slot + 1, sequence.has_drafts ? offset : 0};
    for (int slot = blockIdx.x;; sequence = sequences[++slot]) {
        const size_t row = (size_t)slot * VOCAB;
        const bool is_last = sequence.position == sequence.last;
        int token = choose(sequence, constrain_scores(sequence, drafts, logits + row, scratch + row));
        if (!sequence.has_drafts && !sequence.is_trial) token = record(sequence, token, is_last);
        if (threadIdx.x == 0) tokens[slot] = token;
        if (!is_serial || is_last) break;
        __syncthreads();
    }
    if (sequence.has_drafts) record_accepted(sequences + first_slot, tokens + first_slot);
}
