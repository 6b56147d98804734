// The sending side of a small all-gather, which any kernel that computes a rank's part can do.
//
// Each 16 bits of the part travel in a word of their own, under the low half of the exchange's
// number. A word arrives whole or not at all, so there is no flag and no fence. Two slots alternate:
// a rank that has gathered one exchange knows that every peer has read the one before.
#pragma once
#include "common.cuh"

// A mailbox starts with its two slots.
__device__ inline u32* slot_of(u32* mailbox, u32 number) { return mailbox + number % 2 * SLOT_WORDS; }

struct Put {
    // The mailboxes that peers read. There are none if the part is not to be sent.
    u32* const* outboxes;
    // The exchange's number is `*counted + index`, so that a graph holds none.
    const u32* counted;
    int outbox_count;
    int index;
    // The part's columns, and the one that the kernel calls its first.
    int columns;
    int first_column;

    __device__ u32 number() const { return __ldcg(counted) + index; }

    __device__ void store(int word, u32 bits) const {
        const u32 own = number();
#pragma unroll 1
        for (int i = 0; i < outbox_count; i++) ((volatile u32*)slot_of(outboxes[i], own))[word] = own << 16 | bits;
    }

    __device__ void send(int row, int column, float value) const {
        if (outbox_count == 0) return;
        const u32 own = number(), bits = __float_as_uint(value);
#pragma unroll 1
        for (int i = 0; i < outbox_count; i++) {
            uint2* words = (uint2*)slot_of(outboxes[i], own) + row * columns + first_column + column;
            asm volatile("st.volatile.global.v2.u32 [%0], {%1, %2};" ::"l"(words), "r"(own << 16 | bits & 0xffff),
                         "r"(own << 16 | bits >> 16));
        }
    }

#if DTYPE != FLOAT32
    __device__ void send(int row, int column, Value value) const {
        if (outbox_count > 0) store(row * columns + first_column + column, value.bits);
    }
#endif
};
