// Tensor-core matmuls of 16-bit values, and the loads that feed them.
#pragma once
#include "common.cuh"

#if DTYPE != FLOAT32
// sums[16 × 8] += a[16 × 16] · b[16 × 8]. Lane 4g + t holds rows g and g + 8 of `a` and of `sums`,
// column g of `b`, and columns 2t and 2t + 1 of `sums`. No sum sees another's row or column.
__device__ inline void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline u32 narrow_pair(float first, float second) {
    u32 pair;
    asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// Hides how a value came about, or the compiler would compute it again in every round of a loop.
__device__ inline u32 opaque(u32 value) {
    asm("" : "+r"(value));
    return value;
}

__device__ inline u32 shared_address(const void* pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}

// Four 8 × 8 blocks of shared memory. Lane 8b + r gives the address of row r of block b.
__device__ inline void load_blocks(u32 (&blocks)[4], const Value* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Operand `a` from 16 rows of 16 values.
__device__ inline void load_a(u32 (&a)[4], const Value* tile, int pitch) {
    const int lane = threadIdx.x % 32;
    load_blocks(a, tile + lane % 16 * pitch + lane / 16 * 8);
}

// Two operands `b`, from 16 rows that each hold one of their columns.
__device__ inline void load_b_from_columns(u32 (&b)[4], const Value* tile, int pitch) {
    const int lane = threadIdx.x % 32;
    load_blocks(b, tile + (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 8);
}

// Two operands `b`, side by side in 16 rows.
__device__ inline void load_b_from_rows(u32 (&b)[4], const Value* tile, int pitch) {
    const int lane = threadIdx.x % 32;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(shared_address(tile + lane % 16 * pitch + lane / 16 * 8))
                 : "memory");
}

// Starts copying 8 values to shared memory, or zeros if they are not `wanted`.
__device__ inline void copy_async(u32 to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0)
                 : "memory");
}

__device__ inline void copy_async(Value* to, const Value* from, bool wanted) {
    copy_async(shared_address(to), from, wanted);
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest `PENDING`.
template <int PENDING>
__device__ inline void await_own_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The same for the whole block's copies.
template <int PENDING>
__device__ inline void await_copies() {
    await_own_copies<PENDING>();
    __syncthreads();
}
#endif
