// Writes a matrix out as unpack_fp8.cuh describes. Block x has tile x.
#include "unpack_fp8.cuh"

struct Args {
    PlainFp8 plain;
    const u8* matrix;
};

KERNEL(1) {
    let_next_kernel_start();
    wait_for_inputs();
    args.plain.unpack_tile(blockIdx.x, args.matrix + unit_offset(blockIdx.x, 0));
}
