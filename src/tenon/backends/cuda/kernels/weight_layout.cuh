// How a weight matrix lies in device memory, and how a warp turns a piece of it into operands for the tensor cores.
//
// A tile is 16 rows, a unit is UNIT_COLUMNS columns of a tile, and a chunk is 32 columns of a unit. Of a chunk,
// lane 4g + t takes the octet at column 8t of row g (`upper`) and of row g + 8 (`lower`).
//
// 16-bit matrices are row-major, as cuBLAS wants them. In a quantised one, a weight is
// value(code) * scale + offset, and each unit is one run of bytes:
//   the codes' LOW_BITS, then their HIGH_BITS, each a plane in the order in which lanes read them,
//   but for E4M3 a line for each row, as e4m3_lines.cuh describes;
//   for each GROUP columns and each g: the scales of rows g and g + 8, then their offsets if OFFSET;
//   if TWO_LEVEL those are bytes, and for each g follow the factors that multiply them.
//   NVFP4's bytes are E4M3, and it has factors for each 64 columns.
// But in device memory, a tile of E4M3 has all its units' codes and then their scales, as bulk copies of the codes
// are slower if they straddle the cache's lines.
// With ZERO_POINTS the offsets are those, and a weight is (code - zero point) * scale.
// Scales of the SCALE_TYPE F32 stay so. Those of BF16 become f16 times 2^SCALE_SHIFT, which holds all from 2^-27 to 63:
// the products with smaller ones vanish in f16 anyway. Their values are divided by as much.
// The units of IQ1 to IQ3 are in grid_layout.cuh.
#pragma once
#include "e4m3_lines.cuh"
#include "grid_layout.cuh"

enum Codebook { LINEAR, IQ4, E2M1, E4M3 };

constexpr bool DENSE = LOW_BITS == 16;
constexpr int UNIT_COLUMNS = DENSE ? 64 : 128, CHUNKS = UNIT_COLUMNS / 32, UNITS = ceil_div(COLUMNS, UNIT_COLUMNS);
constexpr int PADDED_COLUMNS = UNITS * UNIT_COLUMNS;
constexpr int SCALE_SHIFT = SCALE_TYPE == BF16 ? 10 : 0, FIELDS = OFFSET ? 2 : 1, ENTRIES = 8 * UNIT_COLUMNS / GROUP;
constexpr int ENTRY_BYTES = FIELDS * (TWO_LEVEL ? 2 : SCALE_TYPE == F32 ? 8 : 4);
constexpr int HIGH_AT = 256 * LOW_BITS, ENTRIES_AT = HIGH_AT + 256 * HIGH_BITS;
constexpr int FACTORS_AT = ENTRIES_AT + ENTRIES * ENTRY_BYTES, FACTOR_BYTES = SCALE_TYPE == F32 ? 4 : 2;
constexpr int FACTOR_COLUMNS = SCALE_TYPE == F32 ? 64 : 128, FACTORS = 16 * FIELDS * 128 / FACTOR_COLUMNS;
static_assert(HAS_GRID || UNIT_BYTES == (DENSE ? 2048 : FACTORS_AT + (TWO_LEVEL ? FACTORS * FACTOR_BYTES : 0)));

