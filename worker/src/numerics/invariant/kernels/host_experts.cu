// Brings the experts that a pass has chosen from host memory to the card, with no help from the host.
//
// Each expert has one place (see `expert_places.cuh`), so the host holds only what the card does not.
// One that is used clearly more than the least used on the card trades places with it.
#include "common.cuh"

constexpr int NONE = -1;
// What a pass leaves of an expert's count of uses.
constexpr float DECAY = 1.f - 1.f / 256;
// A swap writes as much as it reads, so it must gain more than chance would give.
constexpr float SWAP_RATIO = 1.25f, SWAP_MARGIN = 1.f;

struct ExpertTable {
    int* places;
    // How many passes have needed each expert lately.
    float* uses;
    int experts;
    int residents;
    u64 expert_bytes;
};

// The weights of a segment's experts, `bytes` for each.
struct ExpertSegment {
    char* residents;
    char* host;
    char* staging;
    u64 bytes;
};

// Reads the expert at a place in host memory, counted from the first there. It is staged, unless it
// trades places with a resident.
struct Move {
    int host;
    int resident;
};

struct Moves {
    int count;
    Move all[MAX_EXPERTS];
};

struct ReadCounts {
    u64 layers;
    u64 needed;
    u64 missed;
    u64 swapped;
    u64 bytes;
    // The time of the copies before the latest, and that one's start and end.
    u64 nanoseconds;
    u64 started;
    u64 ended;
};

// One warp updates the table for a pass's picks, and lists the moves that make it true.
extern "C" __global__ void __launch_bounds__(32)
place_experts(ExpertTable table, const int* picks, int pick_count, Moves* moves, ReadCounts* counts) {
    __shared__ bool is_needed[MAX_EXPERTS];
    __shared__ int places[MAX_EXPERTS];
    __shared__ float uses[MAX_EXPERTS];
    const int lane = threadIdx.x;
    launch_dependents();
    for (int expert = lane; expert < table.experts; expert += 32) is_needed[expert] = false;
    __syncwarp();
    await_inputs();
    for (int pick = lane; pick < pick_count; pick += 32) is_needed[__ldcg(picks + pick)] = true;
    __syncwarp();
    for (int expert = lane; expert < table.experts; expert += 32) {
        places[expert] = __ldcg(table.places + expert);
        table.uses[expert] = uses[expert] = __ldcg(table.uses + expert) * DECAY + is_needed[expert];
    }
    __syncwarp();

    int needed = 0, missed = 0, swapped = 0;
    for (int first = 0; first < table.experts; first += 32) {
        const bool is_own_needed = first + lane < table.experts && is_needed[first + lane];
        needed += __popc(__ballot_sync(ALL_LANES, is_own_needed));
        u32 misses = __ballot_sync(ALL_LANES, is_own_needed && places[first + lane] >= table.residents);
        for (; misses; misses &= misses - 1) {
            // Counts are not negative, so their bits have their order.
            u32 least = ~0u, victim = ~0u;
            for (int other = lane; other < table.experts; other += 32) {
                const bool may_leave = places[other] < table.residents && !is_needed[other];
                if (may_leave && __float_as_uint(uses[other]) < least) least = __float_as_uint(uses[other]), victim = other;
            }
            const bool leads = least == __reduce_min_sync(ALL_LANES, least);
            victim = __reduce_min_sync(ALL_LANES, leads ? victim : ~0u);
            const int expert = first + __ffs(misses) - 1, place = places[expert];
            const bool swaps = victim != ~0u && uses[expert] > uses[victim] * SWAP_RATIO + SWAP_MARGIN;
            __syncwarp();
            if (lane == 0) {
                moves->all[missed] = {place - table.residents, swaps ? places[victim] : NONE};
                if (swaps) {
                    table.places[expert] = places[expert] = places[victim];
                    table.places[victim] = places[victim] = place;
                }
            }
            __syncwarp();
            missed++, swapped += swaps;
        }
    }
    if (lane != 0) return;
    moves->count = missed;
    const ReadCounts old = *counts;
    const u64 now = nanoseconds();
    *counts = {old.layers + 1, old.needed + needed, old.missed + missed, old.swapped + swapped,
               old.bytes + missed * table.expert_bytes, old.nanoseconds + (old.ended - old.started), now, now};
}

// Each word has one thread, which is why a swap needs no room of its own.
template <class Word>
__device__ inline void move_words(char* host, char* card, u64 bytes, bool swaps) {
    // A warp's reads are whole lines of host memory, wherever the expert starts.
    const i64 skew = (u64)host % 128 / sizeof(Word), words = bytes / sizeof(Word);
    for (i64 word = blockIdx.x * blockDim.x + threadIdx.x - skew; word < words; word += gridDim.x * blockDim.x) {
        if (word < 0) continue;
        Word *far = (Word*)host + word, *near = (Word*)card + word;
        const Word value = __ldcg(far);
        if (swaps) __stcg(far, __ldcg(near));
        *near = value;
    }
}

// Both addresses are a multiple of `bytes` past an aligned one.
__device__ inline void move(char* host, char* card, u64 bytes, bool swaps) {
    if (bytes % sizeof(uint4) == 0) return move_words<uint4>(host, card, bytes, swaps);
    move_words<unsigned char>(host, card, bytes, swaps);
}

// Stages all of a layer's `count` experts in host memory.
extern "C" __global__ void stage_experts(const ExpertSegment* segments, int segment_count, int count) {
    await_inputs();
    for (int number = 0; number < segment_count; number++) {
        const ExpertSegment segment = segments[number];
        move(segment.host, segment.staging, count * segment.bytes, false);
    }
}

extern "C" __global__ void
move_experts(const ExpertSegment* segments, int segment_count, const Moves* moves, ReadCounts* counts) {
    await_inputs();
    launch_dependents();
    const int count = __ldcg(&moves->count);
    for (int index = 0; index < count; index++) {
        const int place = __ldcg(&moves->all[index].host), resident = __ldcg(&moves->all[index].resident);
        for (int number = 0; number < segment_count; number++) {
            const ExpertSegment segment = segments[number];
            const bool swaps = resident != NONE;
            char* host = segment.host + place * segment.bytes;
            char* card = swaps ? segment.residents + resident * segment.bytes : segment.staging + place * segment.bytes;
            move(host, card, segment.bytes, swaps);
        }
    }
    if (count == 0) return;
    __syncthreads();
    if (threadIdx.x == 0) atomicMax(&counts->ended, nanoseconds());
}
