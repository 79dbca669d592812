// What the two products share: a task multiplies one panel by all rows, up to TILE of them at a time.
// Operands: the weights, the input, the output. The includer defines `tile`.
#pragma once
#include "step.h"

#define ROWS (TAKEN ? step->outputs : step->rows)

INLINE void tile(const char *panel, const char *x, char *y, int rows);

const i64 scratch_bytes = 0;

int count_tasks(const Step *step) { return ROWS ? PANELS : 0; }

// A function for each row count, in which every loop over rows is unrolled and every sum has a register.
#define TILE_OF(rows) \
  __attribute__((noinline)) static void tile_##rows(const char *panel, const char *x, char *y) { \
    if (rows <= TILE) tile(panel, x, y, MIN(rows, TILE)); \
  }
TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  static void (*const tiles[])(const char *, const char *, char *) = {tile_1, tile_2, tile_3, tile_4, tile_5, tile_6};
  const char *panel = arg[0] + (i64)task * PANEL_BYTES;
  char *y = arg[2] + task * PANEL_ROWS * sizeof(float);
  for (i64 row = 0, left = CEIL_DIV(ROWS, TILE); left; left--) {
    int rows = (ROWS - row) / left;  // even shares: 7 rows are faster as 3 + 4 than as 6 + 1
    tiles[rows - 1](panel, arg[1] + row * X_STRIDE, y + row * Y_STRIDE);
    row += rows;
  }
}
