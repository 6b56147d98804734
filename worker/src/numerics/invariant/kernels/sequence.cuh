// What a pass knows of its rows. The structs are checked against those in `cuda/abi.rs`.
#pragma once
#include "common.cuh"

#if FP8_CACHE
typedef unsigned char Cached;
#else
typedef Value Cached;
#endif

struct TokenCount {
    int token;
    int count;
};

struct TokenBias {
    int token;
    float bias;
};

struct Sequence {
    // `HeadLayout` says where a head lies in a page.
    Cached* const* pages;
    // Those of sliding-window layers. An entry behind the window must not be read.
    Cached* const* window_pages;
    // The last token, whether the row has ended, how many blocks of a span with drafts have sampled,
    // and then the EOS tokens.
    i64* state;
    // For each token of the vocabulary, whether the row holds it. Null without a penalty.
    bool* seen;
    // The forced tokens, and then the banned ones.
    const i64* constrained_tokens;
    // A bit for each token of the vocabulary, set if it is allowed. Null without a grammar.
    const u32* mask;
    // The distinct tokens that the row has generated, from entry 1 on. Entry 0 counts them. Null
    // without a presence or frequency penalty.
    TokenCount* counts;
    const TokenBias* biases;
    u64 seed;
    // The token's position, or in a prefill the last token's.
    int position;
    // The span of the row's positions that this pass computes.
    int first;
    int last;
    // Whether it only fills a decode pass up to its graph's size. All other fields are then 0.
    int is_padding;
    int index;
    // The input token, or -1 for the one in `state`.
    int input_token;
    int pad_token;
    int eos_count;
    int forced_count;
    int banned_count;
    int bias_count;
    // Whether a later launch samples it, once its mask is known.
    int holds_logits;
    // Whether its token leaves the row's state as it is.
    int is_trial;
    // Whether the span's inputs after the first are drafts.
    int has_drafts;
    int draws;
    // A filter that is off has the value 0, or for `top_p` and `typical_p` 1.
    int top_k;
    float penalty;
    float presence_penalty;
    float frequency_penalty;
    float temperature;
    float top_p;
    float min_p;
    float typical_p;
    // The row's state in linear attention.
    float* recurrent_state;
    // With drafts, the span's `StateUpdate`s as [positions, layers], which the state does not take yet.
    float* state_updates;
    // The time, row and column of each of the prompt's tokens. Null where they are its position.
    const i64* mrope_positions;
    // A decode step's RoPE position, on every axis.
    int rope_position;
    // Whether RoPE takes its long frequencies.
    int uses_long_rope;
};

// A prefill is one sequence's positions from the start of a page, padded to whole pages. A decode
// pass has a sequence for each token, and those of one row's span are neighbours.
struct Batch {
    const Sequence* sequences;
    // The chunk's tokens. Null in a decode pass.
    const i64* prompt;
    // The last position that each of those sees in a layer that sees whole pictures. Null without any.
    const i64* last_visible;

    __device__ const Sequence& sequence(int token) const { return sequences[prompt ? 0 : token]; }
    __device__ bool is_padding(int token) const {
        return prompt ? sequences->first + token > sequences->last : sequences[token].is_padding;
    }
    __device__ int position(int token) const {
        return prompt ? min(sequences->first + token, sequences->last) : sequences[token].position;
    }
    // How many tokens of its span come before a token.
    __device__ int offset(int token) const { return position(token) - sequence(token).first; }
    __device__ i64 token_id(int token) const {
        if (prompt) return prompt[offset(token)];
        return sequences[token].input_token >= 0 ? sequences[token].input_token : sequences[token].state[0];
    }
    __device__ int rope_position_of(int token, int axis) const {
        if (!prompt) return sequences[token].rope_position;
        return sequences->mrope_positions ? (int)sequences->mrope_positions[3 * position(token) + axis]
                                          : position(token);
    }
};
