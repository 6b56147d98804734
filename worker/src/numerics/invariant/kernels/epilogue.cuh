// A matmul's epilogue: bias, activation, and the residual sum.
#pragma once
#include "put.cuh"

#define SILU 0
#define GELU 1
#define GELU_TANH 2
#define RELU 3
#define CLAMPED_SWIGLU 4

enum EpilogueKind { IDENTITY, ACTIVATE, ADD_RESIDUAL, LOGITS };

struct EpilogueArgs {
    const Value* bias;
    // Points at the rank's first column. Rows have HIDDEN columns.
    const Value* residual;
    void* result;
    int outputs;
    int width;
    int kind;
    // From one expert's bias to the next.
    int bias_stride;
    // Only outputs that are stored one at a time are sent.
    Put put;

    // Whether output n is made of matrix rows n and `outputs` + n.
    __device__ bool is_paired() const { return GATED && kind == ACTIVATE; }

    // Whether outputs can be loaded and stored 8 at a time.
    __device__ bool is_aligned_to_8() const {
        return outputs % 8 == 0 && width % 8 == 0 && HIDDEN % 8 == 0 && put.outbox_count == 0 &&
               ((u64)residual | (u64)result) % sizeof(Pack<8>) == 0;
    }
};

// The slots of a matmul that takes consecutive tokens.
struct TokensFrom {
    int first;

    __device__ int input_row(int slot) const { return first + slot; }
    __device__ int result_row(int slot) const { return first + slot; }
    __device__ int expert() const { return 0; }
};

// Neighbouring floats that move in as few loads or stores as possible.
template <int COUNT>
struct alignas(COUNT < 4 ? COUNT * 4 : 16) Floats {
    float values[COUNT];
};

__device__ inline float activate(float x) {
#if ACTIVATION == SILU
    return x / (1.f + expf(-x));
#elif ACTIVATION == GELU
    return 0.5f * x * (1.f + erff(x * 0.70710678f));
#elif ACTIVATION == GELU_TANH
    return 0.5f * x * (1.f + tanhf(0.79788456f * fmaf(0.044715f * x * x, x, x)));
#elif ACTIVATION == CLAMPED_SWIGLU
    const float gate = x > SWIGLU_LIMIT ? SWIGLU_LIMIT : x;
    return gate * sigmoid(SWIGLU_ALPHA * gate);
#else
    return fmaxf(x, 0.f);
#endif
}

// What a gated MLP multiplies its activation by. A NaN stays one.
__device__ inline float gated_factor(float up) {
#if ACTIVATION == CLAMPED_SWIGLU
    return (fabsf(up) > SWIGLU_LIMIT ? copysignf(SWIGLU_LIMIT, up) : up) + 1.f;
#else
    return up;
#endif
}

// Stores COUNT neighbouring outputs of a token. `second` is read only if the matmul is paired.
template <int COUNT>
__device__ inline void apply_epilogue(const EpilogueArgs& epilogue, int expert, int token, int column,
                                      const float (&first)[COUNT], const float (&second)[COUNT]) {
    const size_t index = (size_t)token * epilogue.width + column;
    Pack<COUNT> residual = {}, result;
    Floats<COUNT> logits;
    if (epilogue.kind == ADD_RESIDUAL) {
        residual = Pack<COUNT>::at(epilogue.residual + (size_t)token * HIDDEN + column);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        auto biased = [&](float sum, int row) {
            return epilogue.bias ? __fadd_rn(sum, widen(epilogue.bias[expert * epilogue.bias_stride + row + i])) : sum;
        };
        float value = biased(first[i], column);
        if (epilogue.kind == ACTIVATE) value = activate(value);
        if (epilogue.is_paired()) value = __fmul_rn(value, gated_factor(biased(second[i], epilogue.outputs + column)));
        if (epilogue.kind == ADD_RESIDUAL) value = __fadd_rn(value, residual[i]);
#ifdef LOGIT_CAP
        if (epilogue.kind == LOGITS) value = LOGIT_CAP * tanhf(value / LOGIT_CAP);
#endif
        logits.values[i] = value;
        result.values[i] = narrow(value);
    }
    if (epilogue.kind == LOGITS) {
        if (COUNT == 1) epilogue.put.send(token, column, logits.values[0]);
        *(Floats<COUNT>*)((float*)epilogue.result + index) = logits;
    } else {
        if (COUNT == 1) epilogue.put.send(token, column, result.values[0]);
        result.store((Value*)epilogue.result + index);
    }
}
