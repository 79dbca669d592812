// How a matrix lies in device memory, and how a warp turns a piece of it into operands for the tensor cores.
//
// A tile is 16 rows, a unit is UNIT_COLUMNS columns of a tile, and a chunk is 32 columns of a unit. Of a chunk,
// lane 4g + t takes the octet at column 8t of row g (`upper`) and of row g + 8 (`lower`).
//
// 16-bit matrices are row-major, as cuBLAS wants them. In a quantised one, a weight is
// value(code) * scale + offset, and each unit is one run of bytes:
//   the codes' LOW_BITS, then their HIGH_BITS, each a plane in the order in which lanes read them;
//   for each GROUP columns and each g: the scales of rows g and g + 8, then their offsets if OFFSET;
//   if TWO_LEVEL those are bytes, and for each g follow the f16 that multiply them.
#pragma once
#include "common.cuh"

enum Codebook { LINEAR, IQ4, E2M1, E4M3 };

constexpr bool DENSE = LOW_BITS == 16;
constexpr int UNIT_COLUMNS = DENSE ? 64 : 128, CHUNKS = UNIT_COLUMNS / 32, UNITS = ceil_div(COLUMNS, UNIT_COLUMNS);
constexpr int PADDED_COLUMNS = UNITS * UNIT_COLUMNS;
constexpr int FIELDS = OFFSET ? 2 : 1, ENTRY_BYTES = FIELDS * (TWO_LEVEL ? 2 : 4), ENTRIES = 8 * UNIT_COLUMNS / GROUP;
constexpr int HIGH_AT = 256 * LOW_BITS, ENTRIES_AT = HIGH_AT + 256 * HIGH_BITS;
constexpr int FACTORS_AT = ENTRIES_AT + ENTRIES * ENTRY_BYTES;
static_assert(UNIT_BYTES == (DENSE ? 2048 : FACTORS_AT + (TWO_LEVEL ? 32 * FIELDS : 0)));

// A lane's 8 pairs of codes in one chunk. Pair i is at bit i * BITS of the words' low halves and of their high halves.
template <int BITS> struct Plane {
    static constexpr int WORDS = larger(BITS / 2, 1), CHUNKS_IN_WORD = BITS == 1 ? 2 : 1;
    static constexpr u32 MASK = ((1u << BITS) - 1) * 0x10001;
    Vector<u32, WORDS> words;

    static INLINE int offset(int chunk, int lane) { return (chunk / CHUNKS_IN_WORD * 32 + lane) * WORDS * 4; }

    INLINE Plane(const u8* plane, int chunk, int lane)
        : words(load_as<Vector<u32, WORDS>>(plane + offset(chunk, lane))) {
        words.at[0] >>= chunk % CHUNKS_IN_WORD * 8;
    }

    // Pair i moved to `bit`, with other pairs still around it.
    INLINE u32 pair_at(int i, int bit) const {
        const u32 word = words.at[i * BITS / 16];
        const int from = i * BITS % 16;
        return from >= bit ? word >> (from - bit) : word << (bit - from);
    }
};

// An integer that is placed in the mantissa of 2^(10 - bit), from `bit` up, is added to it. This is that power as a
// pair of f16, with `integer` added.
constexpr u32 power_plus(int bit, int integer) { return ((25 - bit) << 10 | integer << bit) * 0x10001u; }

// Four IQ4 codes to four bytes: the codebook's values plus 128.
INLINE u32 look_up(u32 codes) {
    const u32 first = __byte_perm(0x3f2d1801, 0x766a5d4f, codes & 0x7777);
    const u32 second = __byte_perm(0xa6998d81, 0xf1d9c5b5, codes & 0x7777);
    return __byte_perm(first, second, and_or(codes >> 1, 0x4444, 0x3210));
}

