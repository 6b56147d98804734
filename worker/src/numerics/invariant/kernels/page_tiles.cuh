// Brings pages of keys and values into shared memory for tensor cores, with a block of four warps.
#pragma once
#include "fp8_cache.cuh"
#include "tensor_core.cuh"

#if HEAD_PARTS
// A head of more than 256 dimensions has two parts. A block takes the keys of both, one after the
// other, and the values of only one.
constexpr int PART_DIM = HEAD_DIM / HEAD_PARTS;
// A tile is [PAGE_TOKENS, PITCH]. A page's tiles are each part's keys, and then the values.
constexpr int PITCH = PART_DIM + 8;
constexpr int SLICES = PART_DIM / 16;
constexpr int VALUE_TILE = HEAD_PARTS;
// It has room for two tiles.
extern __shared__ __align__(16) unsigned char shared[];

// Some pages of one KV head. The block acquires and releases each page's tiles in order, while the
// next ones are copied. What lies past `position` may be another task's, and reads as zeros.
struct Pages {
    Cached* const* table;
    const HeadLayout& heads;
    int position, kv_head, value_part, first, last, step;
    // The buffer of the next tile.
    int turn;

    __device__ const Cached* in_cache(int tile, int page) const {
        return table[page] + (tile == VALUE_TILE ? heads.values_at(kv_head) : heads.keys_at(kv_head));
    }
    __device__ int part_of(int tile) const { return tile == VALUE_TILE ? value_part : tile; }
    __device__ int buffer_of(int tile) const { return HEAD_PARTS == 1 ? tile : turn; }

    __device__ void begin() {
        fetch(0, first, 0);
        fetch(1, first, 1);
    }

    // Gives a tile's buffer to the next tile but one.
    __device__ void refill(int tile, int page) {
        fetch((tile + 2) % (VALUE_TILE + 1), page + (tile + 2) / (VALUE_TILE + 1) * step, buffer_of(tile));
        turn ^= 1;
    }

#if FP8_CACHE
    // Codes are copied to the place of the second tile, and keys and values take turns in the first.
    // A thread decodes the codes that it copied itself, which are every other run of one token.
    u32 exponents[2];

    __device__ static Cached* codes(int buffer) { return shared + PAGE_TOKENS * (sizeof(Value) * PITCH + buffer * PART_DIM); }

    template <typename Body>
    __device__ static void each_own_run(Body body) {
#pragma unroll
        for (int i = 0; i < SLICES; i += 2) {
            if (SLICES % 2 == 0 || i + threadIdx.x / PAGE_TOKENS < SLICES) body(i * PAGE_TOKENS + threadIdx.x);
        }
    }

    __device__ void fetch(int tile, int page, int buffer) {
        static_assert(2 * PAGE_TOKENS == 128 && RUN == 16);
        if (page <= last) {
            const Cached *head = in_cache(tile, page), *from = head + part_of(tile) * PAGE_TOKENS * PART_DIM;
            const int slot = threadIdx.x % PAGE_TOKENS;
            const bool is_written = page * PAGE_TOKENS + slot <= position;
            each_own_run([&](int run) { copy_async(shared_address(codes(buffer) + run * RUN), from + run * RUN, is_written); });
            exponents[buffer] = is_written ? load_past_l1(head + HEAD_CODES + slot) : 0;
        }
        commit_copies();
    }

    __device__ static u32 load_past_l1(const Cached* address) {
        u32 byte;
        asm volatile("ld.global.cg.u8 %0, [%1];" : "=r"(byte) : "l"(address) : "memory");
        return byte;
    }

    __device__ Value* acquire(int tile, int page) {
        await_own_copies<1>();
        const float factor = scale_of(exponents[buffer_of(tile)]) * EXPONENT_GAP;
        const u32 factors = narrow_pair(factor, factor);
        auto decode_8 = [&](u32 lower, u32 upper) {
            return uint4{decode_pair(lower, false, factors), decode_pair(lower, true, factors),
                         decode_pair(upper, false, factors), decode_pair(upper, true, factors)};
        };
        each_own_run([&](int run) {
            const uint4 words = ((const uint4*)codes(buffer_of(tile)))[run];
            uint4* values = (uint4*)((Value*)shared + run % PAGE_TOKENS * PITCH + run / PAGE_TOKENS * RUN);
            values[0] = decode_8(words.x, words.y);
            values[1] = decode_8(words.z, words.w);
        });
        __syncthreads();
        refill(tile, page);
        return (Value*)shared;
    }

    __device__ void release(int, int) { __syncthreads(); }
#else
    __device__ static Value* values(int buffer) { return (Value*)shared + buffer * PAGE_TOKENS * PITCH; }

    __device__ void fetch(int tile, int page, int buffer) {
        if (page <= last) {
            // A thread keeps to 8 dimensions, so that its addresses differ by constants and need no registers.
            constexpr int PER_KEY = PART_DIM / 8, AT_ONCE = 128 / PER_KEY;
            const int own = threadIdx.x / PER_KEY, dimension = threadIdx.x % PER_KEY * 8;
            const Value* from = in_cache(tile, page) + own * HEAD_DIM + part_of(tile) * PART_DIM + dimension;
            const u32 to = shared_address(values(buffer) + own * PITCH + dimension);
            const int written = position + 1 - page * PAGE_TOKENS - own;
#pragma unroll
            for (int key = 0; key < PAGE_TOKENS; key += AT_ONCE) {
                if (128 % PER_KEY != 0 && (own >= AT_ONCE || key + own >= PAGE_TOKENS)) continue;
                copy_async(to + key * PITCH * sizeof(Value), from + key * HEAD_DIM, key < written);
            }
        }
        commit_copies();
    }

    __device__ Value* acquire(int tile, int) {
        await_copies<1>();
        return values(buffer_of(tile));
    }

    __device__ void release(int tile, int page) {
        __syncthreads();
        refill(tile, page);
    }
#endif
};
#endif
