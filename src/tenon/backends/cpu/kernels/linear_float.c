// The product with weights that are floats of any size, in f32. Each output is summed in the order of the columns.
#include "panel_float.h"
#include "tiles.h"

#define STRIP (BLOCK > 1 ? 8 : COLUMNS % 2 ? 1 : 2)  // columns that are unrolled together
#define STRIP_BYTES (sizeof(Block) * STRIP / BLOCK)
#define TURN_BYTES 256  // that a stream reads before the next one's turn, for each row

// Adds the strips `from` to `to`.
INLINE void add_strips(vf sum[][WIDE], const char *panel, const char *x, const Offsets at, int rows, u64 from, u64 to) {
  ROLLED for (u64 strip = from; strip < to; strip++) {
    if (PREFETCH_BYTES) prefetch(panel + PREFETCH_BYTES + strip * STRIP_BYTES, STRIP_BYTES);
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
}

INLINE void tile(const char *panel, const char *x, char *y, const Offsets at, int rows) {
  enum { strips = COLUMNS / STRIP };
  u64 turn = STREAMS == 1 ? strips : CEIL_DIV(TURN_BYTES * rows, STRIP_BYTES);  // with more rows, memory matters less
  _Alignas(sizeof(vf)) vf sums[STREAMS][TILE][WIDE];
  for (int stream = 0; stream < STREAMS; stream++) EACH(r, w) sums[stream][r][w] = splat(0);
  ROLLED for (u64 from = 0; from < strips; from += turn)
    ROLLED for (i64 stream = 0; stream < STREAMS; stream++) {
      vf sum[TILE][WIDE];
      EACH(r, w) sum[r][w] = sums[stream][r][w];
      add_strips(sum, panel + stream * STREAM_BYTES, x, at, rows, from, MIN(from + turn, strips));
      EACH(r, w) sums[stream][r][w] = sum[r][w];
    }
  ROLLED for (int stream = 0; stream < STREAMS; stream++, y += STREAM_OUTPUT_BYTES) EACH(r, w) OUTPUT(r, w) = sums[stream][r][w];
}
