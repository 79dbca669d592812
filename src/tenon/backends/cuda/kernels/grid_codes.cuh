// A lane's weights in a unit of a grid format, IQ1 to IQ3, which grid_formats.py describes.
//
// Decoding them takes longer than fetching them, so each format has the cheapest decoder whose table fits in shared
// memory. Each has the interface of `PlaneCodes`, and also says how a piece of the grid is loaded
// and written to its table (`load_piece`, `stage`), and how an octet is added to its lane's stream of bits (`pack`).
#pragma once
#include "common.cuh"

enum GridDecoder { NO_GRID, GRID_NIBBLES, GRID_PAIRS, GRID_HALF_PLAIN, GRID_SUBNORMALS };

// A kernel that has dynamic shared memory keeps the table at the end of it. The others read GRID itself.
constexpr bool HAS_GRID = GRID_DECODER != NO_GRID, GRID_IS_STAGED = HAS_GRID && SHARED_BYTES > 0;
INLINE u8* grid_table() { return shared_memory() + SHARED_BYTES - GRID_BYTES; }

template <int N> INLINE Vector<u32, N> grid_words(int first) {
    Vector<u32, N> words;
    UNROLL for (int i = 0; i < N; i++) words.at[i] = GRID_IS_STAGED ? load_fresh(GRID + first + i) : GRID[first + i];
    return words;
}

// An integer that is placed in the mantissa of 2^(10 - bit), from `bit` up, is added to it. This is that power as a
// pair of f16, with `integer` added.
constexpr u32 power_plus(int bit, int integer) { return ((25 - bit) << 10 | integer << bit) * 0x10001u; }

// The lanes' streams of LANE_BYTES are interleaved in pieces of 8 bytes, and then of 4, 2 and 1.
struct LaneStream {
    const u8* unit;
    int lane;

    static constexpr int piece_bytes(int first) {
        const int left = LANE_BYTES - first;
        return left >= 8 ? 8 : left >= 4 ? 4 : left >= 2 ? 2 : 1;
    }

    static constexpr int offset(int byte, int lane) {
        int first = 0;
        while (first + piece_bytes(first) <= byte) first += piece_bytes(first);
        return 32 * first + lane * piece_bytes(first) + byte - first;
    }

    INLINE u32 word(int number) const {
        if (number / 2 * 8 + 8 <= LANE_BYTES)
            return load_as<Vector<u32, 2>>(unit + number / 2 * 256 + 8 * lane).at[number % 2];
        const int bytes = piece_bytes(4 * number);
        const u8* const piece = unit + 128 * number + bytes * lane;
        static_assert(LANE_BYTES % 4 != 3);
        return bytes == 4 ? load_as<u32>(piece) : bytes == 2 ? load_as<u16>(piece) : *piece;
    }

    // Four times the field of `bits` from bit `first` on.
    INLINE u32 address(int first, int bits) const {
        const int bit = first % 32;
        const u64 both = u64(bit + bits > 32 ? word(first / 32 + 1) : 0) << 32 | word(first / 32);
        return (bit < 2 ? u32(both) << (2 - bit) : u32(both >> (bit - 2))) & ((4 << bits) - 4);
    }
};

INLINE void add_bits(u32* stream, int first, u32 field) {
    const u64 bits = u64(field) << first % 32;
    stream[first / 32] |= bits, stream[first / 32 + 1] |= bits >> 32;
}

template <int DECODER> struct GridCodes;

