// Brings pages of keys and values into shared memory for tensor cores, with a block of four warps.
#pragma once
#include "fp8_cache.cuh"
#include "tensor_core.cuh"

#if TENSOR_CORE_HEADS
// A tile is [PAGE_TOKENS, PITCH].
constexpr int PITCH = HEAD_DIM + 8;
constexpr int SLICES = HEAD_DIM / 16;
// It has room for two tiles.
extern __shared__ __align__(16) unsigned char shared[];

enum Half { KEY_TILE, VALUE_TILE };

// Some pages of one KV head. The block acquires and releases each page's keys and then its values,
// while the next ones are copied. What lies past `position` may be another task's, and reads as zeros.
struct Pages {
    Cached* const* table;
    const HeadLayout& heads;
    int position, kv_head, first, last, step;

    __device__ const Cached* in_cache(Half half, int page) const {
        return table[page] + (half == KEY_TILE ? heads.keys_at(kv_head) : heads.values_at(kv_head));
    }

    __device__ void begin() {
        fetch(KEY_TILE, first);
        fetch(VALUE_TILE, first);
    }

#if FP8_CACHE
    // Codes are copied to the place of the second tile, and keys and values take turns in the first.
    // A thread decodes the codes that it copied itself, which are every other run of one token.
    u32 exponents[2];

    __device__ static Cached* codes(Half half) { return shared + sizeof(Value) * PAGE_TOKENS * PITCH + half * HEAD_CODES; }

    template <typename Body>
    __device__ static void each_own_run(Body body) {
#pragma unroll
        for (int i = 0; i < SLICES; i += 2) {
            if (SLICES % 2 == 0 || i + threadIdx.x / PAGE_TOKENS < SLICES) body(i * PAGE_TOKENS + threadIdx.x);
        }
    }

    __device__ void fetch(Half half, int page) {
        static_assert(2 * PAGE_TOKENS == 128 && RUN == 16);
        if (page <= last) {
            const Cached* from = in_cache(half, page);
            const int slot = threadIdx.x % PAGE_TOKENS;
            const bool is_written = page * PAGE_TOKENS + slot <= position;
            each_own_run([&](int run) { copy_async(shared_address(codes(half) + run * RUN), from + run * RUN, is_written); });
            exponents[half] = is_written ? load_past_l1(from + HEAD_CODES + slot) : 0;
        }
        commit_copies();
    }

    __device__ static u32 load_past_l1(const Cached* address) {
        u32 byte;
        asm volatile("ld.global.cg.u8 %0, [%1];" : "=r"(byte) : "l"(address) : "memory");
        return byte;
    }

    __device__ Value* acquire(Half half, int page) {
        await_own_copies<1>();
        const float factor = scale_of(exponents[half]) * EXPONENT_GAP;
        const u32 factors = narrow_pair(factor, factor);
        auto decode_8 = [&](u32 lower, u32 upper) {
            return uint4{decode_pair(lower, false, factors), decode_pair(lower, true, factors),
                         decode_pair(upper, false, factors), decode_pair(upper, true, factors)};
        };
        each_own_run([&](int run) {
            const uint4 words = ((const uint4*)codes(half))[run];
            uint4* values = (uint4*)((Value*)shared + run % PAGE_TOKENS * PITCH + run / PAGE_TOKENS * RUN);
            values[0] = decode_8(words.x, words.y);
            values[1] = decode_8(words.z, words.w);
        });
        __syncthreads();
        fetch(half, page + step);
        return (Value*)shared;
    }

    __device__ void release(Half, int) { __syncthreads(); }
#else
    __device__ static Value* tile(Half half) { return (Value*)shared + half * PAGE_TOKENS * PITCH; }

    __device__ void fetch(Half half, int page) {
        if (page <= last) {
            // A thread keeps to 8 dimensions, so that its addresses differ by constants and need no registers.
            constexpr int PER_KEY = HEAD_DIM / 8, AT_ONCE = 128 / PER_KEY;
            const int own = threadIdx.x / PER_KEY, dimension = threadIdx.x % PER_KEY * 8;
            const Value* from = in_cache(half, page) + own * HEAD_DIM + dimension;
            const u32 to = shared_address(tile(half) + own * PITCH + dimension);
            const int written = position + 1 - page * PAGE_TOKENS - own;
#pragma unroll
            for (int key = 0; key < PAGE_TOKENS; key += AT_ONCE) {
                if (128 % PER_KEY != 0 && (own >= AT_ONCE || key + own >= PAGE_TOKENS)) continue;
                copy_async(to + key * PITCH * sizeof(Value), from + key * HEAD_DIM, key < written);
            }
        }
        commit_copies();
    }

    __device__ Value* acquire(Half half, int) {
        await_copies<1>();
        return tile(half);
    }

    __device__ void release(Half half, int page) {
        __syncthreads();
        fetch(half, page + step);
    }
#endif
};
#endif
