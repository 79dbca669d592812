// How keys and values lie in a layer's cache, and what the three attention kernels share.
//
// A page holds, for each KV head, 32 tokens' keys and then their values, as f16 or as e4m3 if FP8. Both are in the
// order in which lanes hand them to the tensor cores, so a warp reads octet after octet and transposes nothing:
//   keys    [quarter][chunk of 32 dimensions][lane 4g + t]: 8 dimensions from 8t of token 8 (g / 2) + 2 quarter + g % 2
//   values  [dimension][token]
// That order of keys leaves lane 4g + t with the scores of tokens 8t to 8t + 7, just as its octets of values have them.
#pragma once
#include "head.cuh"

constexpr int PAGE_TOKENS = 32, CHUNKS = ceil_div(DIM, 32), PADDED_DIM = 32 * CHUNKS, GROUP = HEADS / KV_HEADS;
constexpr int SIDE_BYTES = PAGE_TOKENS * PADDED_DIM * (FP8 ? 1 : 2);  // one head's keys, or its values
constexpr float CACHE_FACTOR = FP8 ? E4M3_FACTOR : 1;                 // times what `load_octet` gives
constexpr float SCORE_FACTOR = SCALE * 1.44269504f;                   // scores are kept in units of log 2
constexpr float NO_SCORE = -1e30f;                                    // finite, so that differences of it are numbers

// The outputs of the projections, and what finishes their heads.
struct Projections {
    const void* of[3];      // queries, keys, values
    const float* norms[2];  // of queries and keys, where NORMED says so
    const float* frequencies;

    INLINE float load(int which, i64 row, int column) const {
        return load_value(Type(INPUTS[which]), of[which], row * INPUT_STRIDES[which] + column);
    }
};

INLINE i64 page_offset(int page, int kv_head) { return (i64(page) * KV_HEADS + kv_head) * 2 * SIDE_BYTES; }
INLINE int first_visible(int position) { return WINDOW ? larger(position - WINDOW + 1, 0) : 0; }

// To the nearest, and to the largest if beyond it.
INLINE u32 to_e4m3(float value) {
    const u32 bits = __float_as_uint(fminf(fabsf(value), 448) * 0x1p-120f);  // now with e4m3's exponent
    return (bits + 0x7ffff + (bits >> 20 & 1)) >> 20 | (__float_as_uint(value) >> 24 & 0x80);
}

// What reading a value back from the cache would give.
INLINE float as_cached(float value) {
    return f16_to_float(FP8 ? e4m3_pair(to_e4m3(value) << 8) : f16_pair(value, 0)) * CACHE_FACTOR;
}

INLINE void store_cached(u8* page, bool is_value, int token, int dimension, float value) {
    const int lane = (token / 8 * 2 + token % 2) * 4 + dimension / 8 % 4;
    const int key = ((token % 8 / 2 * CHUNKS + dimension / 32) * 32 + lane) * 8 + dimension % 8;
    const int index = is_value ? (PADDED_DIM + dimension) * PAGE_TOKENS + token : key;
    if (FP8) page[index] = to_e4m3(value);
    else store_value(F16, page, index, value);
}

// This lane's octet in the warp's read number `index` of a page's keys or values.
INLINE Octet load_octet(const u8* side, int index) {
    const int octet = index * 32 + lane_index();
    if (!FP8) return load_as<Octet>(side + octet * 16);
    const auto bytes = load_as<Vector<u32, 2>>(side + octet * 8);
    Octet pairs;
    UNROLL for (int i = 0; i < 4; i++)
        pairs.at[i] = e4m3_pair(__byte_perm(bytes.at[i / 2], 0, i % 2 ? 0x3424 : 0x1404));
    return pairs;
}

// One query's softmax so far. Four lanes share it, and each has its own part of `total`.
struct Softmax {
    float top = NO_SCORE, total = 0;

    // Takes in a lane's 8 scores (`half` picks row g or g + 8), of which those from `first` up to `stop` count.
    // Returns their weights; `shrink` is what earlier sums must be multiplied by.
    INLINE Octet add(const float (&products)[4][4], int half, bool masked, int first, int stop, float& shrink) {
        float scores[8], largest = top;
        UNROLL for (int i = 0; i < 8; i++)
            scores[i] = products[i / 2][half * 2 + i % 2] * (SCORE_FACTOR * CACHE_FACTOR);
        if (masked) {
            UNROLL for (int i = 0; i < 8; i++) scores[i] = first <= i && i < stop ? scores[i] : minus_infinity();
        }
        UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, scores[i]);
        largest = reduce_lanes<4>(largest, Largest());
        shrink = fast_exp2(top - largest);
        top = largest;
        total *= shrink;
        Octet weights;
        UNROLL for (int i = 0; i < 4; i++) {
            const float low = fast_exp2(scores[2 * i] - top), high = fast_exp2(scores[2 * i + 1] - top);
            total += low + high;
            weights.at[i] = f16_pair(low, high);
        }
        return weights;
    }
};
