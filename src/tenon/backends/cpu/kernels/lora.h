// What the two halves of a LoRA share. TILE rows of one adapter go through its weights together, which changes no sum.
#pragma once
#include "step.h"

#define RUN 32  // rows of a task
#define TILE (LANES == 16 ? 4 : 2)

const i64 scratch_bytes = 0;

INLINE int rows_of(const Step *step) { return OUTPUTS_ONLY ? step->outputs : step->rows; }
INLINE int adapter_of(char *adapters, int row) { return *ROW(adapters, ADAPTER_STRIDE, row); }  // -1 for none

// TILE, if so many rows from `row` on have one adapter. Otherwise 1.
INLINE int rows_alike(char *adapters, int row, int end) {
  for (int next = row; next < row + TILE; next++)
    if (next >= end || adapter_of(adapters, next) < 0 || adapter_of(adapters, next) != adapter_of(adapters, row))
      return 1;
  return TILE;
}
