// What the sampler's kernels share: process_logits.cu, top_k_top_p.cu and sample.cu. backends/reference.py is their
// twin.
// A row of logits is at most 1,024 chunks of the vocabulary. Their maxima let later passes skip nearly all of it.
#pragma once
#include "common.cuh"

constexpr int CHUNKS = ceil_div(VOCAB, CHUNK);
static_assert(CHUNKS <= 1024 && CHUNK % 32 == 0);

// A table of core/sampling.py, after the index of each span's first entry and of the last's end. Spans are those of
// process_logits.cu.
constexpr int SPANS = ceil_div(VOCAB, SPAN_TOKENS);

struct Table {
    i64 starts[SPANS + 1];
    struct { i64 token; double value; } entries[1];  // and more
};

// A sampled token and its logprob, then the likeliest tokens and theirs, in the host's memory.
struct SamplerOutput {
    int token;
    float logprob;
    struct { int token; float logprob; } top[MAX_LOGPROBS];
};

struct alignas(16) SamplingParams {
    SamplerOutput* output;  // null: nothing is sampled
    u64 seed;
    int top_k;
    int logprobs;  // how many of the best; -1 for no report at all
    float temperature, top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
    const Table *bias, *counts;  // or null
    const int* recent;
    const u32* allowed;  // or null
    int row, position, recent_size;
    short pending, more_pending;  // unless the first is 0: count `sampled_tokens[~pending]` too, and so many after it

    INLINE bool adjusted() const { return bias || counts || recent_size || pending || allowed; }
};

struct alignas(16) ChunkSummary {
    float top_logit;  // infinite if any logit is not finite
    float total;      // of exp(logit - top_logit)
    float top_score;
};

// What the kernels hand on, for one row.
struct alignas(16) Workspace {
    ChunkSummary chunks[1024];
    u64 best[1024];  // of each block of sample.cu
    float top_score, top_logit, log_total;
    u32 threshold;  // the key of the lowest scaled score that may be sampled
};

struct Args {
    const float* logits;
    float* scores;  // the logits after penalties, bias and mask, for the rows that have any
    const SamplingParams* params;
    Workspace* workspaces;
    u32* arrivals;  // zero between kernels
    int* sampled_tokens;    // for the next step's embedding
};

static_assert(sizeof(SamplingParams) == 96 && sizeof(Workspace) == WORKSPACE_BYTES);

// Keys are integers in the order of their floats.
INLINE u32 key_of(float value) {
    const u32 bits = __float_as_uint(__fadd_rn(value, 0.0f));  // minus zero becomes zero
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

INLINE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// The largest rank is the largest value, and among equals the lowest index.
INLINE u64 rank_of(float value, u32 index) { return u64(key_of(value)) << 32 | ~index; }
INLINE int index_of(u64 rank) { return ~u32(rank); }
