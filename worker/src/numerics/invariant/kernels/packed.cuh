// Reads the blocks of a packed matrix, whose format arrives as macros. The layout is described in
// `crynux_quant::tiles`, and the values in `crynux_quant::Row`.
#pragma once
#include "tensor_core.cuh"

enum Codes { INTEGER, E4M3, E2M1, IQ4 };
enum Scale { NO_SCALE, SCALE_F32, SCALE_F16, SCALE_BF16, SCALE_E8M0, SCALE_E4M3, NESTED, NESTED_NIBBLE };
enum Offset { NO_OFFSET, ZERO_POINT, MINIMUM };
enum RowFactor { NO_FACTOR, MULTIPLIES, DIVIDES };

constexpr int TILE_ROWS = 16;
constexpr int CHUNK = 32;
constexpr int CHUNKS = BLOCK_COLUMNS / CHUNK;
constexpr int BITS = LOW_BITS + HIGH_BITS;
constexpr bool IS_F16 = DTYPE == FLOAT16;

// One matrix, or one for each expert.
struct PackedMatrix {
    const unsigned char* bytes;
    const float* factors;
    // With 2 it is a gate above its `up`, and each half starts on a tile.
    int halves;
    int half_rows;
    int depth;

    __device__ int blocks() const { return (depth + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS; }
    __device__ int half_tiles() const { return (half_rows + TILE_ROWS - 1) / TILE_ROWS; }
    __device__ const unsigned char* block(int tile, int number) const {
        return bytes + ((size_t)tile * blocks() + number) * BLOCK_BYTES;
    }
    __device__ float factor(int tile, int row) const {
        return ROW_FACTOR == NO_FACTOR ? 1.f : factors[tile * TILE_ROWS + row];
    }
    __device__ PackedMatrix of_expert(int expert) const {
        const int tile = expert * halves * half_tiles();
        return {block(tile, 0), factors + tile * TILE_ROWS, halves, half_rows, depth};
    }
};

__device__ inline float with_factor(float value, float factor) {
    return ROW_FACTOR == NO_FACTOR ? value : ROW_FACTOR == DIVIDES ? value / factor : value * factor;
}

// THREADS threads start copying a block to shared memory. Each has added 16 times its number to
// both addresses.
template <int THREADS = 32>
__device__ inline void copy_block(u32 to, const unsigned char* from) {
#pragma unroll
    for (int first = 0; first < BLOCK_BYTES; first += THREADS * 16) {
        if (first + THREADS * 16 <= BLOCK_BYTES || threadIdx.x % THREADS < (BLOCK_BYTES - first) / 16) {
            copy_async(to + first, from + first, true);
        }
    }
}

// A pair is two 16-bit values in one register.
__device__ constexpr u32 twice(u32 bits) { return bits * 0x10001u; }

// The number whose last mantissa bit counts 1, so that a code can be ORed into it.
constexpr u32 BASE = IS_F16 ? 0x6400 : 0x4300;
constexpr u32 ONE = IS_F16 ? 0x3c00 : 0x3f80;
constexpr u32 SIGN = 0x8000;
// bfloat16's mantissa has no room for a byte.
constexpr bool SPLITS_BYTES = !IS_F16 && (BITS == 8 || CODES == IQ4);
// What `PackedBlock::operands` leaves added to a code in a format with minimums.
constexpr float CODE_BIAS = SPLITS_BYTES ? -128.f : IS_F16 ? 1024.f : 128.f;

// Before sm_90 this is bfloat16's only arithmetic. Every use here is exact.
__device__ inline u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn." PTX_TYPE "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// (bits & mask) | rest, which the compiler would make two instructions for two constants.
__device__ inline u32 insert(u32 bits, u32 mask, u32 rest) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
    return result;
}

__device__ inline u32 shift_left(u32 word, int by) { return by >= 0 ? word << by : word >> -by; }

