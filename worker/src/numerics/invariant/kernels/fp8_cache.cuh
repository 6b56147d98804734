// The FP8 cache, which `fp8_cache.rs` describes. It needs none of the FP8 instructions of sm_89.
#pragma once
#include "heads.cuh"

#if FP8_CACHE
// In a page, a head's codes are [HEAD_DIM / RUN, PAGE_TOKENS, RUN], and its exponents follow them.
// Neighbouring threads then copy neighbouring bytes, and each keeps to one token's scale.
constexpr int RUN = HEAD_DIM % 16 == 0 ? 16 : HEAD_DIM;
constexpr int HEAD_CODES = PAGE_TOKENS * HEAD_DIM;

__device__ inline int code_index(int slot, int dimension) {
    return (dimension / RUN * PAGE_TOKENS + slot) * RUN + dimension % RUN;
}

__device__ inline float scale_of(u32 exponent) { return __uint_as_float(exponent << 23); }

// `largest` is the bits of a head's largest magnitude.
__device__ inline u32 exponent_for(u32 largest) {
    const int own = largest >> 23;
    return own == 255 ? own : min(max(own + 1, MIN_SCALE_EXPONENT), MAX_SCALE_EXPONENT);
}

// Rounds to nearest, ties to even, and saturates.
__device__ inline Cached encode(float value, u32 exponent) {
    const float magnitude = fminf(fabsf(value) * (256.f / scale_of(exponent)), 448.f);
    const u32 bits = __float_as_uint(magnitude);
    const u32 code = magnitude < 0.015625f ? __float2uint_rn(magnitude * 512.f)
                                           : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return code | (__float_as_uint(value) >> 24 & 0x80);
}

__device__ inline float decode(Cached code, u32 exponent) {
    const unsigned short half = (code & 0x80) << 8 | (code & 0x7f) << 7;
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(half));
    return wide * scale_of(exponent);
}

#if DTYPE != FLOAT32
// Moved into a value's exponent and mantissa, a code is too small by EXPONENT_GAP, besides its scale.
constexpr int CODE_SHIFT = DTYPE == FLOAT16 ? 7 : 4;
constexpr float EXPONENT_GAP = DTYPE == FLOAT16 ? 1.f : 0x1p112f;

// The lower or the upper two of four codes, as a pair of values. `factors` is a pair too, each the
// scale times EXPONENT_GAP.
__device__ inline u32 decode_pair(u32 codes, bool is_upper, u32 factors) {
    u32 pair;
    // This extends each code's sign to 16 bits.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "r"(is_upper ? 0xb3a2 : 0x9180));
    pair = pair << CODE_SHIFT & (0x80008000u | 0x007f007fu << CODE_SHIFT);
    // Before sm_90, bfloat16 has no plain multiplication. The addend is -0.
    asm("fma.rn." PTX_TYPE "x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(0x80008000u));
    return pair;
}
#endif
#endif