// For large grids of octets. An entry has a nibble for each weight: with its sign, a position among the LEVELS, to
// which ZERO has been added. A stream has two words of signs if GRID_SIGNS, and then the indices.
template <> struct GridCodes<GRID_NIBBLES> {
    static constexpr int INDICES_BIT = 64 * GRID_SIGNS, STAGED_PIECES = GRID_BYTES / 16;
    u32 quads[4];  // of the upper octet, then of the lower: a byte for each weight

    static INLINE Vector<u32, 4> load_piece(int piece) { return grid_words<4>(4 * piece); }
    static INLINE void stage(int piece, const Vector<u32, 4>& entries) { store_as(grid_table() + 16 * piece, entries); }

    template <class From> static INLINE void pack(u32* stream, int octet, const From& from) {
        add_bits(stream, INDICES_BIT + octet * INDEX_BITS, from.index(0));
        UNROLL for (int i = 0; i < 8 * GRID_SIGNS; i++)
            stream[octet / 4] |= (from.signs() >> i & 1) << (4 * i + 3 - octet % 4);
    }

    INLINE GridCodes(const u8* unit, int chunk, int lane) {
        const LaneStream stream{unit, lane};
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const int octet = 2 * chunk + lower;
            const u32 address = stream.address(INDICES_BIT + octet * INDEX_BITS, INDEX_BITS);
            u32 codes = GRID_IS_STAGED ? load_as<u32>(grid_table() + address) : GRID[address / 4];
            if constexpr (GRID_SIGNS) {
                const u32 signs = stream.word(octet / 4);
                codes = and_or(octet % 4 ? signs << (octet % 4 - 1) : signs >> 1, 0x44444444, codes);
            }
            quads[2 * lower] = permute_bytes(LEVELS[0], LEVELS[1], codes);
            quads[2 * lower + 1] = permute_bytes(LEVELS[0], LEVELS[1], codes >> 16);
        }
    }

    static constexpr int bit_shift(int) { return 0; }
    INLINE u32 bare(int i, u32 more = 0) const { return __byte_perm(quads[i / 2], more, i % 2 ? 0x5352 : 0x5150); }
    INLINE u32 values(int i) const { return pair_subtract(bare(i, 0x6400), (0x6400 + ZERO) * 0x10001u); }
};

// A table of 256 entries, from word FIRST of GRID on. It repeats each through 128 bytes, so lanes never meet in a bank.
template <int WORDS, int FIRST> struct RepeatedEntries {
    static constexpr int STAGED_PIECES = 512;
    using Entry = Vector<u32, WORDS>;

    // A piece is half of an entry's copies.
    static INLINE Entry load_piece(int piece) { return grid_words<WORDS>(FIRST + piece / 2 * WORDS); }

    static INLINE void stage(int piece, const Entry& entry) {
        Vector<u32, 4> words;
        UNROLL for (int i = 0; i < 4; i++) words.at[i] = entry.at[i % WORDS];
        UNROLL for (int i = 0; i < 4; i++) store_as(grid_table() + 64 * piece + (piece / 2 + i) % 4 * 16, words);
    }

    // A stream has two words of signs, and then the indices.
    static INLINE Entry entry(const LaneStream& stream, int number) {
        const u32 indices = stream.word(2 + number / 4), bit = number % 4 * 8;
        if constexpr (!GRID_IS_STAGED) return grid_words<WORDS>(FIRST + (indices >> bit & 255) * WORDS);
        return load_as<Entry>(grid_table() + __dp4a(indices, 128u << bit, u32(stream.lane * sizeof(Entry) % 128)));
    }
};

// For grids of 256 entries, which are pairs of f16 that lack only their signs.
constexpr int ENTRY_PAIRS = 4 / OCTET_INDICES;
template <> struct GridCodes<GRID_PAIRS> : RepeatedEntries<ENTRY_PAIRS, 0> {
    u32 pairs[8];

    template <class From> static INLINE void pack(u32* stream, int octet, const From& from) {
        UNROLL for (int i = 0; i < OCTET_INDICES; i++)
            add_bits(stream, 64 + 8 * (octet * OCTET_INDICES + i), from.index(i));
        UNROLL for (int i = 0; i < 8; i++)
            stream[octet / 4] |= (from.signs() >> i & 1) << (i % 2 * 16 + 15 - octet % 4 * 4 - i / 2);
    }

    INLINE GridCodes(const u8* unit, int chunk, int lane) {
        const LaneStream stream{unit, lane};
        const u32 signs = stream.word(chunk / 2);
        UNROLL for (int first = 0; first < 8; first += ENTRY_PAIRS) {
            const auto sizes = entry(stream, (8 * chunk + first) / ENTRY_PAIRS);
            UNROLL for (int i = 0; i < ENTRY_PAIRS; i++)
                pairs[first + i] = and_or(signs << (chunk % 2 * 8 + first + i), 0x80008000, sizes.at[i]);
        }
    }

    INLINE u32 values(int i) const { return pairs[i]; }
};