// A lane's 8 pairs of codes in one chunk. A pair has the same bits of a word's low half and of its high half.
template <int BITS> struct Plane {
    static constexpr int WORDS = larger(BITS / 2, 1), CHUNKS_IN_WORD = BITS == 1 ? 2 : 1;
    static constexpr u32 MASK = ((1u << BITS) - 1) * 0x10001;
    static constexpr bool IN_LINES = BITS == 8 && CODEBOOK == E4M3;
    Vector<u32, WORDS> words;

    // Of pair i, counting through the words' low halves. Narrow codes of pairs 0 and 1 are alike in their bytes.
    static constexpr int first_bit(int i) { return BITS * (BITS < 8 ? (i & ~3) | i % 2 * 2 | i / 2 % 2 : i); }

    static INLINE int offset(int chunk, int lane) { return (chunk / CHUNKS_IN_WORD * 32 + lane) * WORDS * 4; }

    // If IN_LINES, where the octet of row g lies, or that of the `lower` row.
    static INLINE int line_offset(int chunk, int lane, int lower) {
        return (lane / 4 + 8 * lower) * LINE_BYTES + e4m3_octet_offset(lane / 4, 4 * chunk + lane % 4);
    }

    INLINE Plane(const u8* plane, int chunk, int lane) {
        if constexpr (IN_LINES) {
            UNROLL for (int lower = 0; lower < 2; lower++) {
                const auto octet = load_as<Vector<u32, 2>>(plane + line_offset(chunk, lane, lower));
                words.at[2 * lower] = octet.at[0], words.at[2 * lower + 1] = octet.at[1];
            }
        } else {
            words = load_as<Vector<u32, WORDS>>(plane + offset(chunk, lane));
            words.at[0] >>= chunk % CHUNKS_IN_WORD * 8;
        }
    }

    static INLINE void store(u8* plane, int chunk, int lane, const Vector<u32, WORDS>& words) {
        if constexpr (IN_LINES) {
            UNROLL for (int i = 0; i < WORDS; i++)
                store_as(plane + line_offset(chunk, lane, i / 2) + i % 2 * 4, words.at[i]);
        } else {
            store_as(plane + offset(chunk, lane), words);
        }
    }

    // Pair i moved to `bit`, with other pairs still around it.
    INLINE u32 pair_at(int i, int bit) const {
        const u32 word = words.at[first_bit(i) / 16];
        const int from = first_bit(i) % 16;
        return from >= bit ? word >> (from - bit) : word << (bit - from);
    }
};

// Four IQ4 codes to four bytes: the codebook's values plus 128.
INLINE u32 look_up(u32 codes) {
    const u32 first = __byte_perm(0x3f2d1801, 0x766a5d4f, codes & 0x7777);
    const u32 second = __byte_perm(0xa6998d81, 0xf1d9c5b5, codes & 0x7777);
    return __byte_perm(first, second, and_or(codes >> 1, 0x4444, 0x3210));
}

// A byte holds two E2M1 codes. The first has its sign and its size where an f16's high byte has them.
constexpr u32 e2m1_in_byte(u32 code, bool is_second) {
    const u32 sign = code >> 3, size = code & 7;
    return is_second ? size << 4 | sign : sign << 7 | size << 1;
}

// Read as f16, a bare code is (value(code) + BARE_ZERO) * 2^bit_shift / BARE_FACTOR. We hold twice E2M1's values.
constexpr float BARE_FACTOR = CODEBOOK == E4M3 ? 1 : CODEBOOK == E2M1 ? 1 << 15 : 1 << 24;
constexpr int BARE_ZERO = CODEBOOK == IQ4 ? 128 : ZERO;

struct Fragment {
    Octet upper, lower;
};

// A lane's codes in one chunk of a quantised unit, which may be in shared or in global memory.
struct PlaneCodes {
    Plane<smaller(LOW_BITS, 8)> low;
    Plane<larger(HIGH_BITS, 1)> high;

    INLINE PlaneCodes(const u8* unit, int chunk, int lane)
        : low(unit, chunk, lane), high(unit + (HIGH_BITS ? HIGH_AT : 0), chunk, lane) {}

    // Leaving half of the codes where they are in their bytes saves a shift.
    static constexpr int bit_shift(int i) { return CODEBOOK == LINEAR ? i / 2 % 2 * LOW_BITS % 8 : 0; }

