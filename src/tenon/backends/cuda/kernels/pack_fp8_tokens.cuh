// A matmul's input in FP8 with one scale for each token, for cuBLASLt. The columns are in unpack_fp8.cuh's order.
#pragma once
#include "fp8_activations.cuh"
#include "norm.cuh"

// The block rounds the row that starts at index `start` of the input.
INLINE void pack_token(u8* codes, float* own_scale, const void* input, i64 start) {
    const RowInRegisters values = load_row(Type(INPUT), row_at(Type(INPUT), input, start));
    float largest = 0;
    UNROLL for (const auto& octet : values.of) largest = fmaxf(largest, largest_size(octet));
    const float scale = scale_for(reduce_block(largest, Largest()));
    UNROLL for (int vector = 0; vector < ROW_VECTORS; vector++) {
        const int column = vector_column(vector);
        const int at = column / 128 * LINE_BYTES + e4m3_octet_offset(0, column % 128 / 8);
        if (column < COLUMNS) store_as(codes + at, e4m3_words(values.of[vector], scale));
    }
    if (threadIdx.x == 0) *own_scale = scale;
}