// Widens the two floats of WIDTH bits at bit `at` of each half. Their exponent and mantissa move
// into the wider type's, and a multiplication corrects the exponent's bias, subnormals included.
template <int WIDTH, int MANTISSA>
__device__ inline u32 widen_minifloats(u32 word, int at) {
    constexpr int WIDE_MANTISSA = IS_F16 ? 10 : 7, WIDE_BIAS = IS_F16 ? 15 : 127;
    constexpr int PLACE = WIDE_MANTISSA - MANTISSA, BIAS = (1 << (WIDTH - 2 - MANTISSA)) - 1;
    const u32 signs = word << (16 - WIDTH - at) & twice(SIGN);
    const u32 small = insert(shift_left(word, PLACE - at), twice(((1 << (WIDTH - 1)) - 1) << PLACE), signs);
    return fma_pairs(small, twice((2 * WIDE_BIAS - BIAS) << WIDE_MANTISSA), twice(SIGN));
}

// The IQ4 values of the four codes in the low half of a word, each plus 128.
__device__ inline u32 look_up_iq4(u32 codes) {
    constexpr u32 TABLE[4] = {IQ4_TABLE};
    const u32 low = __byte_perm(TABLE[0], TABLE[1], codes), high = __byte_perm(TABLE[2], TABLE[3], codes);
    return __byte_perm(low, high, insert(codes >> 1, 0x4444, 0x3210));
}

__device__ inline float widen_f16(u32 bits) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"((unsigned short)bits));
    return wide;
}

