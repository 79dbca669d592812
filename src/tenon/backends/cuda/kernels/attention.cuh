// What the attention kernels share.
#pragma once
#include "fp8_activations.cuh"
#include "norm_rope.cuh"
#include "kv_cache.cuh"

constexpr int GROUP = HEADS / KV_HEADS, WIDTHS[] = {HEADS * DIM, KV_HEADS * DIM};  // of a row's queries and keys
constexpr float LOG2_E = 1.44269504f, SCORE_FACTOR = SCALE * LOG2_E;  // scores are kept in units of log 2
constexpr float NO_SCORE = -1e30f;                                    // finite, so that differences of it are numbers

// The outputs of the projections, and what finishes their heads.
struct QkvInputs {
    const void* of[3];      // queries if HAS_QUERIES; keys and values if HAS_KEYS
    const float* biases[3];  // where BIASED says that the matmul has left its bias to be added
    const float* norms[3];  // where NORMED says that each head has one, or SPANNED that all heads share one
    const float* query_scales;  // one for each row, unless QUERY_SCALE_STRIDE is 0
    const float *frequencies, *axes;
    const int* mrope_positions;  // if MROPE: where each row's M-RoPE positions are in `token_inputs`, or -1
    const float* token_inputs;

    // N neighbouring outputs of a projection.
    template <int N> INLINE Vector<float, N> projected(int which, i64 row, int column) const {
        auto values = load_values<N>(Type(INPUTS[which]), of[which], row * INPUT_STRIDES[which] + column);
        if (!BIASED[which]) return values;
        const auto bias = load_values<N>(F32, biases[which], column);
        UNROLL for (int i = 0; i < N; i++) values.at[i] += bias.at[i];
        return values;
    }

    // With the weight of a norm that spans the heads. Its factor is in `scales`.
    INLINE float load(int which, i64 row, int column) const {
        const float value = projected<1>(which, row, column).at[0];
        return SPANNED[which] ? value * norms[which][column] : value;
    }

    // By the whole block: what multiplies all of a row's queries, keys and values. Warps take turns at pieces of the
    // row, so a norm's sum has one order for any number of them.
    INLINE Vector<float, 4> scales(i64 row) const {
        Vector<float, 4> scales = {QUERY_SCALE_STRIDE ? query_scales[row * QUERY_SCALE_STRIDE] : 1, 1, 1};
        if constexpr (SPANNED[0] || SPANNED[1]) {
            constexpr int PIECE = 8 * 32, PIECES = ceil_div(larger(WIDTHS[0], WIDTHS[1]), PIECE);
            __shared__ float sums[2][PIECES];
            float squares[2][ceil_div(PIECES, WARPS)] = {};
            const auto for_pieces = [&](auto action) {
                UNROLL for (int which = 0; which < 2; which++)
                    UNROLL for (int turn = 0; turn < ceil_div(PIECES, WARPS); turn++)
                        if (SPANNED[which] && turn * WARPS * PIECE < WIDTHS[which])
                            action(which, turn * WARPS + warp_index(), squares[which][turn]);
            };
            for_pieces([&](int which, int piece, float& own) {
                const int column = piece * PIECE + lane_index() * 8;
                UNROLL for (float x : projected<8>(which, row, smaller(column, WIDTHS[which] - 8)).at) own += x * x;
                own = column < WIDTHS[which] ? own : 0;
            });
            for_pieces([&](int which, int piece, float own) {
                own = reduce_lanes(own, Sum());
                if (lane_index() == 0 && piece < PIECES) sums[which][piece] = own;
            });
            __syncthreads();
            UNROLL for (int which = 0; which < 2; which++) {
                float sum = 0;
                UNROLL for (int i = 0; i < PIECES; i++)
                    if (SPANNED[which] && i * PIECE < WIDTHS[which]) sum += sums[which][i];
                if (SPANNED[which]) scales.at[which] *= rsqrtf(sum * (1.0f / WIDTHS[which]) + EPS[which]);
            }
        }
        return scales;
    }

    INLINE void fill(RopeAngles& angles, i64 row, int position) const {
        angles.fill(frequencies, position,
                    MROPE && mrope_positions[row] >= 0 ? token_inputs + mrope_positions[row] : nullptr, axes);
    }
};

// What only some layers have.
struct Extras {
    i64 window_entry;
    const float* sinks;  // if SINKS
    const float* bias;   // [row, HEADS, EXTENT], unless that is 0
    float* output_scales;  // these two are for an output of FP8_LINES, in which a head is a line
    i64 output_rows;

    INLINE const float* bias_of(i64 row, int head) const { return bias + row * BIAS_STRIDE + head * EXTENT; }
    INLINE Fp8Rows fp8_rows(void* output) const { return {static_cast<u8*>(output), output_scales, output_rows}; }
};