// value(code) for pair i, as exact f16.
template <class Low, class High> INLINE u32 code_values(const Low& low, const High& high, int i) {
    if constexpr (CODEBOOK == E4M3) {
        return e4m3_pair(low.pair_at(i, 8));
    } else if constexpr (CODEBOOK == E2M1) {
        // With its sign at bit 15 and its other bits from 9 up, a code is its value over 2^14. We hold twice the value.
        const u32 word = low.words.at[i / 4];
        const u32 bytes = i % 2 ? and_or(word >> 3, 0x0e0e0e0e, word & 0x80808080)
                                : and_or(word << 1, 0x0e0e0e0e, word << 4 & 0x80808080);
        return pair_multiply(i % 4 / 2 ? bytes & 0xff00ff00 : __byte_perm(bytes, 0, 0x2404), 0x78007800);
    } else if constexpr (CODEBOOK == LINEAR) {
        const int bit = i * LOW_BITS % 8;  // leaving the code where it is in its byte saves a shift
        u32 sum = and_or(low.pair_at(i, bit), Low::MASK << bit, power_plus(bit, 0));
        if constexpr (HIGH_BITS > 0) sum = and_or(high.pair_at(i, bit + LOW_BITS), High::MASK << (bit + LOW_BITS), sum);
        return pair_subtract(sum, power_plus(bit, ZERO));
    } else {
        const u32 word = low.words.at[i / 4];
        const u32 bytes = __byte_perm(look_up(word), look_up(word >> 16), 0x400 + i % 4 * 0x101);
        return pair_subtract(and_or(bytes, 0x00ff00ff, power_plus(0, 0)), power_plus(0, 128));
    }
}

// The scales, then the offsets, as pairs of f16 for rows g and g + 8.
INLINE Vector<u32, FIELDS> load_scales(const u8* unit, int chunk, int lane) {
    const int g = lane / 4, group = GROUP < 32 ? 2 * chunk + lane % 4 / 2 : chunk * 32 / GROUP;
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

struct Fragment {
    Octet upper, lower;
};

// A lane's weights in one chunk of a quantised unit, which may be in shared or in global memory.
template <Type TYPE> INLINE Fragment decode(const u8* unit, int chunk, int lane) {
    const Plane<smaller(LOW_BITS, 8)> low(unit, chunk, lane);
    const Plane<larger(HIGH_BITS, 1)> high(unit + (HIGH_BITS ? HIGH_AT : 0), chunk, lane);
    const auto fields = load_scales(unit, chunk, lane);
    Fragment weights;
    UNROLL for (int i = 0; i < 8; i++) {
        const bool lower = i >= 4;
        const u32 values = code_values(low, high, i), scale = pair_of(fields.at[0], lower);
        u32 pair = OFFSET ? pair_multiply_add(values, scale, pair_of(fields.at[FIELDS - 1], lower))
                          : pair_multiply(values, scale);
        if constexpr (TYPE == BF16) pair = bf16_pair(f16_to_float(pair), f16_to_float(pair >> 16));
        (lower ? weights.lower : weights.upper).at[i % 4] = pair;
    }
    return weights;
}

INLINE i64 unit_offset(int tile, int unit) { return (i64(tile) * UNITS + unit) * UNIT_BYTES; }

// In shared memory, a 16-bit unit's odd rows have their chunks swapped, so that a fragment spreads over all banks.
INLINE int dense_offset(int row, int octet) { return row * 128 + (octet ^ row % 2 * 4) * 16; }

// A warp starts to copy one unit to shared memory. If no other block will, it is read ONCE.
template <bool ONCE = true>
INLINE void fetch_unit(u8* to, const u8* matrix, int tile, int unit, int lane) {
    const auto start = [](void* to, const void* from) { ONCE ? stream_async(to, from) : copy_async(to, from); };
    if constexpr (DENSE) {
        const int row = lane / 8, octet = lane % 8;
        const u8* from = matrix + ((i64(tile) * 16 + row) * PADDED_COLUMNS + unit * UNIT_COLUMNS + octet * 8) * 2;
        UNROLL for (int i = 0; i < 4; i++) start(to + dense_offset(row, octet) + i * 512, from + i * 8 * PADDED_COLUMNS);
    } else {
        const u8* from = matrix + unit_offset(tile, unit) + lane * 16;
        UNROLL for (int at = 0; at < UNIT_BYTES; at += 512)
            if (at + 512 <= UNIT_BYTES || at + lane * 16 < UNIT_BYTES) start(to + at + lane * 16, from + at);
    }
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
