// Attention over the paged cache. How a query's keys are split up depends on its position alone.
#include "put.cuh"
#include "queries.cuh"
#include "rope.cuh"

#if HEAD_PARTS
// A block takes one part of a head for a page of the chunk's tokens, the last and longest first.
extern "C" __global__ void __launch_bounds__(128)
prefill_attention(Batch batch, HeadLayout heads, const Value* qkv, Value* attended, int width) {
    launch_dependents();
    await_inputs();
    const int head = blockIdx.x / HEAD_PARTS, part = blockIdx.x % HEAD_PARTS, first = batch.sequences->first;
    const int page = first / PAGE_TOKENS + gridDim.y - 1 - blockIdx.y;
    const int first_page = heads.first_visible(page * PAGE_TOKENS) / PAGE_TOKENS;
    const int end = page * PAGE_TOKENS + PAGE_TOKENS - 1, last_page = (end + lookahead(batch, end - first)) / PAGE_TOKENS;
    Pages pages = {heads.pages(*batch.sequences), heads, batch.sequences->last, heads.kv_of(head), part, first_page, last_page, 1};
    pages.begin();

    const int position = page * PAGE_TOKENS + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, token = position - first;
    const Value* upper = qkv + (size_t)token * heads.qkv_width() + head * HEAD_DIM;
    Queries queries(upper, upper + 8 * heads.qkv_width(), position, position + 8);
    for (int row = 0; row < 2; row++) queries.lookaheads[row] = lookahead(batch, token + 8 * row);
    attend<PAGE_TOKENS>(queries, pages, 0, [](int, Value*) {});

#pragma unroll
    for (int row = 0; row < 2; row++) {
        Value* result = attended + (size_t)(token + 8 * row) * width + blockIdx.x * PART_DIM + threadIdx.x % 4 * 2;
        const float scale = 1.f / (queries.totals[row] + Queries::sink_weight(heads.sink(head), queries.largest[row]));
#pragma unroll
        for (int i = 0; i < 2 * SLICES; i++) {
            *(u32*)(result + 8 * i) =
                narrow_pair(queries.sums[i][2 * row] * scale, queries.sums[i][2 * row + 1] * scale);
        }
    }
}

// One head's softmax over some of its keys, with one part of their values.
struct Partial {
    float sums[PART_DIM];
    float largest;
    float total;
};

// The softmax over all the keys of four partials, added in their order, by eight threads.
__device__ inline void merge_warps(const Partial* partials, Partial& result) {
    float largest = -INFINITE, total = 0.f, sums[PART_DIM / 8] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) largest = fmaxf(largest, partials[i].largest);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float weight = Queries::power_of_two(partials[i].largest - largest);
        total = fmaf(weight, partials[i].total, total);
#pragma unroll
        for (int j = 0; j < PART_DIM / 8; j++) sums[j] = fmaf(weight, partials[i].sums[j * 8 + threadIdx.x % 8], sums[j]);
    }
#pragma unroll
    for (int j = 0; j < PART_DIM / 8; j++) result.sums[j * 8 + threadIdx.x % 8] = sums[j];
    if (threadIdx.x % 8 > 0) return;
    result.largest = largest;
    result.total = total;
}

constexpr int TILES_PER_KV = (HEADS_PER_KV + 15) / 16;

// What `rope_and_cache` does for one block of a decode step: its queries go to `queries`, and its
// token's key and value go to the cache if it reads that page. Several blocks may write the same.
__device__ inline void rope_own_heads(const TokenRope& rope, const Pages& pages, const Value* qkv, int first_head, int count,
                                      Value* queries) {
    const HeadLayout& heads = pages.heads;
    const int warp = threadIdx.x / 32;
    // Jobs 0 and 1 are the key and the value, and the queries follow.
    auto kv_head = [&](int job) { return job * heads.kv_count + pages.kv_head; };
    auto load = [&](int job) {
        const int head = job < 2 ? heads.source_of(kv_head(job)) : first_head + job - 2;
        return TokenRope::load(qkv + head * HEAD_DIM);
    };
    constexpr int JOBS = ((HEADS_PER_KV < 16 ? HEADS_PER_KV : 16) + 2 + 3) / 4;
    auto is_due = [&](int job) { return job < 2 ? (pages.last - pages.first) % SPLITS == 0 : job - 2 < count; };
    TokenRope::Head loaded[JOBS];
#pragma unroll
    for (int i = 0; i < JOBS; i++) {
        if (is_due(4 * i + warp)) loaded[i] = load(4 * i + warp);
    }
#pragma unroll
    for (int i = 0; i < JOBS; i++) {
        const int job = 4 * i + warp;
        if (is_due(job) && job < 2) rope.store_in_cache(loaded[i], kv_head(job));
        if (is_due(job) && job >= 2) rope.store_query(loaded[i], queries + (job - 2) * HEAD_DIM);
    }
    __syncthreads();
}

