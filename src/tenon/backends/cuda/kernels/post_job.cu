// Tells the host that the kernels before this one have written the inputs of a subgraph.
// It does not let the next kernel start early, so that one may read what they wrote without waiting.
#include "mailbox.cuh"

struct Args {
    volatile Mailbox* mailbox;
    const int* rows;  // how many are real
    i64 first_job;    // the subgraph's job for one row
};

KERNEL(1) {
    wait_for_inputs();
    if (threadIdx.x > 0 || *args.rows == 0) return;
    __threadfence_system();
    args.mailbox->job = args.first_job + *args.rows - 1;
}
