// Activations in FP8: e4m3 codes, with an f32 scale for each 128 columns of a row.
//
// The codes are [128 columns, row], each of these a line as e4m3_lines.cuh describes. The scales are in the same order.
#pragma once
#include <ptx_fp8.cuh>

#include "e4m3_lines.cuh"

struct Fp8Rows {
    u8* codes;
    float* scales;
    i64 rows;  // a multiple of 128

    INLINE u8* line(int unit, u32 row) const { return codes + (unit * rows + row) * LINE_BYTES; }
    INLINE float* scale(int unit, u32 row) const { return scales + unit * rows + row; }
};

// The scale of 128 values, given their largest magnitude.
INLINE float scale_for(float largest) { return fmaxf(largest, 0x1p-60f) * (1.0f / 448); }

template <int N> INLINE float largest_size(const Vector<float, N>& values) {
    float largest = 0;
    UNROLL for (float value : values.at) largest = fmaxf(largest, fabsf(value));
    return largest;
}

// The codes of four or eight neighbouring columns, as a line has them.
template <int N> INLINE Vector<u32, N / 4> e4m3_words(const Vector<float, N>& values, float scale) {
    const float inverse = __fdividef(1, scale);
    const auto bytes = [&](int i) { return e4m3_bytes(values.at[i] * inverse, values.at[i + 2] * inverse); };
    Vector<u32, N / 4> words;
    UNROLL for (int i = 0; i < N; i += 4) words.at[i / 4] = bytes(i) | bytes(i + 1) << 16;
    return words;
}

// Four lanes round one line of a row. `pair_at(i)` gives columns 2t and 2t + 1 of its octet i, as `mma` leaves them.
template <class PairAt> INLINE void store_fp8_line(const Fp8Rows& to, u32 row, int unit, PairAt pair_at, bool wanted) {
    Vector<float, 2> pairs[16];
    float largest = 0;
    UNROLL for (int i = 0; i < 16; i++) pairs[i] = pair_at(i), largest = fmaxf(largest, largest_size(pairs[i]));
    const float scale = scale_for(reduce_lanes<4>(largest, Largest())), inverse = __fdividef(1, scale);
    const auto bytes = [&](int i) { return e4m3_bytes(pairs[i].at[0] * inverse, pairs[i].at[1] * inverse); };
    const int t = lane_index() % 4;
    UNROLL for (int octet = 0; octet < 4; octet += 2) {  // lane t stores chunk t
        Octet words, piece;
        UNROLL for (int i = 0; i < 4; i++) words.at[i] = bytes(4 * i + octet) | bytes(4 * i + octet + 1) << 16;
        words = transpose_words(words);
        UNROLL for (int i = 0; i < 4; i++)
            piece.at[i] = __byte_perm(words.at[i % 2 * 2], words.at[i % 2 * 2 + 1], i < 2 ? 0x5140 : 0x7362);
        if (wanted) store_as(to.line(unit, row) + e4m3_octet_offset(row, 4 * t + octet), piece);
    }
    if (wanted && t == 0) *to.scale(unit, row) = scale;
}

// A warp rounds neighbouring columns of a row to FP8, in whole lines. A lane stores its own if they are `wanted`.
template <int N>
INLINE void store_fp8(const Fp8Rows& to, u32 row, u32 column, const Vector<float, N>& values, bool wanted) {
    const float own = largest_size(values);
    const float scale = scale_for(N == 4 ? __uint_as_float(largest_in_warp(__float_as_uint(own)))
                                         : reduce_lanes<128 / N>(own, Largest()));
    if (!wanted) return;
    u8* const line = to.line(column / 128, row);
    store_as(line + e4m3_octet_offset(row, column % 128 / 8) + column % 8, e4m3_words(values, scale));
    if (column % 128 == 0) *to.scale(column / 128, row) = scale;
}
