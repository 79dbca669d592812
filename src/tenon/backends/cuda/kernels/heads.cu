// A norm or RoPE by itself, where no product or attention takes it in. A block has a row, and a warp a head.
#include "head.cuh"

struct Args {
    void* output;
    const void* input;
    const float* norm;         // if NORMED
    const float* frequencies;  // if ROTATED
    const int* positions;      // if ROTATED
};

KERNEL(1) {
    let_next_kernel_start();
    __shared__ Turns turns;
    const i64 row = blockIdx.x;
    if (ROTATED) turns.fill(args.frequencies, args.positions[row]);
    __syncthreads();
    wait_for_inputs();
    for (int head = warp_index(); head < HEADS; head += WARPS)
        finish_head(
            NORMED, args.norm, EPS, ROTATED, turns,
            [&](int i) { return load_value(Type(INPUT), args.input, row * INPUT_STRIDE + head * DIM + i); },
            [&](int i, float value) { store_value(Type(OUTPUT), args.output, row * STRIDE + head * DIM + i, value); });
}
