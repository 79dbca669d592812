// Applies penalties, biases and the mask, and sums up each chunk. The blocks of row y share output y, and each takes
// a span of WARPS chunks at a time.
#include "sampling.cuh"

static_assert(SPAN_TOKENS == WARPS * CHUNK);
constexpr u32 IN_TABLE = 1u << 31;  // a token of the prompt is penalised, though its count is 0

template <class Action> INLINE void for_entries(const Table* table, int span, Action action) {
    if (!table) return;
    for (int i = table->starts[span] + threadIdx.x; i < table->starts[span + 1]; i += THREADS)
        action(table->entries[i].token - span * SPAN_TOKENS, table->entries[i].value);
}

// Adds the bias and the count of each of a span's tokens to zeros.
INLINE void look_up(const Args& args, const SamplingParams& params, int span, float* biases, u32* counts) {
    for_entries(params.bias, span, [&](int at, float bias) { biases[at] = bias; });
    for_entries(params.counts, span, [&](int at, u32 count) { atomicAdd(&counts[at], IN_TABLE | count); });
    const auto count = [&](int token) {
        if (const u32 at = token - span * SPAN_TOKENS; at < SPAN_TOKENS) atomicAdd(&counts[at], 1u);
    };
    for (int i = threadIdx.x; i < params.recent_size; i += THREADS) count(params.recent[i]);
    if (const int i = THREADS - 1 - threadIdx.x; params.pending && i <= params.more_pending)
        count(larger(args.sampled_tokens[~params.pending + i], 0));
}

INLINE float score_of(const SamplingParams& params, float logit, float bias, u32 counted) {
    if (!counted) return logit + bias;
    const float penalty = params.repetition_penalty, count = counted & ~IN_TABLE;
    const float cost = count > 0 ? params.presence_penalty + params.frequency_penalty * count : 0;
    return (logit > 0 ? logit / penalty : __fmul_rn(logit, penalty)) + (bias - cost);
}

INLINE void process(const Args& args, const SamplingParams& params, int span) {
    const i64 row = params.row;
    const float* logits = args.logits + row * STRIDE;
    float* scores = args.scores + row * STRIDE;
    const int chunk = span * WARPS + warp_index(), first = chunk * CHUNK + lane_index();

    float own[CHUNK / 32], top_logit = minus_infinity();
    UNROLL for (int i = 0; i < CHUNK / 32; i++)
        own[i] = first + 32 * i < VOCAB ? logits[first + 32 * i] : minus_infinity();
    UNROLL for (int i = 0; i < CHUNK / 32; i++)
        if (first + 32 * i < VOCAB) top_logit = isfinite(own[i]) ? fmaxf(top_logit, own[i]) : -minus_infinity();
    top_logit = reduce_lanes(top_logit, Largest());
    float total = 0, top_score = top_logit;
    if (params.logprobs >= 0) {
        UNROLL for (int i = 0; i < CHUNK / 32; i++) total += expf(own[i] - top_logit);
        total = reduce_lanes(total, Sum());
    }

    if (params.adjusted()) {
        __shared__ float biases[SPAN_TOKENS];
        __shared__ u32 counts[SPAN_TOKENS];
        const int at = first - span * SPAN_TOKENS;
        bool allowed[CHUNK / 32];
        UNROLL for (int i = 0; i < CHUNK / 32; i++) {
            const int token = first + 32 * i;
            allowed[i] = token < VOCAB && (!params.allowed || params.allowed[token / 32] >> token % 32 & 1);
            biases[at + 32 * i] = counts[at + 32 * i] = 0;
        }
        __syncthreads();
        look_up(args, params, span, biases, counts);
        __syncthreads();
        top_score = minus_infinity();
        UNROLL for (int i = 0; i < CHUNK / 32; i++) {
            const float adjusted = score_of(params, own[i], biases[at + 32 * i], counts[at + 32 * i]);
            const float score = allowed[i] ? adjusted : minus_infinity();
            if (first + 32 * i < VOCAB) scores[first + 32 * i] = score;
            top_score = fmaxf(top_score, score);
        }
        top_score = reduce_lanes(top_score, Largest());
    }
    if (lane_index() == 0 && chunk < CHUNKS) args.workspaces[row].chunks[chunk] = {top_logit, total, top_score};
}

KERNEL(5) {
    let_next_kernel_start();
    const SamplingParams params = args.params[blockIdx.y];
    wait_for_inputs();
    if (!params.output) return;
    ROLLED for (int span = blockIdx.x; span * WARPS < CHUNKS; span += gridDim.x) process(args, params, span);
}
