// The norm of one token's hidden state, by a block of NORM_THREADS.
#pragma once
#include "common.cuh"

__device__ inline float norm_factor(float weight) { return NORM_FROM_ONE ? 1.f + weight : weight; }

// With a bias it is a layer norm, and otherwise an RMS norm.
struct NormArgs {
    const Value* scale;
    const Value* bias;
    // One value, which multiplies the sum with a residual.
    const Value* factor;
    Value* result;
    float epsilon;
};

struct RowNorm {
    static constexpr int PACKED = HIDDEN % 8 == 0 ? 16 / sizeof(Value) : 1;
    static constexpr int PACKS = (HIDDEN / PACKED + NORM_THREADS - 1) / NORM_THREADS;
    using Values = Pack<PACKED>;

    const NormArgs& args;
    Values scales[PACKS];

    // It reads only weights, so it need not wait for the kernel before this one.
    __device__ RowNorm(const NormArgs& args) : args(args) {
        each([&](int pack, int column) { scales[pack] = Values::at(args.scale + column); });
    }

    // Calls `store(column, values)` with the thread's results, which are added to any `residual`.
    template <class Store>
    __device__ void apply(const Value* input, const Value* residual, Store store) const {
        Values values[PACKS];
        const float sum_factor = residual && args.factor ? widen(*args.factor) : 1.f;
        each([&](int pack, int column) { values[pack] = Values::at(input + column); });
        float mean = 0.f, squares = 0.f;
        if (args.bias) {
            each([&](int pack, int) {
                for (int i = 0; i < PACKED; i++) mean += values[pack][i];
            });
            mean = block_sum(mean) / HIDDEN;
        }
        each([&](int pack, int) {
            for (int i = 0; i < PACKED; i++) squares = fmaf(values[pack][i] - mean, values[pack][i] - mean, squares);
        });
        const float factor = rsqrtf(block_sum(squares) / HIDDEN + args.epsilon);
        each([&](int pack, int column) {
            Values result;
            if (residual) result = Values::at(residual + column);
            for (int i = 0; i < PACKED; i++) {
                const float shift = args.bias ? widen(args.bias[column + i]) : 0.f;
                const float value = fmaf((values[pack][i] - mean) * factor, norm_factor(scales[pack][i]), shift);
                result.values[i] = narrow(residual ? (value + result[i]) * sum_factor : value);
            }
            store(column, result);
        });
    }

    template <class Body>
    __device__ static void each(Body body) {
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            const int column = (pack * NORM_THREADS + threadIdx.x) * PACKED;
            if (column < HIDDEN) body(pack, column);
        }
    }
};
