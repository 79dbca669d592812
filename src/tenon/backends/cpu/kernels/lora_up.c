// The second half of a LoRA: each of TILES tiles of 16 outputs is RANK of a row's values times a matrix of f16.
// Operands: what lora_down.c made, the adapters' numbers, the output, the matrices, and each tile's first value.
#include "lora.h"

#define TASK_TILES 32
#define ROW_TASKS CEIL_DIV(TILES, TASK_TILES)
#define VECTORS (16 / LANES)

INLINE void multiply(char *const *arg, const vhalf *up, int first_row, int rows, int tile) {
  int first = ((const float *)arg[4])[tile];
  vf sums[TILE][VECTORS] = {0};
  for (int rank = 0; rank < RANK; rank += 2) {
    __builtin_prefetch(up + rank * VECTORS + 2048 / sizeof *up);
    UNROLLED for (int i = 0; i < 2 * VECTORS; i++) {
      vf weights = load_f16(up + rank * VECTORS + i);
      UNROLLED for (int row = 0; row < rows; row++) {
        vf x = splat(ROW(arg[0], X_STRIDE, first_row + row)[first + rank + i / VECTORS]);
        sums[row][i % VECTORS] = fused(x, weights, sums[row][i % VECTORS]);
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int i = 0; i < VECTORS; i++)
      ((vf *)ROW(arg[2], Y_STRIDE, first_row + row))[tile * VECTORS + i] = sums[row][i];
}

int count_tasks(const Step *step, char *const *arg) { return CEIL_DIV(rows_of(step), RUN) * ROW_TASKS; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  int from = task % ROW_TASKS * TASK_TILES, to = MIN(from + TASK_TILES, TILES);
  int first = task / ROW_TASKS * RUN, end = MIN(first + RUN, rows_of(step));
  for (int row = first, rows; row < end; row += rows) {
    i64 adapter = adapter_of(arg[1], row);
    rows = rows_alike(arg[1], row, end);
    for (int tile = from; tile < to; tile++) {
      const vhalf *up = (const vhalf *)arg[3] + (MAX(adapter, 0) * TILES + tile) * RANK * VECTORS;
      if (adapter < 0) __builtin_memset(ROW(arg[2], Y_STRIDE, row) + 16 * tile, 0, 16 * sizeof(float));
      else if (rows == TILE) multiply(arg, up, row, TILE, tile);
      else multiply(arg, up, row, 1, tile);
    }
  }
}
