// A layer's attention heads: where they lie in its projections and in the cache, and what they see.
#pragma once
#include "sequence.cuh"

#if FP8_CACHE
constexpr int CACHED_HEAD = HEAD_DIM + 1;
#else
constexpr int CACHED_HEAD = HEAD_DIM;
#endif

// The heads that this rank holds, in one layer.
struct HeadLayout {
    const Value* sinks;
    // Where the layer starts in a page. It has [2, kv_count, PAGE_TOKENS, CACHED_HEAD], keys before values.
    int page_offset;
    int count;
    int kv_count;
    // The first query head's index among those that share its KV head.
    int group_offset;
    int window;
    int has_window_pages;
    float scale;

    __device__ Cached* const* pages(const Sequence& sequence) const {
        return has_window_pages ? sequence.window_pages : sequence.pages;
    }
    // Which head of `qkv` a key or a value comes from. `kv_head` counts the keys' heads and then the values'.
    __device__ int source_of(int kv_head) const {
        return count + (VALUES_SHARE_PROJECTION && kv_head >= kv_count ? kv_head - kv_count : kv_head);
    }
    __device__ int first_gate() const { return (count + (2 - VALUES_SHARE_PROJECTION) * kv_count) * HEAD_DIM; }
    __device__ int qkv_width() const { return first_gate() + GATED_ATTENTION * count * HEAD_DIM; }
    __device__ float sink(int head) const { return SINKS ? widen(sinks[head]) : 0.f; }
    __device__ int kv_of(int head) const { return (head + group_offset) / HEADS_PER_KV; }
    __device__ size_t keys_at(int kv_head) const {
        return page_offset + (size_t)kv_head * PAGE_TOKENS * CACHED_HEAD;
    }
    __device__ size_t values_at(int kv_head) const { return keys_at(kv_count + kv_head); }
    __device__ int first_visible(int position) const { return max(position - window + 1, 0); }
};

// How many later positions a token sees.
__device__ inline int lookahead(const Batch& batch, int token) {
    if (!WHOLE_PICTURES || !batch.last_visible || batch.is_padding(token)) return 0;
    return (int)batch.last_visible[token] - batch.position(token);
}
