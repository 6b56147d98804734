// The per-token kernels: embedding, norms, RoPE with the cache write, and gates.
#include "rope.cuh"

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

// One warp per head of a token. Queries stay in `qkv`, and keys and values go to the cache.
extern "C" __global__ void rope_and_cache(Batch batch, HeadLayout heads, RopeArgs args, Value* qkv) {
    launch_dependents();
    const int token = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / 32, kv_head = head - heads.count;
    if (kv_head >= 2 * heads.kv_count || batch.is_padding(token)) return;
    const TokenRope rope(batch, heads, args, token);
    await_inputs();
    Value* source = qkv + (size_t)token * heads.qkv_width() + head * HEAD_DIM;
    if (kv_head < 0) {
        rope.store_query(rope.load(source), source);
    } else {
        rope.store_in_cache(rope.load(source), kv_head);
    }
}

#if GATED_ATTENTION
// One thread per dimension of a token's heads.
extern "C" __global__ void gate_heads(HeadLayout heads, const Value* qkv, Value* attended, int width) {
    launch_dependents();
    await_inputs();
    const int token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= heads.count * HEAD_DIM) return;
    Value& value = attended[(size_t)token * width + column];
    value = gated(value, heads, qkv, token, column);
}
#endif
