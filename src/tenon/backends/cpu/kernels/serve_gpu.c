// The thread that runs a GPU's offloaded subgraphs as they are posted. See cuda/offload/mailbox.py.
#include "system.h"

#define SPIN_NS 1000000     // after a job it spins this long,
#define YIELD_NS 100000000  // then offers its core to others, and after this long looks only between naps
#define NAP_MS 4

typedef struct { i32 job, closed; } Mailbox;  // as in cuda/kernels/mailbox.cuh
typedef struct {
  const void *phase;
  i64 phases;
  const i32 *message;
  const char *results;
  i64 rows, width, stride, padded_width;
} Job;
typedef void RunStep(void *pool, const void *phase, int phases, const i32 *message, const void *sampler, int samples,
                     void *choice);

void serve(Mailbox *mailbox, const Job *jobs, float *results, RunStep *run_step, void *pool) {
  for (i64 last = now(); !__atomic_load_n(&mailbox->closed, __ATOMIC_RELAXED);) {
    const Job *job = jobs + __atomic_load_n(&mailbox->job, __ATOMIC_ACQUIRE);
    if (job == jobs) {
      i64 idle = now() - last;
      if (idle > YIELD_NS) nap(NAP_MS);
      else if (idle > SPIN_NS) yield_core();
      continue;
    }
    run_step(pool, job->phase, job->phases, job->message, 0, 0, 0);
    for (i64 row = 0; row < job->rows; row++)
      copy_bytes(results + row * job->padded_width, job->results + row * job->stride, job->width * sizeof(float));
    __atomic_store_n(&mailbox->job, 0, __ATOMIC_SEQ_CST);
    last = now();
  }
}
