// Waits for the host's results, and adds any part of the GPU's own. A thread has one column.
#include "mailbox.cuh"

struct Args {
    void* output;
    const volatile Mailbox* mailbox;
    const volatile float* results;
    const void* own;  // or null
    i64 rows;
};

KERNEL(1) {
    let_next_kernel_start();
    wait_for_inputs();
    if (threadIdx.x == 0) {
        while (*reinterpret_cast<const volatile i64*>(args.mailbox) > 0) {}  // both fields in one trip over the bus
        __threadfence_system();
    }
    __syncthreads();
    const int column = blockIdx.x * THREADS + threadIdx.x;
    for (i64 row = blockIdx.y; row < args.rows && column < WIDTH; row += gridDim.y) {
        const float own = args.own ? load_value(Type(OWN), args.own, row * OWN_STRIDE + column) : 0;
        store_value(Type(OUTPUT), args.output, row * STRIDE + column, args.results[row * RESULTS_STRIDE + column] + own);
    }
}
