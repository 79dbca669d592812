// Multiplies and adds in registers, and does nothing else: the ceiling for a prefill.
// A task is ROUNDS * SUMS * LANES multiplications of floats or, for INTEGERS, four times as many of bytes.
// AMX and i8mm can exceed it, as it uses dot4 there too.
#include "step.h"

const i64 scratch_bytes = (SUMS + 2) * sizeof(vi);

int count_tasks(const Step *step, char *const *arg) { return TASKS; }

#if __x86_64__
#define OPAQUE(x) __asm__ volatile("" : "+x"(x))
#elif __aarch64__
#define OPAQUE(x) __asm__ volatile("" : "+w"(x))
#else
#define OPAQUE(x) __asm__ volatile("" : "+m"(x))
#endif

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  vi sum[SUMS], a = splat_int(0x3c010101), b = a;
  UNROLLED for (int i = 0; i < SUMS; i++) sum[i] = splat_int(0);
  ROLLED for (int round = 0; round < ROUNDS; round++) UNROLLED for (int i = 0; i < SUMS; i++) {
    OPAQUE(a);
#if !INTEGERS
    sum[i] = (vi)fused((vf)a, (vf)b, (vf)sum[i]);
#elif TARGET_AVX2
    sum[i] = (vi)((vpairs)sum[i] + (vpairs)multiply_bytes(a, b));
#else
    sum[i] = dot4(sum[i], a, b);
#endif
    OPAQUE(sum[i]);
  }
  UNROLLED for (int i = 0; i < SUMS; i++) ((vi *)scratch)[i] = sum[i];
}
