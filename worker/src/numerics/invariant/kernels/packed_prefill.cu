// The kernels of a packed matrix besides the decode matmuls: for prompts, embeddings and permutations.
#include "packed_prefill.cuh"
#include "sequence.cuh"

// For short chunks. There must be a multiple of TILE_TOKENS tokens.
extern "C" __global__ void __launch_bounds__(128)
packed_prefill_matmul(const Value* input, PackedMatrix matrix, Value* sums, int width) {
    await_inputs();
    packed_tile_matmul(input, matrix, WholeTile{}, sums, width);
}

// For long ones. Writes `rows` rows from `first_tile` on. A warp takes a block.
extern "C" __global__ void dequantize(PackedMatrix matrix, int first_tile, int rows, Value* dense) {
    await_inputs();
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int number = (blockIdx.x * blockDim.x + threadIdx.x) / 32, tile = first_tile + blockIdx.y;
    if (number >= matrix.blocks()) return;
    const PackedBlock block = {matrix.block(tile, number), g};
    const float2 factors = {matrix.factor(tile, 2 * g), matrix.factor(tile, 2 * g + 1)};
    // All loads come before the first store, which the compiler would not move them past.
    uint2 pairs[4 * CHUNKS];
    Group groups[2];
#pragma unroll
    for (int pair = 0; pair < 4 * CHUNKS; pair++) {
        if (pair * 8 % GROUP == 0) block.groups(groups, pair * 8 / GROUP, factors);
        pairs[pair] = block.weights(t, pair, groups);
    }
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; i++) {
        const int pair = i / 2 * 4, row = blockIdx.y * TILE_ROWS + 2 * g + i % 2;
        const int column = number * BLOCK_COLUMNS + PackedBlock::column_of(t, pair);
        if (row >= rows || column >= matrix.depth) continue;
        auto own = [&](int offset) { return i % 2 ? pairs[pair + offset].y : pairs[pair + offset].x; };
        Value* to = dense + (size_t)row * matrix.depth + column;
        if (GROUP == 16) {
            *(uint2*)to = {own(0), own(1)};
            *(uint2*)(to + 16) = {own(2), own(3)};
        } else {
            *(uint4*)to = {own(0), own(1), own(2), own(3)};
        }
    }
}

// One block per token writes its row of the table. `order` is null unless the table is permuted.
extern "C" __global__ void look_up_rows(Batch batch, PackedMatrix table, const i64* order, Value* hidden) {
    launch_dependents();
    await_inputs();
    const int id = batch.token_id(blockIdx.x), tile = id / TILE_ROWS, row = id % TILE_ROWS;
    const float factor = table.factor(tile, row);
    for (int i = threadIdx.x; i < HIDDEN / 2; i += blockDim.x) {
        const int number = i / (BLOCK_COLUMNS / 2), lane = i % 4, pair = i % (BLOCK_COLUMNS / 2) / 4;
        const PackedBlock block = {table.block(tile, number), row / 2};
        const int column = PackedBlock::column_of(lane, pair);
        Group groups[2];
        block.groups(groups, column / GROUP, {factor, factor});
        const uint2 both = block.weights(lane, pair, groups);
        for (int side = 0; side < 2; side++) {
            const int stored = number * BLOCK_COLUMNS + column + side;
            hidden[(size_t)blockIdx.x * HIDDEN + (order ? order[stored] : stored)].bits =
                (row % 2 ? both.y : both.x) >> 16 * side;
        }
    }
}

// Puts a row of the input in the order of a permuted matrix's columns. `experts` is null, or each
// row's expert, and `rows_per_input` rows are then made of one.
extern "C" __global__ void
permute_columns(const Value* input, const i64* orders, const int* experts, int rows_per_input, int depth, Value* permuted) {
    launch_dependents();
    await_inputs();
    const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= depth) return;
    const i64 source = orders[(size_t)(experts ? experts[row] : 0) * depth + column];
    permuted[(size_t)row * depth + column] = input[(size_t)(row / rows_per_input) * depth + source];
}
