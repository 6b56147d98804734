// The arithmetic of decoding with a packed matrix, which all its kernels share.
//
// Tensor cores multiply the codes themselves, and a group's scale is applied to its float32 sum, so
// no weight is rounded. A sum is made of PARTIALS partial sums: partial p takes blocks p,
// p + PARTIALS, ... of the depth, and the partials are added in order. So no bit depends on the
// kernel, on the other tokens or on the other rows.
#pragma once
#include "epilogue.cuh"
#include "packed.cuh"

constexpr int GROUPS = BLOCK_COLUMNS / GROUP;
// The padding puts the rows that are read together in different banks.
typedef Value InputRow[BLOCK_COLUMNS + (GROUP == 16 ? 16 : 32)];
typedef unsigned char Block[BLOCK_BYTES];

// FP8 and nested scales take several instructions each. The four lanes of a row then divide that work,
// and exchange the results here. `[group][g]` has two rows' scales, and then any minimums.
constexpr bool SHARES_GROUPS = SCALE >= SCALE_E4M3 && GROUPS >= 4;
typedef Floats<OFFSET == MINIMUM ? 4 : 2> GroupPair;
typedef GroupPair SharedGroups[SHARES_GROUPS ? GROUPS : 1][8];

template <class Tiling, int BYTES>
__device__ inline typename Tiling::Shared& shared_memory() {
    static_assert(sizeof(typename Tiling::Shared) == BYTES, "the host counts the same");
    extern __shared__ __align__(128) unsigned char packed_memory[];
    return *(typename Tiling::Shared*)packed_memory;
}

// The rows of a thread block: TILES tiles, of which with a gate the first half are the gate's and
// the second half `up`'s.
template <int TILES>
struct TileRange {
    const PackedMatrix& matrix;
    int part;

    __device__ bool is_paired() const { return TILES > 1 && matrix.halves == 2; }
    __device__ int own_tiles() const { return is_paired() ? TILES / 2 : TILES; }
    __device__ int tile(int m) const {
        const bool is_up = m >= own_tiles();
        const int own = min(part * own_tiles() + (is_up ? m - own_tiles() : m), matrix.half_tiles() - 1);
        return is_up ? matrix.half_tiles() + own : own;
    }

    // Applies the factors and the epilogue to `sum_of(slot, m, row)`, on all the block's threads.
    template <class Rows, class Sum>
    __device__ void finish(Rows slots, int tokens, const EpilogueArgs& epilogue, Sum sum_of) const {
        const int outputs = own_tiles() * TILE_ROWS;
        for (int i = threadIdx.x; i < tokens * outputs; i += blockDim.x) {
            const int slot = is_paired() ? i / (TILES * TILE_ROWS / 2) : i / (TILES * TILE_ROWS);
            const int own = i - slot * outputs, m = own / TILE_ROWS, row = own % TILE_ROWS;
            if (part * outputs + own >= matrix.half_rows) continue;
            auto sum = [&](int m) { return with_factor(sum_of(slot, m, row), matrix.factor(tile(m), row)); };
            const float second = is_paired() ? sum(TILES / 2 + m) : 0.f;
            apply_epilogue<1>(epilogue, slots.expert(), slots.result_row(slot), part * outputs + own, {sum(m)}, {second});
        }
    }
};

// A warp's partial sums for M tiles and TOKENS tokens, which is a power of two.
template <int M, int TOKENS>
struct WarpSums {
    static constexpr int N = (TOKENS + 7) / 8;
    // As `mma` leaves them, where row g is a tile's row 2g, and row g + 8 the next one.
    float totals[M][N][4] = {};

