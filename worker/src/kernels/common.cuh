// What every kernel shares. The model's sizes and dtype arrive as macros, and no CUDA header is
// used, since users have none.
#pragma once

#define FLOAT32 0
#define FLOAT16 1
#define BFLOAT16 2

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr u32 ALL_LANES = 0xffffffffu;
#define INFINITE __int_as_float(0x7f800000)

#if DTYPE == FLOAT32
typedef float Value;
__device__ inline float widen(Value value) { return value; }
__device__ inline Value narrow(float value) { return value; }
#else
#if DTYPE == FLOAT16
#define PTX_TYPE "f16"
#else
#define PTX_TYPE "bf16"
#endif
struct Value {
    unsigned short bits;
};

__device__ inline float widen(Value value) {
#if DTYPE == FLOAT16
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
#else
    return __uint_as_float((u32)value.bits << 16);
#endif
}

__device__ inline Value narrow(float value) {
    Value rounded;
    asm("cvt.rn." PTX_TYPE ".f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    return rounded;
}
#endif

// Neighbouring values that move in one load or store.
template <int COUNT>
struct alignas(COUNT * sizeof(Value)) Pack {
    Value values[COUNT];

    __device__ float operator[](int index) const { return widen(values[index]); }
    __device__ static Pack at(const Value* address) { return *(const Pack*)address; }
    __device__ void store(Value* address) const { *(Pack*)address = *this; }
};

// From Hopper on, a kernel may start while the one before it still runs. Until `await_inputs` it
// may read only what no kernel writes, such as weights, and may write nothing.
__device__ inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ inline void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

__device__ inline float warp_sum(float value) {
    for (int distance = 16; distance > 0; distance /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

__device__ inline float warp_max(float value) {
    for (int distance = 16; distance > 0; distance /= 2) {
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Every thread gets the same sum, added in an order that the block's size decides.
__device__ inline float block_sum(float value) {
    __shared__ float of_warp[32];
    const int lane = threadIdx.x % 32;
    value = warp_sum(value);
    __syncthreads();
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0.f);
}
