// Matmuls of up to 16 tokens with a matrix of [outputs, depth], which is read once at memory speed.
//
// The order of every sum depends on `depth` alone: not on the other tokens, and not on which other
// rows of the matrix this rank holds. `tiled_matmul.cuh` keeps the same order for more tokens.
//
// A matmul has a slot for each token. `Rows` says whether a slot is taken (`has`), and which row it
// reads (`input_row`) and writes (`result_row`), and whose bias they all take (`expert`).
#pragma once
#include "epilogue.cuh"
#include "tensor_core.cuh"

// Each block takes a run of the outputs, so that one block on each SM does the whole matmul without
// a pause in its loads.
struct Schedule {
    int block_outputs;
    // A tile has up to 16 rows, which are those of so many outputs.
    int tile_outputs;
    // How many steps' weights shared memory holds. It is the kernel's STAGES, unless a block has fewer.
    int stages;
    // How many tiles' sums it holds.
    int held_tiles;
};

#if DTYPE != FLOAT32
// In a step each warp takes a run of 64 columns of a tile, through a ring of its own.
constexpr int WARPS = MATMUL_WARPS;
constexpr int SLOTS = 8;
constexpr int RUN = 64;
constexpr int ROUND = WARPS * RUN;

// It holds the rings as [WARPS, stages, rows, 8], and then the sums as [tokens, held tiles, WARPS, 16]
// floats. The rest is the kernel's.
extern __shared__ __align__(128) uint4 narrow_memory[];

__device__ inline uint4 load_shared(u32 address) {
    uint4 values;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(values.x), "=r"(values.y), "=r"(values.z), "=r"(values.w)
                 : "r"(address));
    return values;
}

// A warp's runs of a block's tiles, on their way through shared memory. A lane copies 8 columns of
// every fourth row.
template <int STAGES>
struct WeightRing {
    u32 stage_bytes, first_stage, end;
    // The lane's place in the oldest stage. It is not kept as an offset that the whole warp shares,
    // for which ptxas 13.0 gives the copies a descriptor in an odd register.
    u32 stage;
    const char* next;
    // For each of the lane's rows, its bytes from `next`, and its output in a tile.
    u32 offsets[4];
    int row_outputs[4];
    int column, depth, tile_outputs, left_outputs;
    u64 policy;

    // `second_half` is how many rows an output's second one is from its first, or 0 if it has none.
    __device__ WeightRing(const Value* first_row, int outputs, int second_half, int depth, const Schedule& schedule)
        : depth(depth), tile_outputs(schedule.tile_outputs), left_outputs(outputs) {
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rows = second_half ? 2 * tile_outputs : tile_outputs;
        stage_bytes = rows * 128;
        stage = first_stage = shared_address(narrow_memory) + warp * schedule.stages * stage_bytes + place(lane / 8, lane % 8);
        end = first_stage + schedule.stages * stage_bytes;
        column = warp * RUN + lane % 8 * 8;
        next = (const char*)(first_row + column);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int row = i * 4 + lane / 8, output = row < tile_outputs ? row : row - tile_outputs;
            offsets[i] = opaque(2u * depth * (row < tile_outputs ? output : output + second_half));
            row_outputs[i] = opaque(row < rows ? output : outputs);
        }
        // Weights are used once, so they are the first to leave L2.
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#pragma unroll 1
        for (int i = 0; i < STAGES; i++) {
            if (i < schedule.stages) fetch();
            if (i >= schedule.stages) commit_copies();
        }
    }

    // Odd rows have their halves swapped, which keeps two rows' reads out of each other's banks.
    __device__ static u32 place(int row, int eighth) { return row * 128 + (eighth ^ row % 2 * 4) * 16; }

    // What `take` needs to read the lane's 8 columns of each half of a row.
    __device__ static u32 reader(int row) {
        return opaque(place(row, threadIdx.x % 4) - place(threadIdx.x % 32 / 8, threadIdx.x % 8));
    }

    // Reads two rows of the oldest stage, and starts to fill it again.
    __device__ void take(u32 upper, uint4 (&up)[2], u32 lower, uint4 (&low)[2]) {
        await_own_copies<STAGES - 1>();
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            up[half] = load_shared((stage + upper) ^ half * 64);
            low[half] = load_shared((stage + lower) ^ half * 64);
        }
        __syncwarp();
        fetch();
    }

    __device__ void fetch() {
        if (left_outputs > 0) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                asm volatile("{ .reg .pred p; setp.lt.s32 p, %4, %5;"
                             "@p cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3; }" ::"r"(stage + i * 512),
                             "l"(next + offsets[i]), "r"(column < depth ? 16 : 0), "l"(policy), "r"(row_outputs[i]), "r"(left_outputs)
                             : "memory");
            }
            const bool ends_tile = (column | ROUND - 1) + 1 >= depth;
            next += 2 * (ends_tile ? tile_outputs * depth - (column & -ROUND) : ROUND);
            column = ends_tile ? column & ROUND - 1 : column + ROUND;
            left_outputs -= ends_tile ? tile_outputs : 0;
        }
        commit_copies();
        stage = stage + stage_bytes < end ? stage + stage_bytes : first_stage;
    }
};

