// The per-token kernels: embedding and norms.
#include "norm.cuh"
#include "sequence.cuh"

// One block per token. Without a `table`, `hidden` holds the tokens' rows of it already.
extern "C" __global__ void embed(Batch batch, const Value* table, const Value* positions, Value* hidden) {
    launch_dependents();
    await_inputs();
    const int token = blockIdx.x, position = batch.position(token);
    const Value* row = table ? table + batch.token_id(token) * HIDDEN : hidden + (size_t)token * HIDDEN;
#pragma unroll 4
    for (int column = threadIdx.x; column < HIDDEN; column += blockDim.x) {
        float value = widen(row[column]);
#ifdef EMBEDDING_SCALE
        value *= widen(narrow(EMBEDDING_SCALE));
#endif
        if (positions) value += widen(positions[(size_t)position * HIDDEN + column]);
        hidden[(size_t)token * HIDDEN + column] = narrow(value);
    }
}

// One block per token. The norm is added to `residual`, if there is one.
extern "C" __global__ void __launch_bounds__(NORM_THREADS)
normalize(const Value* input, NormArgs args, const Value* residual) {
    launch_dependents();
    const RowNorm norm(args);
    await_inputs();
    const size_t row = (size_t)blockIdx.x * HIDDEN;
    norm.apply(input + row, RESULT_NORMS && residual ? residual + row : nullptr,
               [&](int column, auto values) { values.store(args.result + row + column); });
}
