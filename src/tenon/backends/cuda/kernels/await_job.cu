// Waits for the host's results, and adds any part of the GPU's own. A thread has one column.
#include "mailbox.cuh"

struct Args {
    void* output;
    const Mailbox* mailbox;
    const volatile float* results;
    const void* own;  // or null
    i64 rows;
};

KERNEL(1) {
    let_next_kernel_start();
    wait_for_inputs();
    while (threadIdx.x == 0 && is_busy(args.mailbox)) {}
    __syncthreads();
    const int column = blockIdx.x * THREADS + threadIdx.x;
    for (i64 row = blockIdx.y; row < args.rows && column < WIDTH; row += gridDim.y) {
        const float own = args.own ? load_value(Type(OWN), args.own, row * OWN_STRIDE + column) : 0;
        store_value(Type(OUTPUT), args.output, row * STRIDE + column,
                    args.results[row * RESULTS_STRIDE + column] + own);
    }
}
