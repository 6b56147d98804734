// The kernels of our own exchange. Every word that crosses cards has one writer, and none is atomic.
#include "prefetch.cuh"
#include "put.cuh"

typedef unsigned short u16;

// A peer that is in step answers sooner, even with its logits over four lanes. After this long a
// wait also reads the host's flags, which takes the link from the data.
constexpr u64 PROMPT_NANOSECONDS = 250000;
constexpr u64 LONGEST_SLEEP_NANOSECONDS = 100000;

// What ends a wait for a peer that never answers.
struct Deadline {
    // In host memory: whether the host has aborted, and whether a wait has timed out.
    u32* flags;
    u64 limit;

    // If it gives up, what follows computes nonsense, which the host discards.
    template <class Poll>
    __device__ void wait(Poll has_arrived) const {
        if (has_arrived()) return;
        for (const u64 start = nanoseconds(); !has_arrived();) {
            const u64 waited = nanoseconds() - start;
            if (waited < PROMPT_NANOSECONDS) continue;
            if (*(volatile u64*)flags != 0) return;
            if (waited > limit) {
                ((volatile u32*)flags)[1] = 1;
                __threadfence_system();
                return;
            }
            __nanosleep(min(waited / 64, LONGEST_SLEEP_NANOSECONDS));
        }
    }
};

// Where each rank's columns start in a row of the result, in units of 16 bits, and then its end.
struct Starts {
    int of_rank[MAX_RANKS + 1];
};

// Sends a part whose kernel did not. Its rows are `pitch` apart, and have `units` each.
extern "C" __global__ void send_part(Put put, const u16* part, int rows, int units, int pitch) {
    launch_dependents();
    await_inputs();
    const int word = blockIdx.x * blockDim.x + threadIdx.x;
    if (word < rows * units) put.store(word, part[word / units * pitch + word % units]);
}

// A tag has 16 bits, so a word that stays unused would one day pass for a new one. Now and then an
// exchange rewrites some of those past its own, and so all of them long before their tags come round.
__device__ inline void refresh_unused_words(const Put& put, int used) {
    constexpr int PERIOD = 64, AT_ONCE = 1024, ROUNDS = SLOT_WORDS / AT_ONCE;
    static_assert(PERIOD * ROUNDS <= 1 << 15 && (ROUNDS & (ROUNDS - 1)) == 0);
    // Two exchanges in a row reach both slots.
    const u32 number = put.number();
    if (number % PERIOD >= 2) return;
    const int first = number / PERIOD % ROUNDS * AT_ONCE;
    for (int word = max(first, used) + threadIdx.x; word < first + AT_ONCE; word += blockDim.x) put.store(word, 0);
}

// Each rank's part has `blocks` blocks, in which a thread takes four words. Further blocks ask for
// the next matmul's weights meanwhile. `inboxes` are the other ranks', of which a real group awaits all.
extern "C" __global__ void
gather_parts(Put put, Deadline deadline, u32* const* inboxes, const __grid_constant__ Starts starts, int ranks, int rank,
             int awaited, int blocks, const u16* part, int rows, int pitch, u16* whole, Prefetch next) {
    launch_dependents();
    const int peer = blockIdx.x / blocks, first = (blockIdx.x % blocks * blockDim.x + threadIdx.x) * 4;
    if (peer >= ranks) {
        await_inputs();
        return next.request(blockIdx.x - ranks * blocks);
    }
    const int start = starts.of_rank[peer], units = starts.of_rank[peer + 1] - start;
    const int count = min(rows * units - first, 4);
    u32 words[4];
    if (peer == rank) {
        await_inputs();
        if (blockIdx.x % blocks == 0) refresh_unused_words(put, rows * units);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (i < count) words[i] = part[(first + i) / units * pitch + (first + i) % units];
        }
    } else if (count > 0) {
        const u32 number = put.number();
        const int writer = peer - (peer > rank);
        const u32* from = slot_of(inboxes[writer], number) + first;
        await_inputs();
        deadline.wait([&] {
            asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "l"(from));
            bool is_new = true;
#pragma unroll
            for (int i = 0; i < 4; i++) is_new &= i >= count || words[i] >> 16 == (u16)number;
            return is_new || writer >= awaited;
        });
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (i < count) whole[(size_t)((first + i) / units) * starts.of_rank[ranks] + start + (first + i) % units] = words[i];
    }
}

// Adds to one of the rank's counts, and tells each of `outboxes` in its word `at`. No later kernel
// starts before it has ended.
extern "C" __global__ void advance_count(u32* count, int amount, u32* const* outboxes, int outbox_count, int at) {
    await_inputs();
    const u32 value = *count += amount;
    __threadfence_system();
    for (int i = 0; i < outbox_count; i++) ((volatile u32*)outboxes[i])[at] = value;
}

// Waits until word `at` of each inbox, which may wrap, is `lead` past one of the rank's own counts.
extern "C" __global__ void await_counts(Deadline deadline, const u32* count, int lead, u32* const* inboxes, int at) {
    await_inputs();
    const u32 target = *count + lead;
    const volatile u32* theirs = inboxes[threadIdx.x] + at;
    deadline.wait([&] { return (int)(*theirs - target) >= 0; });
    __threadfence_system();
}