    // Pair i, with nothing around it but `more`.
    INLINE u32 bare(int i, u32 more = 0) const {
        if constexpr (CODEBOOK == E4M3) {
            return e4m3_pair(low.pair_at(i, 8));
        } else if constexpr (CODEBOOK == LINEAR) {
            const int bit = bit_shift(i), high_bit = bit + LOW_BITS;
            const u32 pair = and_or(low.pair_at(i, bit), low.MASK << bit, more);
            return HIGH_BITS ? and_or(high.pair_at(i, high_bit), high.MASK << high_bit, pair) : pair;
        } else if constexpr (CODEBOOK == E2M1) {
            const u32 word = low.words.at[i / 4 % low.WORDS];
            const u32 bytes = i % 4 < 2 ? word : blend(0x80808080, word << 7, word >> 3);
            return (i % 2 ? bytes : bytes << 8) & 0x8e008e00;
        } else {
            const u32 word = low.words.at[i / 4 % low.WORDS];
            const u32 bytes = __byte_perm(look_up(word), look_up(word >> 16), 0x400 + low.first_bit(i % 4) / 4 * 0x101);
            return and_or(bytes, 0x00ff00ff, more);
        }
    }

    // Linear codes of up to 7 bits, as bf16.
    INLINE Fragment added_to_128() const {
        Fragment sums;
        UNROLL for (int i = 0; i < 8; i++) {
            u32 pair = and_or(low.pair_at(i, 0), low.MASK, 0x43004300);
            if (HIGH_BITS) pair = and_or(high.pair_at(i, LOW_BITS), high.MASK << LOW_BITS, pair);
            (i < 4 ? sums.upper : sums.lower).at[i % 4] = pair;
        }
        return sums;
    }

    // value(code) for pair i, as exact f16.
    INLINE u32 values(int i) const {
        if constexpr (CODEBOOK == E4M3) return bare(i);
        if constexpr (CODEBOOK == E2M1) return pair_multiply(bare(i), 0x78007800);
        return pair_subtract(bare(i, power_plus(bit_shift(i), 0)), power_plus(bit_shift(i), BARE_ZERO));
    }

    // The same for linear codes, less any `zero_point`, and over 2^SCALE_SHIFT.
    INLINE u32 shifted_values(int i, u32 zero_point) const {
        constexpr u32 SIGNS = 0x80008000, SHIFT = (SCALE_SHIFT << 10) * 0x10001u, FACTOR = 0x3c003c00 - SHIFT;
        u32 start = (power_plus(bit_shift(i), ZERO) - SHIFT) | SIGNS;
        if constexpr (ZERO_POINTS) start = pair_multiply_add(zero_point, FACTOR | SIGNS, start);
        return pair_multiply_add(bare(i, power_plus(bit_shift(i), 0)), FACTOR, start);
    }
};

template <bool IS_GRID, bool BARE> struct CodesOf { using Type = PlaneCodes; };
template <bool BARE> struct CodesOf<true, BARE> { using Type = OwnGridCodes<BARE>; };
using Codes = CodesOf<HAS_GRID, false>::Type;
using BareCodes = CodesOf<HAS_GRID, true>::Type;

// The scales of one of a unit's groups, then the offsets, as pairs of f16 for rows g and g + 8.
INLINE Vector<u32, FIELDS> load_scales(const u8* unit, int group, int g) {
    if constexpr (HAS_GRID) return {load_grid_scales(unit, group, g)};
    const u8* entry = unit + ENTRIES_AT + (group * 8 + g) * ENTRY_BYTES;
    if constexpr (!TWO_LEVEL) return load_as<Vector<u32, FIELDS>>(entry);
    auto fields = load_as<Vector<u32, FIELDS>>(unit + FACTORS_AT + g * 4 * FIELDS);
    const u32 bytes = OFFSET ? load_as<u32>(entry) : load_as<u16>(entry);
    UNROLL for (int field = 0; field < FIELDS; field++) {
        const u32 sums = __byte_perm(bytes, power_plus(0, 0), field ? 0x5352 : 0x5150);
        fields.at[field] = pair_multiply(pair_subtract(sums, power_plus(0, 128)), fields.at[field]);
    }
    return fields;
}

