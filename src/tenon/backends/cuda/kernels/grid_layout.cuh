// The part of weight_layout.cuh for the grid formats, IQ1 to IQ3, which grid_formats.py describes.
//
// A lane has 8 octets of a unit: each chunk's upper one, then its lower one. A unit is one run of bytes:
//   each lane's indices and signs as a stream of bits, as grid_codes.cuh describes;
//   for each GROUP columns and each g, a byte with the multiples of rows g and g + 8;
//   for each g, the f16 factors of those rows.
//
// A kernel that has dynamic shared memory must call `stage_grid` first.
#pragma once
#include "grid_codes.cuh"

constexpr int GRID_MULTIPLES_AT = 32 * LANE_BYTES, GRID_FACTORS_AT = GRID_MULTIPLES_AT + 8 * 128 / GROUP;
// A kernel takes either values, or if BARE the codes that gemv.cuh multiplies.
template <bool BARE = false>
using OwnGridCodes =
    GridCodes<!HAS_GRID ? GRID_NIBBLES : BARE && GRID_DECODER == GRID_PAIRS ? GRID_SUBNORMALS : GRID_DECODER>;

// A thread's pieces of the grid. Loads return in order, so a kernel does well to ask for these before its weights.
template <bool BARE> struct GridShare {
    using Codes = OwnGridCodes<BARE>;
    static constexpr int ALL = GRID_IS_STAGED ? Codes::STAGED_PIECES : 1, EACH = ceil_div(ALL, THREADS);
    decltype(Codes::load_piece(0)) pieces[EACH];

    static INLINE int number(int i) { return (i * THREADS + threadIdx.x) % ALL; }

    INLINE GridShare() {
        if constexpr (GRID_IS_STAGED) {
            UNROLL for (int i = 0; i < EACH; i++) pieces[i] = Codes::load_piece(number(i));
            __syncwarp();  // or the assembler would put the loads off
        }
    }
};

// By the whole block.
template <bool BARE = false> INLINE void stage_grid(const GridShare<BARE>& share = {}) {
    if constexpr (GRID_IS_STAGED) {
        UNROLL for (int i = 0; i < GridShare<BARE>::EACH; i++)
            if (GridShare<BARE>::ALL % THREADS == 0 || i * THREADS + threadIdx.x < GridShare<BARE>::ALL)
                OwnGridCodes<BARE>::stage(share.number(i), share.pieces[i]);
        __syncthreads();
    }
}

// What multiplies a decoder's values in one of a unit's groups, as a pair of f16 for rows g and g + 8.
INLINE u32 load_grid_scales(const u8* unit, int group, int g) {
    // 1024 + m becomes (2 m + 1) * 2^SCALE_POWER, which is exact: it is (1024 + m) * 2 - 2047 times that power.
    constexpr u32 TIMES = ((16 + SCALE_POWER) << 10) * 0x10001u, PLUS = (0x83ff | (25 + SCALE_POWER) << 10) * 0x10001u;
    const u32 multiples = and_or(unit[GRID_MULTIPLES_AT + group * 8 + g] * 0x1001u, 0x000f000f, 0x64006400);
    return pair_multiply(pair_multiply_add(multiples, TIMES, PLUS), load_as<u32>(unit + GRID_FACTORS_AT + 4 * g));
}

// A warp writes one unit. `source.at(row, column)` has the octet from there on: whether it exists, each `index` of it,
// its `signs`, and its `multiple` and `factor`.
template <class Source> INLINE void pack_grid_unit(u8* unit, const Source& source, int row, int column, int lane) {
    u32 stream[LANE_BYTES / 4 + 2] = {};
    UNROLL for (int octet = 0; octet < 8; octet++) {
        const auto from = source.at(row + octet % 2 * 8 + lane / 4, column + octet / 2 * 32 + lane % 4 * 8);
        if (from.exists()) OwnGridCodes<>::pack(stream, octet, from);
    }
    UNROLL for (int i = 0; i < LANE_BYTES; i++) unit[LaneStream::offset(i, lane)] = stream[i / 4] >> i % 4 * 8;

    for (int byte = lane; byte < 8 * 128 / GROUP; byte += 32) {
        u32 multiples = 0, factors = 0;
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const auto from = source.at(row + lower * 8 + byte % 8, column + byte / 8 * GROUP);
            if (from.exists()) multiples |= from.multiple() << 4 * lower, factors |= from.factor() << 16 * lower;
        }
        unit[GRID_MULTIPLES_AT + byte] = multiples;
        if (byte < 8) store_as(unit + GRID_FACTORS_AT + 4 * byte, factors);
    }
}
