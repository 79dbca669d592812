// Writes tiles of a quantised matrix out as 16-bit rows, for cuBLAS. Block (x, y) has WARPS units of tile y.
#include "weight_layout.cuh"

struct Args {
    u16* rows;         // [16 * tiles, PADDED_COLUMNS]
    const u8* matrix;  // at the first of these tiles
};

KERNEL(1) {
    let_next_kernel_start();
    const int tile = blockIdx.y, unit = smaller(blockIdx.x * WARPS + warp_index(), UNITS - 1), lane = lane_index();
    Fragment weights[CHUNKS];
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
        weights[chunk] = decode<Type(HALF)>(args.matrix + unit_offset(tile, unit), chunk, lane, scales_gap(unit));
    wait_for_inputs();
    if (blockIdx.x * WARPS + warp_index() >= UNITS) return;
    u16* to = args.rows + (i64(tile) * 16 + lane / 4) * PADDED_COLUMNS + unit * UNIT_COLUMNS + lane % 4 * 8;
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        store_as(to + chunk * 32, weights[chunk].upper);
        store_as(to + chunk * 32 + 8 * PADDED_COLUMNS, weights[chunk].lower);
    }
}
