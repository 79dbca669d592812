// An FP8 matrix that has one scale for each row, as plain rows for cuBLASLt. A row's lines keep their order of
// columns, but lose their swizzle.
#pragma once
#include "weight_layout.cuh"

static_assert(THREADS == 16 * 8);

struct PlainFp8 {
    Octet* codes;
    float* scales;

    // The block writes a tile, from the first unit of one. A thread has one piece of a line of each unit.
    INLINE void unpack_tile(u32 tile, const u8* from) const {
        constexpr int EACH = 8;  // loads in flight
        const u32 own = threadIdx.x / 8, piece = threadIdx.x % 8, row = tile * 16 + own;
        const u8* const line = from + own * LINE_BYTES + (piece ^ own % 8) * 16;
        ROLLED for (int first = 0; first < UNITS; first += EACH) {
            Octet pieces[EACH];
            UNROLL for (int i = 0; i < EACH; i++)
                pieces[i] = load_as<Octet>(line + smaller(first + i, UNITS - 1) * UNIT_STEP);
            UNROLL for (int i = 0; i < EACH; i++)
                if (first + i < UNITS) codes[(i64(row) * UNITS + first + i) * 8 + piece] = pieces[i];
        }
        if (piece) return;
        const auto both = load_floats(from + scales_gap(0), 0, own % 8);
        scales[row] = (own < 8 ? both.at[0] : both.at[1]) / E4M3_FACTOR;
    }
};
