// Counts the pairs of each expert in each slice of a large step, for moe_sort.cu.
#include "moe_pairs.cuh"

struct Args {
    int* slice_counts;  // [slice, ABSENT + 1]
    const float* ids;
    const int* tokens;
};

KERNEL(1) {
    let_next_kernel_start();
    __shared__ int counts[ABSENT + 1];
    const Pairs pairs(args.ids, *args.tokens);
    for (int expert = threadIdx.x; expert <= ABSENT; expert += THREADS) counts[expert] = 0;
    __syncthreads();
    wait_for_inputs();
    pairs.for_each(pairs.start, pairs.stop, [&](int, int expert) { atomicAdd(counts + expert, 1); });
    __syncthreads();
    for (int expert = threadIdx.x; expert <= ABSENT; expert += THREADS)
        args.slice_counts[blockIdx.x * (ABSENT + 1) + expert] = counts[expert];
}
