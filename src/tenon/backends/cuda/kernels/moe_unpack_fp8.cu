// Gives each group its expert's matrices, as unpack_fp8.cuh describes. Block (x, y) has tile x of those of group y.
#include "moe.cuh"
#include "unpack_fp8.cuh"

struct Args {
    PlainFp8 plain;
    const u8* matrix;
    const Group* groups;
};

KERNEL(1) {
    let_next_kernel_start();
    wait_for_inputs();
    const Group group = args.groups[blockIdx.y];
    if (group.count == 0 || group.expert == ABSENT) return;
    const int tile = tile_of(blockIdx.x / TILES, group.expert, blockIdx.x % TILES);
    args.plain.unpack_tile(blockIdx.y * gridDim.x + blockIdx.x, args.matrix + unit_offset(tile, 0));
}
