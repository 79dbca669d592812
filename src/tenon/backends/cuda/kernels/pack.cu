// Brings rows as a file holds them into the device's layout, padded with zeros. Block (x, y) has WARPS units of tile y.
#include "gguf.cuh"

struct Args {
    u8* matrix;  // at the first of these tiles
    const u8* file;
    i64 rows;
    i64 first, period;  // row 0 starts at byte `first` of `file`, which repeats every `period` bytes
};

// The block that holds a value, or null in the padding.
INLINE const u8* block_of(const Args& args, int row, int column) {
    if (row >= args.rows || column >= COLUMNS) return nullptr;
    const i64 index = i64(row) * (COLUMNS / BLOCK_VALUES) + column / BLOCK_VALUES;
    return args.file + (args.first + index * BLOCK_BYTES) % args.period;
}

INLINE void pack_dense(const Args& args, int tile, int unit, int lane) {
    for (int row = tile * 16 + lane / 8; row < tile * 16 + 16; row += 4) {
        const int column = unit * UNIT_COLUMNS + lane % 8 * 8;
        const u8* from = block_of(args, row, column);
        Vector<float, 8> values;
        UNROLL for (int i = 0; i < 8; i++)
            values.at[i] = from && column + i < COLUMNS ? load_value(Type(SOURCE), from, i) : 0;
        store_values(Type(HALF), args.matrix, i64(row) * PADDED_COLUMNS + column, values);
    }
}

// BITS of each of this lane's codes, from bit `lowest` up.
template <int BITS> INLINE void pack_plane(u8* plane, const Args& args, int tile, int unit, int lane, int lowest) {
    using Words = Plane<BITS>;
    for (int first = 0; first < CHUNKS; first += Words::CHUNKS_IN_WORD) {
        Vector<u32, Words::WORDS> words = {};
        UNROLL for (int octet = 0; octet < 2 * Words::CHUNKS_IN_WORD; octet++) {
            const int column = unit * UNIT_COLUMNS + (first + octet / 2) * 32 + lane % 4 * 8;
            const u8* block = block_of(args, tile * 16 + octet % 2 * 8 + lane / 4, column);
            UNROLL for (int i = 0; i < 8; i++) {
                const u32 bits = block ? read_code(block, column % BLOCK_VALUES + i) >> lowest & ((1 << BITS) - 1) : 0;
                const int at = Words::first_bit(octet * 4 + i / 2);
                const u32 in_byte = CODEBOOK == E2M1 ? e2m1_in_byte(bits, at % 8) : bits << at % 8;
                words.at[at / 16] |= in_byte << ((at & 8) + i % 2 * 16);
            }
        }
        store_as(plane + Words::offset(first, lane), words);
    }
}

INLINE void pack_scales(u8* to, const Args& args, int tile, int unit, int lane) {
    for (int index = lane; index < ENTRIES * FIELDS * 2; index += 32) {
        const int lower = index % 2, which = index / 2 % FIELDS, entry = index / (2 * FIELDS);
        const int column = unit * UNIT_COLUMNS + entry / 8 * GROUP;
        const u8* block = block_of(args, tile * 16 + lower * 8 + entry % 8, column);
        const u16 factor = block ? read_factor(block, column % BLOCK_VALUES / GROUP, which) : 0;
        if (TWO_LEVEL) {
            to[ENTRIES_AT + index] = 128 + (block ? read_multiple(block, column % BLOCK_VALUES / GROUP, which) : 0);
            if (entry < 8) store_as(to + FACTORS_AT + 2 * index, factor);
        } else {
            store_as(to + ENTRIES_AT + 2 * index, factor);
        }
    }
}

KERNEL(1) {
    const int tile = blockIdx.y, unit = blockIdx.x * WARPS + warp_index(), lane = lane_index();
    if (unit >= UNITS) return;
    if constexpr (DENSE) {
        pack_dense(args, tile, unit, lane);
    } else {
        u8* to = args.matrix + unit_offset(tile, unit);
        pack_plane<smaller(LOW_BITS, 8)>(to, args, tile, unit, lane, 0);
        if (HIGH_BITS) pack_plane<larger(HIGH_BITS, 1)>(to + HIGH_AT, args, tile, unit, lane, LOW_BITS);
        pack_scales(to, args, tile, unit, lane);
    }
}