// Where the scales are F32: a group's, or if TWO_LEVEL their factors, for rows g and g + 8.
INLINE Vector<float, 2 * FIELDS> load_floats(const u8* unit, int group, int g) {
    using Floats = Vector<float, 2 * FIELDS>;
    const int index = (TWO_LEVEL ? group * GROUP / FACTOR_COLUMNS : group) * 8 + g;
    return load_as<Floats>(unit + (TWO_LEVEL ? FACTORS_AT : ENTRIES_AT) + index * sizeof(Floats));
}

// NVFP4's bytes for the same, as a pair.
INLINE u32 load_multiples(const u8* unit, int group, int g) {
    return e4m3_pair(__byte_perm(load_as<u16>(unit + ENTRIES_AT + (group * 8 + g) * ENTRY_BYTES), 0, 0x1404));
}

// Scales and offsets as floats: [field][lower].
struct FloatScales {
    float at[FIELDS][2];

    INLINE FloatScales(const u8* unit, int group, int g) {
        if constexpr (SCALE_TYPE == F32) {
            const auto fields = load_floats(unit, group, g);
            UNROLL for (int i = 0; i < 2 * FIELDS; i++) at[i / 2][i % 2] = fields.at[i];
            if constexpr (TWO_LEVEL)
                UNROLL for (int i = 0; i < 2; i++) at[0][i] *= f16_to_float(load_multiples(unit, group, g) >> 16 * i);
        } else {
            const auto fields = load_scales(unit, group, g);
            UNROLL for (int i = 0; i < 2 * FIELDS; i++) at[i / 2][i % 2] = f16_to_float(fields.at[i / 2] >> i % 2 * 16);
        }
    }
};

// The F32 scales of FP8 and NVFP4, each as the sum of two f16. That gives a weight in two operations on pairs, where
// floats take five. In NVFP4 a third comes first: a code times its group's multiple, over 8, which f16 holds exactly.
struct SplitScales {
    u32 high, low, multiples;

    INLINE SplitScales(const u8* unit, int group, int g) {
        const auto floats = load_floats(unit, group, g);
        const float upper = floats.at[0] * (TWO_LEVEL ? 8 : 1), lower = floats.at[1] * (TWO_LEVEL ? 8 : 1);
        high = f16_pair(upper, lower);
        low = f16_pair(upper - f16_to_float(high), lower - f16_to_float(high >> 16));
        if (TWO_LEVEL) multiples = pair_multiply(load_multiples(unit, group, g), 0x6c006c00);  // BARE_FACTOR / 8
    }
};

template <Type TYPE, class Codes> INLINE u32 scaled(const Codes& codes, int i, const SplitScales& scales) {
    const u32 pair = TWO_LEVEL ? pair_multiply(codes.bare(i), pair_of(scales.multiples, i >= 4)) : codes.bare(i);
    return pair_multiply_add(pair, pair_of(scales.high, i >= 4), pair_multiply(pair, pair_of(scales.low, i >= 4)));
}

template <Type TYPE, class Codes> INLINE u32 scaled(const Codes& codes, int i, const Vector<u32, FIELDS>& fields) {
    const u32 scale = pair_of(fields.at[0], i >= 4), offset = pair_of(fields.at[FIELDS - 1], i >= 4);
    u32 pair;
    if constexpr (ZERO_POINTS || SCALE_SHIFT) pair = codes.shifted_values(i, offset);
    else pair = codes.values(i);
    pair = OFFSET && !ZERO_POINTS ? pair_multiply_add(pair, scale, offset) : pair_multiply(pair, scale);
    return TYPE == BF16 ? bf16_pair(f16_to_float(pair), f16_to_float(pair >> 16)) : pair;
}

template <Type TYPE, class Codes> INLINE u32 scaled(const Codes& codes, int i, const FloatScales& fields) {
    const float scale = fields.at[0][i / 4], offset = OFFSET ? fields.at[FIELDS - 1][i / 4] : 0;
    const auto weight = [&](float value) {
        return ZERO_POINTS ? (value - offset) * scale : fmaf(value, scale, offset);
    };
    const u32 values = codes.values(i);
    return to_pair(TYPE, weight(f16_to_float(values)), weight(f16_to_float(values >> 16)));
}