// The queries of a block, which share a KV head. A span's are counted position by position, and cut
// into tiles of 16. Each token has TILES_PER_KV rows of blocks, which take its span's tiles in order.
template <bool HAS_SPANS>
struct QueryTile {
    int first_token, first_position, first_head, heads, first_query, count;

    __device__ QueryTile(const Sequence& sequence, const HeadLayout& layout, int kv_head) {
        const int group = kv_head * HEADS_PER_KV - layout.group_offset;
        const int offset = HAS_SPANS ? sequence.position - sequence.first : 0;
        first_token = blockIdx.y - offset;
        first_position = sequence.first;
        first_head = max(group, 0);
        heads = min(group + HEADS_PER_KV, layout.count) - first_head;
        first_query = (offset * TILES_PER_KV + blockIdx.x / HEAD_PARTS % TILES_PER_KV) * 16;
        count = min((HAS_SPANS ? sequence.last - sequence.first + 1 : 1) * heads - first_query, 16);
    }

    // A row past `count` repeats the last.
    __device__ int query(int row) const { return first_query + min(row, count - 1); }
    __device__ int offset(int row) const { return HAS_SPANS ? query(row) / heads : 0; }
    __device__ int token(int row) const { return first_token + offset(row); }
    __device__ int position(int row) const { return first_position + offset(row); }
    __device__ int head(int row) const { return first_head + query(row) - offset(row) * heads; }
};

// A weight of 0 hides a later position's value from a query only if that value is finite, which a
// wrong draft's need not be. So this clears any other among the warp's 16, from `first_key` on, and
// makes the queries that do see it NaN.
__device__ inline void clear_infinite_values(Queries& queries, Value* values, int first_key, int after, int last) {
#pragma unroll 1
    for (int key = max(first_key, after + 1); key <= min(first_key + 15, last); key++) {
        Value* row = values + (key - first_key) * PITCH;
        bool is_finite = true;
        const int own = threadIdx.x % 32 * 8 % PART_DIM;
        const Pack<8> pack = Pack<8>::at(row + own);
        for (int i = 0; i < 8; i++) is_finite &= fabsf(pack[i]) < INFINITE;
        if (__all_sync(ALL_LANES, is_finite)) continue;
        if (threadIdx.x % 32 * 8 < PART_DIM) Pack<8>{}.store(row + own);
        for (int i = 0; i < 2; i++) queries.totals[i] += queries.positions[i] >= key ? INFINITE - INFINITE : 0.f;
        __syncwarp();
    }
}