// `anchor` is the position whose window the token has.
INLINE int first_visible(int position, int anchor) {
    const int in_window = WINDOW ? larger(anchor - WINDOW + 1, 0) : 0;
    return FIRST ? larger(in_window, smaller(FIRST, position)) : in_window;
}

struct alignas(8) Span {
    int first, stop;
};

enum MaskType { CAUSAL_MASK, BIDIRECTIONAL_MASK, SHARED_MASK, SYMMETRIC_MASK };  // as `Mask` in core/ir/ops.py

// The keys that one of a tile's tokens sees. `spans` has each row's bidirectional span, or the row alone.
template <int MASK> INLINE Span visible_keys(const Span* spans, const Tile& tile, int token) {
    const int position = tile.position + token;
    if (MASK == CAUSAL_MASK) return {first_visible(position, position), position + 1};
    const Span span = spans[tile.row + token];
    const int stop = MASK == SYMMETRIC_MASK && WINDOW ? smaller(span.stop, position + WINDOW) : span.stop;
    return {first_visible(position, MASK == SHARED_MASK ? span.first : position), stop};
}

// Of a lane's 8 values, zeroes those that may never have been stored.
INLINE Octet keep_stored(Octet octet, int first, int stop) {
    const Octet unstored = keep_first(octet, FIRST ? first : 0);
    UNROLL for (int i = 0; i < 4; i++) octet.at[i] ^= unstored.at[i];
    return keep_first(octet, stop);
}

// One query's bias for a lane's 8 keys, of which the first is `distance` behind it.
struct Bias {
    float of[8];

    INLINE void load(const float* bias, int distance) {
        UNROLL for (int i = 0; i < 8; i++) of[i] = 0 <= distance - i && distance - i < EXTENT ? bias[distance - i] : 0;
    }

    INLINE void add_to(float (&qk)[4][4], int half) const {
        UNROLL for (int i = 0; i < 8; i++) qk[i / 2][half * 2 + i % 2] += of[i] * (1 / SCALE);
    }
};

// One query's online softmax. Four lanes share it, and each has its own part of `total`.
struct Softmax {
    float max_score = NO_SCORE, total = 0;

    // Takes in a lane's 8 scores (`half` picks row g or g + 8), of which those from `first` up to `stop` count.
    // Returns their weights; `rescale` is what earlier sums must be multiplied by.
    INLINE Octet add(const float (&qk)[4][4], int half, bool masked, int first, int stop, float& rescale) {
        float scores[8], largest = max_score;
        UNROLL for (int i = 0; i < 8; i++) scores[i] = qk[i / 2][half * 2 + i % 2] * SCORE_FACTOR;
        if (masked) {
            UNROLL for (int i = 0; i < 8; i++) scores[i] = first <= i && i < stop ? scores[i] : minus_infinity();
        }
        UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, scores[i]);
        largest = reduce_lanes<4>(largest, Largest());
        rescale = fast_exp2(max_score - largest);
        max_score = largest;
        total *= rescale;
        Octet weights;
        UNROLL for (int i = 0; i < 4; i++) {
            const float low = fast_exp2(scores[2 * i] - max_score), high = fast_exp2(scores[2 * i + 1] - max_score);
            total += low + high;
            weights.at[i] = f16_pair(low, high);
        }
        return weights;
    }
};

// One output of a softmax that is merged from parts. `part(i, max_score, total, acc)` reads one.
struct MergedSoftmax {
    float max_score = NO_SCORE, total = 0, acc = 0;

    template <int N, class Part> INLINE void add(Part part) {
        float max_scores[N], totals[N], values[N], largest = max_score;
        UNROLL for (int i = 0; i < N; i++) part(i, max_scores[i], totals[i], values[i]);
        UNROLL for (int i = 0; i < N; i++) largest = fmaxf(largest, max_scores[i]);
        const float rescale = fast_exp2(max_score - largest);
        max_score = largest, total *= rescale, acc *= rescale;
        UNROLL for (int i = 0; i < N; i++) {
            const float weight = fast_exp2(max_scores[i] - max_score);
            total += totals[i] * weight, acc += values[i] * weight;
        }
    }
};

// What a prefill kernel leaves for merge_split_kv.cu: one query's softmax over one split, at [split, token, head].
struct SplitPartial {
    float max_score, total;
    int splits;  // that the query's keys were worth
    alignas(8) float acc[DIM];
};

// The arguments that all the prefill kernels have.
struct PrefillArgs {
    void* output;
    const u16* queries;  // [row, HEADS, PADDED_DIM], as store_kv.cu leaves them
    const u8* cache;
    const void* tiles;  // or splits
    const int* block_tables;
    Extras extras;
    const Span* spans;       // unless the mask is causal
    SplitPartial* partials;  // if SPLIT
    TileSplits tile_splits;  // if SPLIT
    const u8* compressed;    // these two are for compressed_rows.cuh
    const float* chosen;
};
