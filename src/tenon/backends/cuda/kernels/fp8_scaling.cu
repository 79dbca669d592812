// Finds which of an FP8 matrix's weights share their scale. A thread has one row of one unit.
#include "weight_layout.cuh"

struct Args {
    u32* differs;  // is set to 1 unless each row has one scale, and the word after it unless each block has
    const u8* matrix;
    i64 tiles;
    i64 part_tiles;  // blocks of 128 rows start anew with each part, and with each expert
};

KERNEL(1) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x, row = index % 16;
    const int unit = index / 16 % UNITS, tile = index / 16 / UNITS;
    if (tile >= args.tiles) return;
    const auto scale = [&](int tile, int unit, int row) {
        return load_as<u32>(args.matrix + unit_offset(tile, unit) + scales_gap(unit) + ENTRIES_AT + 4 * row);
    };
    if (scale(tile, unit, row) != scale(tile, 0, row)) args.differs[0] = 1;
    if (scale(tile, unit, row) != scale(tile - tile % u32(args.part_tiles) % 8, unit, 0)) args.differs[1] = 1;
}
