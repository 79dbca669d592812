// Gathers each group's inputs, and rounds them as pack_fp8_tokens.cuh describes. Block (x, y) has pair x of group y.
#include "moe_sort.cuh"
#include "pack_fp8_tokens.cuh"

struct Args {
    u8* codes;
    float* scales;
    const void* input;
    const Group* groups;
    const int* order;
};

KERNEL(1) {
    let_next_kernel_start();
    wait_for_inputs();
    const Group group = args.groups[blockIdx.y];
    if (blockIdx.x >= group.count) return;
    const i64 pair = args.order[group.first + blockIdx.x], row = blockIdx.y * gridDim.x + blockIdx.x;
    const i64 start = pair / TOP_K * INPUT_STRIDE + (OWN_INPUTS ? pair % TOP_K * COLUMNS : 0);
    pack_token(args.codes + row * COLUMNS, args.scales + row, args.input, start);
}
