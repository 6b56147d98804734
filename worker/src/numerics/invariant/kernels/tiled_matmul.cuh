// The decode matmul for more than 8 tokens. A block takes a tile of tokens and matrix rows, which
// its warps share through shared memory.
//
// Its bits are those of `matmul.cuh`, where a sum is made of 16 partial sums: partial p takes runs
// p, p + 16, ... of the depth, and the partials are added in order. A block here has no room for
// all 16 at once. Its consumer warps form teams, each team takes one of the next few partials, and
// the block passes over the depth once for each such group.
#pragma once
#include "matmul.cuh"

#if DTYPE != FLOAT32
// `cuda/tiling.rs` chooses and explains the parameters.
template <int TOKENS_, int ROWS_, int WARP_TOKENS_, int WARP_ROWS_, int TEAMS_, int LOADER_WARPS, int STAGES_,
          int BLOCKS_PER_SM_>
struct Tiling {
    static constexpr int TOKENS = TOKENS_, ROWS = ROWS_, WARP_TOKENS = WARP_TOKENS_, WARP_ROWS = WARP_ROWS_;
    static constexpr int TEAMS = TEAMS_, STAGES = STAGES_, BLOCKS_PER_SM = BLOCKS_PER_SM_;
    // A span is a run for each team, side by side. It moves in chunks of 8 values.
    static constexpr int SPAN = TEAMS * RUN, CHUNKS = SPAN / 8;
    // A warp's sums are M by N results of `mma`.
    static constexpr int M = WARP_ROWS / 16, N = WARP_TOKENS / 8;
    // The consumers come first in a block, then the input's loaders, and then the weights'.
    static constexpr int TEAM_THREADS = TOKENS / WARP_TOKENS * (ROWS / WARP_ROWS) * 32;
    static constexpr int CONSUMERS = TEAMS * TEAM_THREADS, LOADERS = LOADER_WARPS * 32;
    static constexpr int THREADS = CONSUMERS + 2 * LOADERS;

    union Shared {
        struct {
            uint4 weights[STAGES][ROWS][CHUNKS];
            uint4 input[STAGES][TOKENS][CHUNKS];
        } ring;
        // The finished sums, padded so that a warp writes to 32 different banks.
        float sums[TOKENS][ROWS + 4];
    };
    static_assert(sizeof(Shared) == sizeof(Shared::ring), "the host counts only the ring");
    // These follow `Shared`, one for each team but the first.
    typedef Floats<4> Partials[M][N][TEAM_THREADS];
};

// Barrier 0 is that of `__syncthreads`.
enum Barrier { SPAN_LOADED = 1, PARTIALS_STORED };

template <int THREADS>
__device__ inline void synchronize(Barrier barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"((int)barrier), "n"(THREADS) : "memory");
}

// Eight lanes read half a run from each of two neighbouring rows. Odd rows have their halves
// swapped, which puts those in different banks.
__device__ inline int swizzle(int row, int chunk) { return chunk ^ (row & 1) * 4; }

// A loader's work: copies the spans of `rows` rows into the ring, in the order in which they are
// consumed and STAGES - 1 ahead. The ring's other rows feed only sums that nobody stores.
template <class T, int ROWS, class SourceRow>
__device__ inline void load_spans(uint4 (&ring)[T::STAGES][ROWS][T::CHUNKS], const Value* source, int rows,
                                  SourceRow source_row, int depth) {
    constexpr int STRIDE = T::LOADERS / T::CHUNKS, COPIES = ROWS / STRIDE;
    static_assert(STRIDE % 2 == 0 && ROWS % STRIDE == 0, "a thread's rows are swizzled alike");
    const int thread = (threadIdx.x - T::CONSUMERS) % T::LOADERS;
    const int first_row = thread / T::CHUNKS, chunk = thread % T::CHUNKS;
    u32 first_chunks[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
        first_chunks[i] = (u32)source_row(min(first_row + i * STRIDE, rows - 1)) * (depth / 8);
    }

    const int spans = (depth + T::SPAN - 1) / T::SPAN;
    u32 start = 0, stage = 0;
#pragma unroll 1
    for (int span = 0; span < spans + T::STAGES - 1; span++) {
        // Once all have met, the oldest span has arrived and the stage before it is free.
        if (span >= T::STAGES - 1) {
            await_own_copies<T::STAGES - 2>();
            synchronize<T::THREADS>(SPAN_LOADED);
        }
        if (span < spans) {
            const int column = start + chunk * 8;
            const uint4* from = (const uint4*)(source + min(column, depth - 8));
            const u32 to = shared_address(&ring[stage][first_row][swizzle(first_row, chunk)]);
#pragma unroll
            for (int i = 0; i < COPIES; i++) {
                if (rows == ROWS || first_row + i * STRIDE < rows) {
                    copy_async(to + i * STRIDE * sizeof(ring[0][0]), from + first_chunks[i], column < depth);
                }
            }
        }
        commit_copies();
        start = start + ROUND < depth ? start + ROUND : start % ROUND + T::SPAN;
        stage = stage + 1 < T::STAGES ? stage + 1 : 0;
    }
}

