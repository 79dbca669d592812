// The matmul with weights that are floats of any size, in f32. Each output is summed in the order of the columns.
#include "panel_float.h"
#include "tiles.h"

#define STRIP (BLOCK > 1 ? 8 : COLUMNS % 2 ? 1 : 2)  // columns that are unrolled together
#define STRIP_BYTES (sizeof(Block) * STRIP / BLOCK)
#define TURN_BYTES 256  // that a stream reads before the next one's turn, for each row

#if ROUNDED_INPUTS && STRIP == 2  // to bf16, as the weights are. One instruction then takes both columns of a strip.

INLINE void add_strips(vf sum[][WIDE], const char *panel, const char *x, const Offsets at, int rows, u64 from, u64 to) {
  enum { vectors = 8, most = vectors * LANES / 2 };  // of inputs, and so of strips, that are rounded at a time
  ROLLED for (; from < to; from += most) {
    u64 strips = MIN(most, to - from);
    vhalf inputs[TILE][vectors];
    for (u64 v = 0; v < CEIL_DIV(2 * strips, LANES); v++)
      UNROLLED for (int r = 0; r < rows; r++) inputs[r][v] = to_bf16(((const vf *)(x + at.x[r] + 8 * from))[v]);
    ROLLED for (u64 strip = 0; strip < strips; strip++) {
      const Block *columns = (const Block *)panel + 2 * (from + strip);
      if (PREFETCH_BYTES) prefetch((const char *)columns + PREFETCH_BYTES, STRIP_BYTES);
      vu weights[WIDE];
      UNROLLED for (int w = 0; w < WIDE; w++) {
        vu first = ((const vu *)columns)[w / 2], second = ((const vu *)(columns + 1))[w / 2];
        weights[w] = w % 2 ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
      }
      UNROLLED for (int r = 0; r < rows; r++) {
        vu pair = (vu)splat_word((const char *)inputs[r] + 4 * strip);
        UNROLLED for (int w = 0; w < WIDE; w++) sum[r][w] = dot2_bf16(sum[r][w], weights[w], pair);
      }
    }
  }
}

#else

// Adds the strips `from` to `to`.
INLINE void add_strips(vf sum[][WIDE], const char *panel, const char *x, const Offsets at, int rows, u64 from, u64 to) {
  ROLLED for (u64 strip = from; strip < to; strip++) {
    if (PREFETCH_BYTES) prefetch(panel + PREFETCH_BYTES + strip * STRIP_BYTES, STRIP_BYTES);
    UNROLLED for (int i = 0; i < STRIP; i++) {
      u64 first = strip * STRIP, k = first + i;
      const Block *block = (const Block *)panel + (BLOCK > 1 ? first / BLOCK : k);
      vf weights[WIDE];
      UNROLLED for (int w = 0; w < WIDE; w++) weights[w] = column_vector(block, first % BLOCK / 8, i, w);
      UNROLLED for (int r = 0; r < rows; r++) {
        vf input = splat(((const float *)(x + at.x[r]))[k]);
        UNROLLED for (int w = 0; w < WIDE; w++) sum[r][w] = fused(weights[w], input, sum[r][w]);
      }
    }
  }
}

#endif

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
  ROLLED for (int stream = 0; stream < STREAMS; stream++, y += STREAM_OUTPUT_BYTES)
    EACH(r, w) OUTPUT(r, w) = sums[stream][r][w];
}