    __device__ void add(const Block* blocks, const InputRow* input, SharedGroups* shared) {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        if (SHARES_GROUPS) share_groups(blocks, shared);
        Group groups[M][2];
        float sums[M][N][4], input_sums[N][4];
        uint4 x[N];
#pragma unroll
        for (int column = 0; column < BLOCK_COLUMNS; column += 16) {
            const bool starts_group = column % GROUP == 0, is_second = column % CHUNK != 0;
            u32 a[M][4];
#pragma unroll
            for (int m = 0; m < M; m++) {
                const PackedBlock block = {blocks[m], g};
                if (starts_group) load_groups(groups[m], block, shared[m], column / GROUP);
                const uint2 left = block.operands(t, column / 8, groups[m]);
                const uint2 right = block.operands(t, column / 8 + 1, groups[m]);
                a[m][0] = left.x, a[m][1] = left.y, a[m][2] = right.x, a[m][3] = right.y;
            }
#pragma unroll
            for (int n = 0; n < N; n++) {
                if (!is_second) x[n] = load_chunk(input[(n * 8 + g) % TOKENS] + column);
                auto multiply = [&](float (&to)[4], const u32 (&weights)[4], bool from_zero) {
                    if (from_zero) to[0] = to[1] = to[2] = to[3] = 0.f;
                    mma(to, weights, is_second ? x[n].z : x[n].x, is_second ? x[n].w : x[n].y);
                };
                constexpr u32 ONES = twice(ONE);
                if (OFFSET == MINIMUM) multiply(input_sums[n], {ONES, ONES, ONES, ONES}, starts_group);
#pragma unroll
                for (int m = 0; m < M; m++) {
                    if (SCALE == NO_SCALE) {
                        multiply(totals[m][n], a[m], false);
                    } else {
                        multiply(sums[m][n], a[m], starts_group);
                        if ((column + 16) % GROUP == 0) add_group(totals[m][n], groups[m], sums[m][n], input_sums[n]);
                    }
                }
            }
        }
    }

    __device__ void operator+=(const WarpSums& other) {
#pragma unroll
        for (int i = 0; i < M * N * 4; i++) totals[i / 4 / N][i / 4 % N][i % 4] += other.totals[i / 4 / N][i / 4 % N][i % 4];
    }

    // Calls `use(token, m, both)` for each of the lane's sums of rows 2g and 2g + 1.
    template <class Use>
    __device__ void for_each(Use use) const {
#pragma unroll
        for (int i = 0; i < M * N * 2; i++) {
            const int m = i / 2 / N, n = i / 2 % N, token = n * 8 + threadIdx.x % 4 * 2 + i % 2;
            if (TOKENS >= 8 || token < TOKENS) use(token, m, float2{totals[m][n][i % 2], totals[m][n][2 + i % 2]});
        }
    }

private:
    // The lane's four pairs of a chunk.
    __device__ static uint4 load_chunk(const Value* chunk) {
        const Value* own = chunk + PackedBlock::column_of(threadIdx.x % 4, 0);
        if (GROUP != 16) return *(const uint4*)own;
        const uint2 first = *(const uint2*)own, second = *(const uint2*)(own + 16);
        return {first.x, first.y, second.x, second.y};
    }

    // The minimums also take away what the operands have added to the codes.
    __device__ static void decode_groups(Group (&rows)[2], const PackedBlock& block, int group) {
        block.groups(rows, group);
        for (Group& row : rows) row.minimum = fmaf(-CODE_BIAS, row.scale, row.minimum);
    }

    // Puts what neighbouring lanes store in different banks.
    __device__ static int swizzle(int g, int t) { return g ^ (OFFSET == MINIMUM ? 2 * t : t / 2 * 4); }

    __device__ static void share_groups(const Block* blocks, SharedGroups* shared) {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < M * GROUPS / 4; i++) {
            const int m = i / (GROUPS / 4), group = i % (GROUPS / 4) * 4 + t;
            Group rows[2];
            decode_groups(rows, {blocks[m], g}, group);
            GroupPair both;
#pragma unroll
            for (int j = 0; j < sizeof(both) / 4; j++) both.values[j] = j < 2 ? rows[j].scale : rows[j - 2].minimum;
            shared[m][group][swizzle(g, t)] = both;
        }
        __syncwarp();
    }

    __device__ static void load_groups(Group (&rows)[2], const PackedBlock& block, const SharedGroups& shared, int group) {
        decode_groups(rows, block, group);
        if (!SHARES_GROUPS) return;
        const GroupPair both = shared[group][swizzle(block.g, group % 4)];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            rows[row].scale = both.values[row];
            if constexpr (OFFSET == MINIMUM) rows[row].minimum = both.values[2 + row];
        }
    }

    __device__ static void add_group(float (&totals)[4], const Group (&rows)[2], const float (&sums)[4],
                                     const float (&input_sums)[4]) {
#pragma unroll
        for (int i = 0; i < 4; i += TOKENS == 1 ? 2 : 1) {
            totals[i] = fmaf(rows[i / 2].scale, sums[i], totals[i]);
            if (OFFSET == MINIMUM) totals[i] = fmaf(rows[i / 2].minimum, input_sums[i], totals[i]);
        }
    }
};