// In a decode step a query's visible pages are assigned round-robin to SPLITS splits. A block takes
// every SPLITS-th page for a tile of queries, and its warps take a quarter of each page. A page that
// a query cannot see leaves its sums as they are. `partials` is [tokens, heads, HEAD_PARTS, SPLITS].
template <bool APPLIES_ROPE>
__device__ inline void decode_split(const Batch& batch, const HeadLayout& heads, const RopeArgs& rope_args,
                                    const Value* qkv, Partial* partials) {
    launch_dependents();
    const int kv_head = blockIdx.x / HEAD_PARTS / TILES_PER_KV, part = blockIdx.x % HEAD_PARTS;
    const Sequence& sequence = batch.sequence(blockIdx.y);
    const QueryTile<!APPLIES_ROPE> tile(sequence, heads, kv_head);
    const int count = tile.count;
    if (count <= 0 || sequence.is_padding) return;
    auto first_page = [&](int row) { return heads.first_visible(tile.position(row)) / PAGE_TOKENS; };
    const int earliest = tile.position(0), latest = tile.position(15);
    Pages pages = {heads.pages(sequence), heads, latest, kv_head, part, first_page(0) + (int)blockIdx.z, latest / PAGE_TOKENS, SPLITS};
    if (pages.first > pages.last) return;
    // Any page of the span is yet to be written.
    const bool is_written = pages.first < sequence.first / PAGE_TOKENS;
    if (is_written) {
        pages.begin();
    } else {
        for (int element = threadIdx.x * 32; element < PAGE_TOKENS * CACHED_HEAD; element += 128 * 32) {
            prefetch(pages.in_cache(0, pages.first) + element);
            prefetch(pages.in_cache(VALUE_TILE, pages.first) + element);
        }
    }

    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    // Where each query's partial goes. Attention leaves no register for this.
    __shared__ int results[16];
    if (const int row = threadIdx.x; row < count) {
        const int split = (u32)(pages.first - first_page(row)) % SPLITS;
        results[row] = ((tile.token(row) * heads.count + tile.head(row)) * HEAD_PARTS + part) * SPLITS + split;
    }
    const Value* own_queries[2];
    if constexpr (APPLIES_ROPE) {
        __shared__ __align__(16) Value rotated[(HEADS_PER_KV < 16 ? HEADS_PER_KV : 16) * HEAD_DIM];
        const TokenRope rope(batch, heads, rope_args, blockIdx.y);
        await_inputs();
        rope_own_heads(rope, pages, qkv + blockIdx.y * heads.qkv_width(), tile.head(0), count, rotated);
        for (int i = 0; i < 2; i++) own_queries[i] = rotated + min(g + 8 * i, count - 1) * HEAD_DIM;
    } else {
        for (int i = 0; i < 2; i++) {
            own_queries[i] = qkv + tile.token(g + 8 * i) * heads.qkv_width() + tile.head(g + 8 * i) * HEAD_DIM;
        }
        await_inputs();
    }
    if (!is_written) pages.begin();
    Queries queries(own_queries[0], own_queries[1], tile.position(g), tile.position(g + 8));
    attend<16>(queries, pages, warp * 16, [&](int page, Value* values) {
        if (!APPLIES_ROPE) clear_infinite_values(queries, values, page * PAGE_TOKENS + warp * 16, earliest, latest);
    });

    // [16 queries, 4 warps], over the tiles.
    Partial* of_warps = (Partial*)shared;
#pragma unroll
    for (int row = 0; row < 2; row++) {
        if (g + 8 * row >= count) continue;
        Partial& own = of_warps[(g + 8 * row) * 4 + warp];
#pragma unroll
        for (int i = 0; i < 4 * SLICES; i++) own.sums[i / 2 * 8 + 2 * t + i % 2] = queries.sums[i / 2][2 * row + i % 2];
        if (t == 0) {
            own.largest = queries.largest[row];
            own.total = queries.totals[row];
        }
    }
    __syncthreads();
    // Eight threads merge each query.
    if (const int row = threadIdx.x / 8; row < count) merge_warps(of_warps + row * 4, partials[results[row]]);
}

extern "C" __global__ void __launch_bounds__(128, HEAD_DIM <= 128 ? 4 : 1)
decode_attention(Batch batch, HeadLayout heads, RopeArgs rope, const Value* qkv, Partial* partials) {
    decode_split<false>(batch, heads, rope, qkv, partials);
}

// For a few spans of one position, whose step would otherwise wait for `rope_and_cache`.
extern "C" __global__ void __launch_bounds__(128, HEAD_DIM <= 128 ? 2 : 1)
decode_attention_with_rope(Batch batch, HeadLayout heads, RopeArgs rope, const Value* qkv, Partial* partials) {
    decode_split<true>(batch, heads, rope, qkv, partials);
}