// A lane's weights in one chunk of a quantised unit. In device memory, it has a `scales_gap`.
template <Type TYPE> INLINE Fragment decode(const u8* unit, int chunk, int lane, int gap = 0) {
    const Codes codes(unit, chunk, lane);
    const int group = GROUP < 32 ? 2 * chunk + lane % 4 / 2 : chunk * 32 / GROUP;
    const auto fields = [&] {
        if constexpr (SCALE_TYPE != F32) return load_scales(unit + gap, group, lane / 4);
        else if constexpr (CODEBOOK != LINEAR && TYPE == F16) return SplitScales(unit + gap, group, lane / 4);
        else return FloatScales(unit + gap, group, lane / 4);
    }();
    Fragment weights;
    UNROLL for (int i = 0; i < 8; i++)
        (i < 4 ? weights.upper : weights.lower).at[i % 4] = scaled<TYPE>(codes, i, fields);
    return weights;
}

constexpr int RUN_BYTES = CODEBOOK == E4M3 ? ENTRIES_AT : UNIT_BYTES;  // of a unit, that are together in device memory
constexpr int APART_BYTES = UNIT_BYTES - RUN_BYTES;

INLINE i64 unit_offset(int tile, int unit) { return (i64(tile) * UNITS + unit) * UNIT_BYTES - unit * APART_BYTES; }

// The bytes between a unit's codes and its scales in device memory.
INLINE int scales_gap(int unit) { return APART_BYTES ? (UNITS - 1 - unit) * RUN_BYTES + unit * APART_BYTES : 0; }

// Where a lane's part of a unit starts. That of the tile's next unit is UNIT_STEP bytes on.
constexpr int UNIT_STEP = DENSE ? 2 * UNIT_COLUMNS : RUN_BYTES, TILE_STEP = UNITS * UNIT_BYTES;
INLINE const u8* lane_source(const u8* matrix, int tile, int unit, int lane) {
    if (!DENSE) return matrix + unit_offset(tile, unit) + lane * 16;
    return matrix + ((i64(tile) * 16 + lane / 8) * PADDED_COLUMNS + unit * UNIT_COLUMNS + lane % 8 * 8) * 2;
}

// In shared memory, a 16-bit unit's odd rows have their chunks swapped, so that a fragment spreads over all banks.
INLINE int dense_offset(int row, int octet) { return row * 128 + (octet ^ row % 2 * 4) * 16; }

// A warp starts to copy one unit to shared memory. If no other block will, it is read ONCE.
template <bool ONCE = true> INLINE void fetch_from(u8* to, const u8* from, int unit, int lane) {
    constexpr int PITCH = DENSE ? 8 * PADDED_COLUMNS : 512;
    to += DENSE ? dense_offset(lane / 8, lane % 8) : lane * 16;
    if constexpr (ONCE) {
        stream_runs<RUN_BYTES, PITCH>(to, from, lane);
    } else {
        UNROLL for (int at = 0; at < RUN_BYTES; at += 512)
            if (at + 512 <= RUN_BYTES || at + lane * 16 < RUN_BYTES) copy_async(to + at, from + at / 512 * PITCH);
    }
    if (APART_BYTES && lane * 16 < APART_BYTES) copy_async(to + RUN_BYTES, from + RUN_BYTES + scales_gap(unit));
}

template <bool ONCE = true> INLINE void fetch_unit(u8* to, const u8* matrix, int tile, int unit, int lane) {
    fetch_from<ONCE>(to, lane_source(matrix, tile, unit, lane), unit, lane);
}

// A lane's weights in one chunk of a unit that `fetch_unit` copied.
INLINE Fragment fetched_fragment(const u8* unit, int chunk, int lane) {
    if constexpr (DENSE) {
        const u8* upper = unit + dense_offset(lane / 4, chunk * 4 + lane % 4);
        return {load_as<Octet>(upper), load_as<Octet>(upper + 1024)};
    } else {
        return decode<Type(HALF)>(unit, chunk, lane);
    }
}
