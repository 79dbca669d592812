// RMS normalisation of a whole row of COLUMNS values by one block, which holds it in registers.
#pragma once
#include "common.cuh"

constexpr int ROW_SHARES = ceil_div(COLUMNS, 8 * THREADS);

struct RowShare {
    Vector<float, 8> of[ROW_SHARES];
};

INLINE int share_column(int share) { return (share * THREADS + threadIdx.x) * 8; }

INLINE RowShare load_row(Type type, const void* row) {
    RowShare values = {};
    UNROLL for (int share = 0; share < ROW_SHARES; share++)
        if (share_column(share) < COLUMNS) values.of[share] = load_values<8>(type, row, share_column(share));
    return values;
}

// With zeros from COLUMNS up to `padded_columns`.
INLINE void store_padded_row(Type type, void* row, RowShare& values, int padded_columns) {
    UNROLL for (int share = 0; share < ROW_SHARES; share++) {
        const int column = share_column(share);
        UNROLL for (int i = 0; i < 8; i++)
            if (COLUMNS % 8 && column + i >= COLUMNS) values.of[share].at[i] = 0;
        if (column < padded_columns) store_values(type, row, column, values.of[share]);
    }
}

INLINE void normalise(RowShare& values, const RowShare& weights) {
    float squares = 0;
    UNROLL for (int share = 0; share < ROW_SHARES; share++)
        UNROLL for (int i = 0; i < 8; i++)
            if (share_column(share) + i < COLUMNS) squares += values.of[share].at[i] * values.of[share].at[i];
    const float factor = rsqrtf(reduce_block(squares, Sum()) * (1.0f / COLUMNS) + EPS);
    UNROLL for (int share = 0; share < ROW_SHARES; share++)
        UNROLL for (int i = 0; i < 8; i++) values.of[share].at[i] *= factor * weights.of[share].at[i];
}
