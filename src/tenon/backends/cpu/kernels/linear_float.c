// The product with f32, f16 or bf16 weights, in f32. Each output is summed in the order of the columns.
#include "panel_float.h"
#include "linear.h"

INLINE void tile(const char *panel, const char *x, char *y, int rows) {
  vf sum[TILE][WIDE];
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int w = 0; w < WIDE; w++) sum[r][w] = splat(0);
  _Pragma("GCC unroll 2") for (i64 k = 0; k < COLUMNS; k++) {
    const Column *column = (const Column *)panel + k;
    prefetch((const char *)column + PREFETCH_BYTES, sizeof(Column));
    vf weights[WIDE];
    UNROLLED for (int w = 0; w < WIDE; w++) weights[w] = column_vector(column, w);
    UNROLLED for (int r = 0; r < rows; r++) {
      vf input = splat(((const float *)(x + r * X_STRIDE))[k]);
      UNROLLED for (int w = 0; w < WIDE; w++) sum[r][w] = fused(weights[w], input, sum[r][w]);
    }
  }
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int w = 0; w < WIDE; w++) ((vf *)(y + r * Y_STRIDE))[w] = sum[r][w];
}