// One block per part of a token's head, and one thread per dimension, in whole warps. The splits are
// added in their order, with all the loads at once: each lane reads one split's largest score and total for its warp.
extern "C" __global__ void merge_splits(Batch batch, HeadLayout heads, const Partial* partials, const Value* qkv,
                                        Value* attended, int width, Put put) {
    static_assert(SPLITS == 32);
    launch_dependents();
    const int token = blockIdx.y, position = batch.position(token), lane = threadIdx.x % 32;
    const int pages = position / PAGE_TOKENS - heads.first_visible(position) / PAGE_TOKENS + 1;
    const int count = batch.is_padding(token) ? 0 : min(pages, SPLITS), dimension = min(threadIdx.x, PART_DIM - 1);
    const float sink = heads.sink(blockIdx.x / HEAD_PARTS);
    await_inputs();
    const Partial* own = partials + (token * gridDim.x + blockIdx.x) * SPLITS;
    const float own_largest = lane < count ? own[lane].largest : -INFINITE, own_total = lane < count ? own[lane].total : 0.f;
    float sums[SPLITS], sum = 0.f, total = 0.f;
#pragma unroll
    for (int i = 0; i < SPLITS; i++) sums[i] = i < count ? own[i].sums[dimension] : 0.f;
    const float largest = warp_max(own_largest);
    const float own_weight = lane < count ? Queries::power_of_two(own_largest - largest) : 0.f;
#pragma unroll
    for (int i = 0; i < SPLITS; i++) {
        const float weight = __shfl_sync(ALL_LANES, own_weight, i);
        sum = fmaf(weight, sums[i], sum);
        total = fmaf(weight, __shfl_sync(ALL_LANES, own_total, i), total);
    }
    if (threadIdx.x >= PART_DIM) return;
    total += Queries::sink_weight(sink, largest);
    const int column = blockIdx.x * PART_DIM + dimension;
    Value result = narrow(count > 0 ? sum / total : 0.f);
    if (GATED_ATTENTION) result = gated(result, heads, qkv, token, column);
    put.send(token, column, result);
    attended[token * width + column] = result;
}
#else
constexpr int PER_LANE = (HEAD_DIM + 31) / 32;

// For float32, and for heads that tensor cores cannot take. A warp takes a head of a token, and
// goes through its keys in order.
extern "C" __global__ void
fallback_attention(Batch batch, HeadLayout heads, const Value* qkv, Value* attended, int width) {
    await_inputs();
    const int token = blockIdx.x, head = blockIdx.y, position = batch.position(token);
    auto load = [](const Value* vector, int i) {
        return i * 32 + threadIdx.x < HEAD_DIM ? widen(vector[i * 32 + threadIdx.x]) : 0.f;
    };
    auto load_cached = [&](const Cached* head, int slot, int i) {
#if FP8_CACHE
        const int dimension = i * 32 + threadIdx.x;
        return dimension < HEAD_DIM ? decode(head[code_index(slot, dimension)], head[HEAD_CODES + slot]) : 0.f;
#else
        return load(head + slot * HEAD_DIM, i);
#endif
    };
    float query[PER_LANE], sums[PER_LANE] = {}, largest = -INFINITE, total = 0.f;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) query[i] = load(qkv + (size_t)token * heads.qkv_width() + head * HEAD_DIM, i);

    const bool is_padding = batch.is_padding(token);
    const int last = position + lookahead(batch, token);
    for (int key = heads.first_visible(position); key <= last && !is_padding; key++) {
        const Cached* page = heads.pages(batch.sequence(token))[key / PAGE_TOKENS];
        const int slot = key % PAGE_TOKENS;
        float score = 0.f;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            score = fmaf(query[i], load_cached(page + heads.keys_at(heads.kv_of(head)), slot, i), score);
        }
        score = warp_sum(score) * heads.scale;
        const float top = fmaxf(largest, score), rescale = expf(largest - top), weight = expf(score - top);
        largest = top;
        total = fmaf(total, rescale, weight);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            sums[i] = fmaf(sums[i], rescale, weight * load_cached(page + heads.values_at(heads.kv_of(head)), slot, i));
        }
    }
    if (SINKS) total += expf(heads.sink(head) - largest);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        const int dimension = i * 32 + threadIdx.x;
        if (dimension < HEAD_DIM) {
            attended[(size_t)token * width + head * HEAD_DIM + dimension] = narrow(is_padding ? 0.f : sums[i] / total);
        }
    }
}
#endif
