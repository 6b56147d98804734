// Keeps the memory bus busy during a wait, by bringing the next matmul's weights into L2.
#pragma once
#include "common.cuh"

// Each half of a matrix is cut into parts, `stride` apart, whose first `bytes` are wanted.
struct Prefetch {
    const char* start;
    u64 half_bytes;
    u64 stride;
    int halves;
    int parts;
    int bytes;

    // A block takes one part.
    __device__ void request(int part) const {
        const int wanted = min((u64)bytes, half_bytes - part * stride);
        for (int half = 0; half < halves; half++) {
            for (int byte = threadIdx.x * 64; byte < wanted; byte += blockDim.x * 64) {
                prefetch(start + half * half_bytes + part * stride + byte);
            }
        }
    }
};
