// Tells the host that the kernels before this one have written the inputs of a subgraph.
#include "mailbox.cuh"

struct Args {
    Mailbox* mailbox;
    const int* rows;  // how many are real
    i64 first_job;    // the subgraph's job for one row
};

KERNEL(1) {
    let_next_kernel_start();
    wait_for_inputs();
    if (threadIdx.x == 0) post(args.mailbox, args.first_job, *args.rows);
}
