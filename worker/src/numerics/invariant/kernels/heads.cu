// The kernels around attention: RoPE with the cache write, and gates.
#include "rope.cuh"

// One warp per head of a token. Queries stay in `qkv`, and keys and values go to the cache.
extern "C" __global__ void rope_and_cache(Batch batch, HeadLayout heads, RopeArgs args, Value* qkv) {
    launch_dependents();
    const int token = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / 32, kv_head = head - heads.count;
    if (kv_head >= 2 * heads.kv_count || batch.is_padding(token)) return;
    const TokenRope rope(batch, heads, args, token);
    await_inputs();
    Value* source = qkv + (size_t)token * heads.qkv_width() + (kv_head < 0 ? head : heads.source_of(kv_head)) * HEAD_DIM;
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
