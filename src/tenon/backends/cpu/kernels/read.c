// Reads memory and does nothing else: the ceiling for a decode step. Operand: TASKS * TASK_BYTES bytes.
#include "step.h"

const i64 scratch_bytes = sizeof(vi);

int count_tasks(const Step *step, char *const *arg) { return TASKS; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  const char *start = arg[0] + (i64)task * TASK_BYTES;
  vi seen = {0};
  for (i64 at = 0; at < TASK_BYTES / STREAMS; at += 64)
    UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
      const char *line = start + stream * (TASK_BYTES / STREAMS) + at;
      if (PREFETCH_BYTES) prefetch(line + PREFETCH_BYTES, 64);
      UNROLLED for (int v = 0; v < 64 / (int)sizeof(vi); v++) seen ^= ((const vi *)line)[v];
    }
  *(vi *)scratch = seen;
}
