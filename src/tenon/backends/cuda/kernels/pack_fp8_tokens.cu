// Rounds a matmul's input as pack_fp8_tokens.cuh describes. Block x has row x.
#include "pack_fp8_tokens.cuh"

struct Args {
    u8* codes;
    float* scales;
    const void* input;
};

KERNEL(1) {
    let_next_kernel_start();
    const i64 row = blockIdx.x;
    wait_for_inputs();
    pack_token(args.codes + row * COLUMNS, args.scales + row * SCALE_STRIDE, args.input, row * INPUT_STRIDE);
}
