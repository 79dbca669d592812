// The product with weights that are floats of any size, in f32. Each output is summed in the order of the columns.
#include "panel_float.h"
#include "tiles.h"

#define STRIP (BLOCK > 1 ? 8 : COLUMNS % 2 ? 1 : 2)  // columns that are unrolled together

INLINE void tile(const char *panel, const char *x, char *y, const Offsets at, int rows) {
  vf sum[TILE][WIDE];
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int w = 0; w < WIDE; w++) sum[r][w] = splat(0);
  ROLLED for (u64 strip = 0; strip < COLUMNS / STRIP; strip++) {
    prefetch(panel + PREFETCH_BYTES + strip * (sizeof(Block) * STRIP / BLOCK), sizeof(Block) * STRIP / BLOCK);
    UNROLLED for (int i = 0; i < STRIP; i++) {
      u64 k = strip * STRIP + i;
      vf weights[WIDE];
      UNROLLED for (int w = 0; w < WIDE; w++) weights[w] = column_vector((const Block *)panel + k / BLOCK, k % BLOCK, w);
      UNROLLED for (int r = 0; r < rows; r++) {
        vf input = splat(((const float *)(x + at.x[r]))[k]);
        UNROLLED for (int w = 0; w < WIDE; w++) sum[r][w] = fused(weights[w], input, sum[r][w]);
      }
    }
  }
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int w = 0; w < WIDE; w++) ((vf *)(y + at.y[r]))[w] = sum[r][w];
}