// Adds half a run to a warp's sums, with each column in the place that `matmul.cuh` gives it.
// `weights` and `input` point at the lane's chunk of its first row. The compiler must not know that
// `zero` is 0.
template <class T>
__device__ inline void multiply_half_run(float (&sums)[T::M][T::N][4], const uint4* weights, const uint4* input,
                                         u32 zero) {
    uint4 x[T::N];
#pragma unroll
    for (int n = 0; n < T::N; n++) x[n] = input[n * 8 * T::CHUNKS];
#pragma unroll
    for (int m = 0; m < T::M; m++) {
        const uint4 up = weights[m * 16 * T::CHUNKS], low = weights[(m * 16 + 8) * T::CHUNKS];
        // An operand needs neighbouring registers. The compiler would move the values there again
        // for every `mma`, but it keeps the result of an operation that it cannot see through.
        const u32 first[4] = {up.x | zero, low.x | zero, up.y | zero, low.y | zero};
        const u32 second[4] = {up.z | zero, low.z | zero, up.w | zero, low.w | zero};
#pragma unroll
        for (int n = 0; n < T::N; n++) mma(sums[m][n], first, x[n].x, x[n].y);
#pragma unroll
        for (int n = 0; n < T::N; n++) mma(sums[m][n], second, x[n].z, x[n].w);
    }
}

// Adds the teams' partial sums, in order, to the first team's totals.
template <class T>
__device__ inline void add_partials(float (&totals)[T::M][T::N][4], const float (&own)[T::M][T::N][4],
                                    typename T::Partials* others) {
    const int team = threadIdx.x / T::TEAM_THREADS, member = threadIdx.x % T::TEAM_THREADS;
    if (team > 0) {
#pragma unroll
        for (int i = 0; i < T::M * T::N; i++) {
            const int m = i / T::N, n = i % T::N;
            others[team - 1][m][n][member] = {own[m][n][0], own[m][n][1], own[m][n][2], own[m][n][3]};
        }
    }
    synchronize<T::CONSUMERS>(PARTIALS_STORED);
    if (team > 0) return;
#pragma unroll
    for (int i = 0; i < T::M * T::N; i++) {
        const int m = i / T::N, n = i % T::N;
#pragma unroll
        for (int j = 0; j < 4; j++) totals[m][n][j] += own[m][n][j];
#pragma unroll
        for (int other = 0; other < T::TEAMS - 1; other++) {
            const Floats<4> partial = others[other][m][n][member];
#pragma unroll
            for (int j = 0; j < 4; j++) totals[m][n][j] += partial.values[j];
        }
    }
}

