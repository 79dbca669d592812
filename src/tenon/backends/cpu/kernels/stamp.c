// Notes the time, in nanoseconds. A profiled step has one of these between each two phases, and any other has none.
#include "step.h"

typedef struct { long seconds, nanoseconds; } Time;
int clock_gettime(int, Time *);

const i64 scratch_bytes = 0;

// The thread that ends a phase asks the next for its tasks at once.
int count_tasks(const Step *step, char *const *arg) {
  Time time;
  clock_gettime(CLOCK, &time);
  *(i64 *)arg[0] = time.seconds * 1000000000 + time.nanoseconds;
  return 0;
}

void run_task(const Step *step, char *const *arg, int task, void *scratch) {}
