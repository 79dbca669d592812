// Writes the device's layout, padded with zeros. `source.at(row, column)` has the eight weights from there on: whether
// they exist, each one's `value` or `code`, and the `factor` and the `multiple` of their scale (0) or offset (1).
// A factor is the bits of a SCALE_TYPE.
#pragma once
#include "weight_layout.cuh"

template <class Source> INLINE void pack_dense(u8* matrix, const Source& source, int tile, int unit, int lane) {
    for (int row = tile * 16 + lane / 8; row < tile * 16 + 16; row += 4) {
        const int column = unit * UNIT_COLUMNS + lane % 8 * 8;
        const auto from = source.at(row, column);
        Vector<float, 8> values;
        UNROLL for (int i = 0; i < 8; i++) values.at[i] = from.exists() && column + i < COLUMNS ? from.value(i) : 0;
        store_values(Type(HALF), matrix, i64(row) * PADDED_COLUMNS + column, values);
    }
}

// BITS of each of this lane's codes, from bit `lowest` up.
template <int BITS, class Source>
INLINE void pack_plane(u8* plane, const Source& source, int tile, int unit, int lane, int lowest) {
    using Words = Plane<BITS>;
    for (int first = 0; first < CHUNKS; first += Words::CHUNKS_IN_WORD) {
        Vector<u32, Words::WORDS> words = {};
        UNROLL for (int octet = 0; octet < 2 * Words::CHUNKS_IN_WORD; octet++) {
            const int column = unit * UNIT_COLUMNS + (first + octet / 2) * 32 + lane % 4 * 8;
            const auto from = source.at(tile * 16 + octet % 2 * 8 + lane / 4, column);
            UNROLL for (int i = 0; i < 8; i++) {
                const u32 bits = from.exists() ? from.code(i) >> lowest & ((1 << BITS) - 1) : 0;
                const int at = Words::first_bit(octet * 4 + i / 2);
                const u32 in_byte = CODEBOOK == E2M1 ? e2m1_in_byte(bits, at % 8) : bits << at % 8;
                words.at[at / 16] |= in_byte << ((at & 8) + i % 2 * 16);
            }
        }
        Words::store(plane, first, lane, words);
    }
}

template <class Source> INLINE void pack_scales(u8* to, const Source& source, int tile, int unit, int lane) {
    for (int index = lane; index < ENTRIES * FIELDS * 2; index += 32) {
        const int lower = index % 2, which = index / 2 % FIELDS, entry = index / (2 * FIELDS);
        const auto from = source.at(tile * 16 + lower * 8 + entry % 8, unit * UNIT_COLUMNS + entry / 8 * GROUP);
        const u32 factor = from.exists() ? from.factor(which) : 0;
        if (TWO_LEVEL && SCALE_TYPE == F32) {
            to[ENTRIES_AT + index] = from.exists() ? from.multiple(which) : 0;
            const int column = entry / 8 * GROUP, own = column / FACTOR_COLUMNS * 16 + index % 16;
            if (column % FACTOR_COLUMNS == 0) store_as(to + FACTORS_AT + 4 * own, factor);
        } else if (TWO_LEVEL) {
            to[ENTRIES_AT + index] = 128 + (from.exists() ? from.multiple(which) : 0);
            if (entry < 8) store_as<u16>(to + FACTORS_AT + 2 * index, factor);
        } else if (SCALE_TYPE == F32) {
            store_as(to + ENTRIES_AT + 4 * index, factor);
        } else {
            const float shifted = to_float(BF16, factor) * (which ? 1 : 1 << SCALE_SHIFT);
            store_as<u16>(to + ENTRIES_AT + 2 * index, SCALE_TYPE == BF16 ? f16_pair(shifted, 0) : factor);
        }
    }
}

// A warp writes one unit.
template <class Source> INLINE void pack_unit(u8* matrix, const Source& source, int tile, int unit) {
    const int lane = lane_index();
    if constexpr (DENSE) {
        pack_dense(matrix, source, tile, unit, lane);
    } else {
        u8* to = matrix + unit_offset(tile, unit);
        pack_plane<smaller(LOW_BITS, 8)>(to, source, tile, unit, lane, 0);
        if (HIGH_BITS) pack_plane<larger(HIGH_BITS, 1)>(to + HIGH_AT, source, tile, unit, lane, LOW_BITS);
        pack_scales(to + scales_gap(unit), source, tile, unit, lane);
    }
}

// The codebook of E2M1 holds doubled values.
INLINE u32 mxfp4_factor(u32 power) { return f16_pair(exp2f(power - 128.0f), 0); }
