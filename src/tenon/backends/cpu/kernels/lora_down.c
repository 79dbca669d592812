// The first half of a LoRA: each row times its adapter's RANKS rows of f16, which are padded to PADDED columns.
// Operands: the input, the adapters' numbers, the output, the matrices. A task has RUN rows and AT_ONCE ranks.
#include "lora.h"

#define AT_ONCE 4
#define ROW_TASKS (RANKS / AT_ONCE)

INLINE void multiply(char *const *arg, const u16 *down, int first_row, int rows, int rank) {
  vf sums[TILE][AT_ONCE] = {0};
  for (int column = 0; column < COLUMNS; column += LANES) {
    vf x[TILE];
    UNROLLED for (int row = 0; row < rows; row++)
      x[row] = load_some(ROW(arg[0], X_STRIDE, first_row + row) + column, COLUMNS % LANES ? COLUMNS - column : LANES);
    UNROLLED for (int i = 0; i < AT_ONCE; i++) {
      const u16 *at = down + i * PADDED + column;
      __builtin_prefetch(at + AT_ONCE * PADDED);  // for the next task, which is most often this thread's
      vf weights = load_f16((const vhalf *)at);
      UNROLLED for (int row = 0; row < rows; row++) sums[row][i] = fused(x[row], weights, sums[row][i]);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int i = 0; i < AT_ONCE; i++)
      ROW(arg[2], Y_STRIDE, first_row + row)[rank + i] = lanes_sum(sums[row][i])[0];
}

int count_tasks(const Step *step, char *const *arg) { return CEIL_DIV(rows_of(step), RUN) * ROW_TASKS; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  int rank = task % ROW_TASKS * AT_ONCE, first = task / ROW_TASKS * RUN, end = MIN(first + RUN, rows_of(step));
  for (int row = first, rows; row < end; row += rows) {
    i64 adapter = adapter_of(arg[1], row);
    rows = rows_alike(arg[1], row, end);
    if (adapter < 0) continue;
    const u16 *down = (const u16 *)arg[3] + (adapter * RANKS + rank) * PADDED;
    if (rows == TILE) multiply(arg, down, row, TILE, rank);
    else multiply(arg, down, row, 1, rank);
  }
}
