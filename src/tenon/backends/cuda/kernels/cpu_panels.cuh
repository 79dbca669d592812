// Reads single fields out of the CPU's layouts, which cpu/kernels/panel_int.h and panel_float.h describe.
// A panel has PANEL_ROWS rows, and is a run of spans of SPAN columns. In plain floats a span is one column.
#pragma once
#include "pack_weights.cuh"

constexpr bool IS_FP8 = CODEBOOK == E4M3, IS_NVFP4 = CODEBOOK == E2M1 && TWO_LEVEL;
// The CPU holds the zero point of a long span as the multiple of each 32 columns' minimum.
constexpr bool POINT_IS_MULTIPLE = ZERO_POINTS && SCALE_BITS;
constexpr int GROUPS = TWO_LEVEL ? SPAN / GROUP : POINT_IS_MULTIPLE ? SPAN / 32 : 1;
constexpr int SCALE_QUADS = GROUPS / 4 * FIELDS, VECTOR_BYTES = 4 * LANES;

constexpr int low_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
constexpr int low_vectors(int quads, int bits) { return ceil_div(quads * low_bits(bits), 8); }
constexpr int vectors(int quads, int bits) {
    return low_vectors(quads, bits) + ceil_div(quads * (bits - low_bits(bits)), 8);
}

constexpr int MINIMUMS_AT = PANEL_ROWS * (POWER_SCALE ? 1 : FACTOR_BYTES), MULTIPLES_AT = FIELDS * MINIMUMS_AT;
constexpr int CODES_AT = MULTIPLES_AT + (GROUPS > 1 ? PANEL_ROWS * 4 * vectors(SCALE_QUADS, SCALE_BITS) : 0);

// A lane's four integers of a quad, a byte for each.
template <int QUADS, int BITS> INLINE u32 read_quad(const u8* first, u32 quad, u32 lane) {
    const auto field = [&](int start, u32 width) {
        const u32 word = load_as<u32>(first + (start + quad * width / 8) * VECTOR_BYTES + 4 * lane);
        return word >> quad * width % 8 & ((1u << width) - 1) * 0x01010101u;
    };
    constexpr int LOW = low_bits(BITS), HIGH = larger(BITS - LOW, 0);
    return field(0, LOW) | (HIGH ? field(low_vectors(QUADS, BITS), HIGH) << LOW : 0);
}

// Eight neighbouring weights of a row.
struct InSpan {
    const u8* span;  // null in the padding
    u32 row, column;  // within it

    INLINE bool exists() const { return span; }

    INLINE float value(int i) const {
        const u32 interleaved = row / (2 * LANES) * (2 * LANES) + row % LANES * 2 + row / LANES % 2;
        return load_value(Type(SOURCE), span, i * PANEL_ROWS + (SOURCE == BF16 ? interleaved : row));
    }

    INLINE u32 code(int i) const {
        if (IS_FP8) return span[(4 + column + i) * PANEL_ROWS + row];
        if (IS_NVFP4)
            return load_as<u32>(span + (8 + column / 8 * 4) * PANEL_ROWS + 4 * row) >> 4 * i & 15;
        const u32 quad = column % 32 / 8 * 2 + i / 4, lane = row % LANES;
        const u32 unit = column / 32 * (PANEL_ROWS / LANES) + row / LANES;
        const u32 four = read_quad<8, CODE_BITS>(span + CODES_AT + unit * vectors(8, CODE_BITS) * VECTOR_BYTES,
                                                 PAIRED ? quad / 2 * 2 + lane / 2 : quad,
                                                 PAIRED ? lane % 2 * 2 + quad % 2 : lane);
        return (four >> i % 4 * 8 & 255) ^ (SIGNED_CODES ? 128 : 0);
    }

    INLINE u32 factor(int which) const {
        if (POWER_SCALE) return mxfp4_factor(span[row]);
        if (POINT_IS_MULTIPLE && which)
            return SCALE_TYPE == F32 ? __float_as_uint(multiple(1)) : to_pair(Type(SCALE_TYPE), multiple(1), 0);
        const u8* const at = span + which * MINIMUMS_AT + FACTOR_BYTES * row;
        return SCALE_TYPE == F32 ? load_as<u32>(at) : load_as<u16>(at);
    }

    INLINE int multiple(int which) const {
        if (IS_NVFP4) return span[(4 + column / 16) * PANEL_ROWS + row];
        const u32 index = which * GROUPS + column / GROUP;
        const u8* first = span + MULTIPLES_AT + row / LANES * vectors(SCALE_QUADS, SCALE_BITS) * VECTOR_BYTES;
        const u32 quad = read_quad<SCALE_QUADS, SCALE_BITS>(first, index / 4, row % LANES);
        return int(quad >> index % 4 * 8 & 255) - SCALE_ZERO;
    }
};