// The same streams in a GEMV, which shared memory's bandwidth would bound. A size is only a byte here, which becomes a
// subnormal f16 under its sign. Two chunks share each shift of the signs.
template <> struct GridCodes<GRID_SUBNORMALS> : RepeatedEntries<ENTRY_PAIRS / 2, 256 * ENTRY_PAIRS> {
    u32 pairs[8];

    INLINE GridCodes(const u8* unit, int chunk, int lane) {
        const LaneStream stream{unit, lane};
        const u32 signs = stream.word(chunk / 2), sign_bytes = chunk % 2 ? 0x6040 : 0x7050;
        UNROLL for (int first = 0; first < 8; first += ENTRY_PAIRS) {
            const auto sizes = entry(stream, (8 * chunk + first) / ENTRY_PAIRS);
            UNROLL for (int i = 0; i < ENTRY_PAIRS; i++)
                pairs[first + i] =
                    __byte_perm(sizes.at[i / 2], signs << (first + i) & 0x80808080,
                                sign_bytes | (i % 2 ? 0x302 : 0x100));
        }
    }

    static constexpr int bit_shift(int) { return 0; }
    INLINE u32 bare(int i) const { return pairs[i]; }
};

// For IQ3_S, whose integers with their signs are the odd ones from -15 to 15. Plain codes of 4 bits would be a quarter
// larger than the file, so only the upper octets have them: a word each, which starts the stream. A lower octet has two
// indices, each with its four signs above it, and the table has every entry with every choice of signs.
// An entry has a byte for each integer, plus ZERO, which makes it even: so a plain code is bits 1 to 4 of that.
template <> struct GridCodes<GRID_HALF_PLAIN> {
    static constexpr int FIELD_BITS = INDEX_BITS + 4, STAGED_PIECES = 1 << INDEX_BITS;
    u32 upper, lower[2];

    static INLINE u32 with_signs(u32 entry, u32 signs) { return entry ^ (signs * 0x204081 & 0x01010101) * 30; }
    static INLINE u32 entry_of(u32 field) { return with_signs(GRID[field % STAGED_PIECES], field >> INDEX_BITS); }
    static INLINE u32 rotate_left(u32 word, int bits) { return word << bits | word >> (32 - bits); }

    static INLINE u32 load_piece(int index) { return grid_words<1>(index).at[0]; }

    static INLINE void stage(int index, u32 entry) {
        UNROLL for (int signs = 0; signs < 16; signs++)
            store_as(grid_table() + 4 * (signs << INDEX_BITS | index), with_signs(entry, signs));
    }

    template <class From> static INLINE void pack(u32* stream, int octet, const From& from) {
        UNROLL for (int quad = 0; quad < 2; quad++) {
            const u32 field = (from.signs() >> 4 * quad & 15) << INDEX_BITS | from.index(quad);
            const u32 bytes = __byte_perm(entry_of(field), 0, 0x3120);  // a pair has a byte of each half
            if (octet % 2) add_bits(stream, 128 + (octet - 1 + quad) * FIELD_BITS, field);
            else stream[octet / 2] |= quad ? rotate_left(bytes, 4) : bytes;
        }
    }

    INLINE GridCodes(const u8* unit, int chunk, int lane) {
        const LaneStream stream{unit, lane};
        upper = stream.word(chunk);
        UNROLL for (int quad = 0; quad < 2; quad++) {
            const u32 address = stream.address(128 + (2 * chunk + quad) * FIELD_BITS, FIELD_BITS);
            lower[quad] = GRID_IS_STAGED ? load_as<u32>(grid_table() + address) : entry_of(address / 4);
        }
    }

    static constexpr int bit_shift(int i) { return i / 2 == 1 ? 4 : 0; }

    INLINE u32 bare(int i, u32 more = 0) const {
        if (i >= 4) return __byte_perm(lower[i / 2 % 2], more, i % 2 ? 0x5352 : 0x5150);
        return and_or(i % 2 ? rotate_left(upper, 24) : upper, 0x001e001e << bit_shift(i), more);
    }

    INLINE u32 values(int i) const {
        return pair_subtract(bare(i, power_plus(bit_shift(i), 0)), power_plus(bit_shift(i), ZERO));
    }
};