__device__ inline float2 widen_pair(u32 pair) {
    if (IS_F16) return {widen_f16(pair), widen_f16(pair >> 16)};
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

// What a group of one row has besides its codes.
struct Group {
    float scale;
    float minimum;
    // The pair that `operands` adds to take away the zero point.
    u32 shift;
};

// Two neighbouring rows of a block, of which the first is row 2g.
struct PackedBlock {
    const unsigned char* bytes;
    int g;

    // The first column of a lane's pair.
    __device__ static int column_of(int lane, int pair) {
        const int within = GROUP == 16 ? pair % 4 / 2 * 16 + lane * 4 + pair % 2 * 2 : lane * 8 + pair % 4 * 2;
        return pair / 4 * CHUNK + within;
    }

    __device__ void groups(Group (&rows)[2], int group) const {
        const float2 scales = numbers(SCALES_AT, group, 0);
        const float2 minimums = OFFSET == MINIMUM ? numbers(OFFSETS_AT, group, 1) : float2{};
        const u32 zeros = OFFSET == ZERO_POINT ? of_rows<unsigned short>(OFFSETS_AT, group)
                                               : 0x101u << ((CODES == IQ4 ? 8 : BITS) - 1);
        auto shift = [](u32 zero) {
            if (SPLITS_BYTES) return narrow_pair(128.f - zero, 128.f - zero);
            return zero * twice(1) + twice(SIGN | BASE);
        };
        rows[0] = {scales.x, minimums.x, shift(zeros & 0xff)};
        rows[1] = {scales.y, minimums.y, shift(zeros >> 8)};
    }

    // Each row's pair of codes, as exact 16-bit numbers that only lack their scale and minimum.
    __device__ uint2 operands(int lane, int pair, const Group (&rows)[2]) const {
        const uint2 low = words(0, lane, pair * LOW_BITS / 16);
        const uint2 high = HIGH_BITS ? words(2 * BLOCK_COLUMNS * LOW_BITS, lane, pair * HIGH_BITS / 16) : uint2{};
        return {operand(low.x, high.x, pair, rows[0].shift), operand(low.y, high.y, pair, rows[1].shift)};
    }

    // The same as weights, rounded once from their float32 values. `rows` have their factors.
    __device__ uint2 weights(int lane, int pair, const Group (&rows)[2]) const {
        auto scaled = [](u32 operands, const Group& row) {
            const float2 codes = widen_pair(operands);
            if (OFFSET != MINIMUM) return narrow_pair(codes.x * row.scale, codes.y * row.scale);
            // These products are exact.
            return narrow_pair(fmaf(codes.x - CODE_BIAS, row.scale, row.minimum),
                               fmaf(codes.y - CODE_BIAS, row.scale, row.minimum));
        };
        const uint2 both = operands(lane, pair, rows);
        return {scaled(both.x, rows[0]), scaled(both.y, rows[1])};
    }

    __device__ void groups(Group (&rows)[2], int group, float2 factors) const {
        groups(rows, group);
        rows[0].scale = with_factor(rows[0].scale, factors.x);
        rows[1].scale = with_factor(rows[1].scale, factors.y);
    }

private:
    __device__ uint2 words(int plane, int lane, int word) const {
        return *(const uint2*)(bytes + plane + word * 256 + g / 4 * 128 + lane * 32 + g % 4 * 8);
    }

    // Both rows' entries in an array of `[groups, TILE_ROWS]`.
    template <class Both>
    __device__ Both of_rows(int array, int group) const {
        return ((const Both*)(bytes + array))[group * (TILE_ROWS / 2) + g];
    }

    // The scales if `which` is 0, and the minimums if it is 1.
    __device__ float2 numbers(int array, int group, int which) const {
        if (SCALE == NO_SCALE) return {1.f, 1.f};
        if (SCALE == SCALE_F32) return of_rows<float2>(array, group);
        if (SCALE == SCALE_F16 || SCALE == SCALE_BF16) {
            const u32 both = of_rows<u32>(array, group);
            if (SCALE == SCALE_F16) return {widen_f16(both), widen_f16(both >> 16)};
            return {__uint_as_float(both << 16), __uint_as_float(both & 0xffff0000u)};
        }
        const u32 both = of_rows<unsigned short>(SCALE == NESTED_NIBBLE ? SCALES_AT : array, group);
        if (SCALE == SCALE_E8M0) {
            // An exponent of 0 is 2^-127, which is subnormal.
            auto power = [](u32 exponent) { return __uint_as_float(max(exponent << 23, 1u << 22)); };
            return {power(both & 0xff), power(both >> 8)};
        }
        if (SCALE == SCALE_E4M3) return widen_pair(widen_minifloats<8, 3>(__byte_perm(both, 0, 0x4140), 0));
        const u32 multipliers = of_rows<u32>(MULTIPLIERS_AT, which);
        const u32 unsigned_bytes = SCALE == NESTED ? both ^ 0x8080 : both >> 4 * which & 0x0f0f;
        // A byte is placed in the mantissa of 32768. The product and the sum are both exact.
        auto nested = [&](u32 selector, float multiplier) {
            const float biased = __uint_as_float(__byte_perm(unsigned_bytes, 0x47000000, selector));
            return fmaf(biased, multiplier, multiplier * (SCALE == NESTED ? -32896.f : -32768.f));
        };
        return {nested(0x7404, widen_f16(multipliers)), nested(0x7414, widen_f16(multipliers >> 16))};
    }

    __device__ static u32 operand(u32 low, u32 high, int pair, u32 shift) {
        const int at = pair * LOW_BITS % 16;
        if (CODES == E4M3) return widen_minifloats<8, 3>(low, at);
        if (CODES == E2M1) return widen_minifloats<4, 1>(low, at);
        const u32 codes =
            CODES == IQ4 ? __byte_perm(look_up_iq4(low), look_up_iq4(low >> 16), 0x0400 + at / 4 * 0x0101) : low >> at;
        if (SPLITS_BYTES) {
            // 128 plus the low seven bits, less 256 or 128 by the top one, is the byte less 128.
            const u32 top = insert(codes, twice(0x80), twice(BASE)) ^ twice(0x80);
            const u32 centred = fma_pairs(top, twice(SIGN | ONE), insert(codes, twice(0x7f), twice(BASE)));
            return OFFSET == ZERO_POINT ? fma_pairs(centred, twice(ONE), shift) : centred;
        }
        u32 biased = insert(codes, twice(CODES == IQ4 ? 0xff : (1 << LOW_BITS) - 1), twice(BASE));
        if (HIGH_BITS) {
            const u32 rest = shift_left(high, LOW_BITS - pair * HIGH_BITS % 16);
            biased = insert(rest, twice(((1 << HIGH_BITS) - 1) << LOW_BITS), biased);
        }
        return OFFSET == MINIMUM ? biased : fma_pairs(biased, twice(ONE), shift);
    }
};