// `await_input(spare)` waits for the kernel before this one, and gives the input, which it may keep
// in that shared memory. `depth` must be a multiple of 8.
//
// A lane loads its input AHEAD steps before it needs it, or with 0 at that step. If the depth has no
// more steps than that, the input stays in registers for all the block's tiles.
template <int TOKENS = SLOTS, int AHEAD = 0, int STAGES = NARROW_STAGES, class Rows, class AwaitInput>
__device__ inline void matmul(const Value* matrix, Rows slots, int tokens, int depth, const Schedule& schedule,
                              const EpilogueArgs& epilogue, AwaitInput await_input) {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const bool paired = epilogue.is_paired();
    const int tile_outputs = schedule.tile_outputs, rows = paired ? 2 * tile_outputs : tile_outputs;
    const int first_output = blockIdx.x * schedule.block_outputs;
    const int outputs = min(schedule.block_outputs, epilogue.outputs - first_output);
    WeightRing<STAGES> ring(matrix + (size_t)first_output * depth, outputs, paired ? epilogue.outputs : 0, depth, schedule);
    // A row that the tile lacks repeats another, and its sum is dropped.
    const u32 upper = ring.reader(min(g, rows - 1)), lower = ring.reader(min(g + (paired ? tile_outputs : 8), rows - 1));
    float* held_sums = (float*)narrow_memory + WARPS * schedule.stages * rows * 32;
    // The lane's sums are those of tokens 2t and 2t + 1 of each 8.
    float* own_sums = held_sums + (2 * t * schedule.held_tiles * WARPS + warp) * 16 + g;
    // A thread later adds up the warps' sums of one row of one tile of one token.
    const int sum = threadIdx.x / 16, row = threadIdx.x % 16, token = opaque(sum / schedule.held_tiles);
    const int tile = sum - token * schedule.held_tiles;

    // A lane takes 8 neighbouring columns, of the matrix and of its token alike. Which place of the
    // tensor core's 16 each column takes does not matter, as long as both sides agree.
    constexpr int N = TOKENS / 8, STEPS = AHEAD > 0 ? AHEAD : 1;
    int columns[N], starts[N];
#pragma unroll
    for (int n = 0; n < N; n++) {
        const bool has_token = 8 * n + g < tokens && slots.has(8 * n + g);
        columns[n] = opaque(has_token ? depth - warp * RUN - t * 8 : 0);
        starts[n] = (has_token ? slots.input_row(8 * n + g) * depth : 0) + warp * RUN + t * 8;
    }
    const Value* input = await_input((Value*)(held_sums + tokens * schedule.held_tiles * WARPS * 16));
    uint4 x[STEPS][N][2];
    auto load_input = [&](int step, int column) {
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            const int n = i / 2, own = column + i % 2 * 32;
            x[step][n][i % 2] = own < columns[n] ? *(const uint4*)(input + starts[n] + own) : uint4{};
        }
    };
#pragma unroll
    for (int step = 0; step < AHEAD; step++) load_input(step, step * ROUND);

#pragma unroll 1
    for (int first = 0; first < outputs; first += schedule.held_tiles * tile_outputs) {
        if (first > 0) __syncthreads();
#pragma unroll 1
        for (int held = 0; held < schedule.held_tiles && first + held * tile_outputs < outputs; held++) {
            float sums[N][4] = {};
#pragma unroll 1
            for (int start = 0; start < depth; start += STEPS * ROUND) {
#pragma unroll
                for (int step = 0; step < STEPS; step++) {
                    const int column = start + step * ROUND, later = column + AHEAD * ROUND;
                    if (step > 0 && column >= depth) break;
                    if (AHEAD == 0) load_input(0, column);
                    uint4 up[2], low[2];
                    ring.take(upper, up, lower, low);
#pragma unroll
                    for (int i = 0; i < 2 * N; i++) {
                        const int half = i % 2;
                        const uint4 own = x[step][i / 2][half];
                        mma(sums[i / 2], {up[half].x, low[half].x, up[half].y, low[half].y}, own.x, own.y);
                        mma(sums[i / 2], {up[half].z, low[half].z, up[half].w, low[half].w}, own.z, own.w);
                    }
                    if (AHEAD > 0 && depth > AHEAD * ROUND) load_input(step, later < depth ? later : step * ROUND);
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * N; i++) {
                const int slot = i / 4 * 8 + i % 2;
                if (2 * t + slot >= tokens) continue;
                own_sums[(slot * schedule.held_tiles + held) * WARPS * 16 + i % 4 / 2 * 8] = sums[i / 4][i % 4];
            }
        }
        __syncthreads();
        const int output = first + tile * tile_outputs + row;
        if (token >= tokens || row >= tile_outputs || output >= outputs || !slots.has(token)) continue;
        float total = 0.f, second = 0.f;
#pragma unroll
        for (int each = 0; each < WARPS; each++) {
            total += held_sums[(sum * WARPS + each) * 16 + row];
            second += held_sums[(sum * WARPS + each) * 16 + (row | 8)];
        }
        apply_epilogue<1>(epilogue, slots.expert(), slots.result_row(token), first_output + output, {total}, {second});
    }
}
#endif