// A consumer's work: multiplies the spans as they arrive, and leaves the sums in shared memory.
template <class T>
__device__ inline void consume_spans(typename T::Shared& shared, int depth) {
    const int team = threadIdx.x / T::TEAM_THREADS, warp = threadIdx.x % T::TEAM_THREADS / 32;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first_row = warp % (T::ROWS / T::WARP_ROWS) * T::WARP_ROWS;
    const int first_token = warp / (T::ROWS / T::WARP_ROWS) * T::WARP_TOKENS;
    const u32 zero = depth & 7;

    float totals[T::M][T::N][4] = {};
    u32 stage = 0;
    for (int pass_start = 0; pass_start < min(depth, ROUND); pass_start += T::SPAN) {
        float partials[T::M][T::N][4] = {};
#pragma unroll 1
        for (int start = pass_start; start < depth; start += ROUND) {
            synchronize<T::THREADS>(SPAN_LOADED);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int chunk = swizzle(g, team * 8 + half * 4 + t);
                multiply_half_run<T>(partials, &shared.ring.weights[stage][first_row + g][chunk],
                                     &shared.ring.input[stage][first_token + g][chunk], zero);
            }
            stage = stage + 1 < T::STAGES ? stage + 1 : 0;
        }
        add_partials<T>(totals, partials, (typename T::Partials*)(&shared + 1));
    }

    // Every consumer has reached the last barrier of `add_partials`, so the ring is free.
    if (team > 0) return;
#pragma unroll
    for (int i = 0; i < T::M * T::N * 4; i++) {
        const int m = i / 4 / T::N, n = i / 4 % T::N, j = i % 4;
        shared.sums[first_token + n * 8 + 2 * t + j % 2][first_row + m * 16 + g + j / 2 * 8] = totals[m][n][j];
    }
}

// The outputs of a tile. If they are paired, its rows are their first rows and then their second.
struct TileOutputs {
    int first;
    int count;
};

// Applies the epilogue to COUNT neighbouring outputs at a time.
template <class T, int COUNT, class Rows>
__device__ inline void store_tile(const typename T::Shared& shared, Rows slots, int tokens, TileOutputs outputs,
                                  const EpilogueArgs& epilogue) {
    for (int i = threadIdx.x * COUNT; i < tokens * outputs.count; i += T::THREADS * COUNT) {
        const int slot = i / outputs.count, row = i % outputs.count;
        if (outputs.first + row >= epilogue.outputs) continue;
        const auto first = *(const Floats<COUNT>*)&shared.sums[slot][row];
        const auto second = *(const Floats<COUNT>*)&shared.sums[slot][row + T::ROWS - outputs.count];
        apply_epilogue<COUNT>(epilogue, slots.expert(), slots.result_row(slot), outputs.first + row, first.values, second.values);
    }
}

// Multiplies the first `tokens` slots, at most T::TOKENS, by one tile of the matrix's rows. `Rows`
// is as in `matmul.cuh`, with all these slots taken. `depth` must be a multiple of 8.
template <class T, class Rows>
__device__ inline void tiled_matmul(const Value* input, const Value* matrix, Rows slots, int tokens, int depth,
                                    int tile, const EpilogueArgs& epilogue) {
    extern __shared__ __align__(128) uint4 tile_memory[];
    auto& shared = *(typename T::Shared*)tile_memory;
    const int count = epilogue.is_paired() ? T::ROWS / 2 : T::ROWS;
    const TileOutputs outputs = {tile * count, count};

    if (threadIdx.x < T::CONSUMERS) {
        consume_spans<T>(shared, depth);
    } else if (threadIdx.x < T::CONSUMERS + T::LOADERS) {
        await_inputs();
        load_spans<T>(shared.ring.input, input, tokens, [&](int slot) { return slots.input_row(slot); }, depth);
    } else {
        // The weights have loaders of their own, which fill their ring before the input is ready.
        auto matrix_row = [&](int row) {
            const int output = min(outputs.first + (row < count ? row : row - count), epilogue.outputs - 1);
            return row < count ? output : epilogue.outputs + output;
        };
        load_spans<T>(shared.ring.weights, matrix, T::ROWS, matrix_row, depth);
    }
    await_inputs();
    __syncthreads();

    if (epilogue.is_aligned_to_8()) {
        store_tile<T, 8>(shared, slots, tokens, outputs, epilogue);
    } else {
        store_tile<T, 1>(shared, slots, tokens, outputs, epilogue);
    }
}
#endif
