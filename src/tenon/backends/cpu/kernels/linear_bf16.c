// The matmul with bf16 weights that are held in 12 bits. It has the bits of linear_float.c.
//
// For a few rows, the weights are unpacked in registers. For more, a run of a panel's columns is unpacked once, and
// then added to the outputs of one tile of rows after another.
#define MOST_ROWS 512
#include "panel_bf16.h"
#include "tiles.h"

#define FEW_ROWS MIN(4, TILE)
#define STRIPS (COLUMNS / STRIP_COLUMNS)
#define STRIPS_IN(bytes) MIN(STRIPS, (bytes) / (STRIP_COLUMNS * (int)sizeof(Block)))
#define FOUR_COLUMNS (4 / COLUMN_VECTORS)  // that four vectors hold

// Adds the columns that four vectors hold, the first of which is column `k` of `x`.
INLINE void add_columns(vf sum[][WIDE], const vbf16 *values, const char *x, i64 k, const Offsets at, int rows) {
  UNROLLED for (int i = 0; i < FOUR_COLUMNS; i++) {
    vf weights[WIDE];
    UNROLLED for (int w = 0; w < WIDE; w++) weights[w] = column_vector((const Block *)values + i, 0, 0, w);
    UNROLLED for (int r = 0; r < rows; r++) {
      vf input = splat(((const float *)(x + at.x[r]))[k + i]);
      UNROLLED for (int w = 0; w < WIDE; w++) sum[r][w] = fused(weights[w], input, sum[r][w]);
    }
  }
}

INLINE const PanelHeader *panel_of(const char *panels, i64 stream) {
  return (const PanelHeader *)(panels + stream * STREAM_BYTES);
}

INLINE void multiply_few(const char *panels, const char *x, char *y, const RowOffsets *offsets, int rows) {
  Offsets at;
  UNROLLED for (int r = 0; r < rows; r++) at.x[r] = X_OFFSET(offsets, r), at.y[r] = Y_OFFSET(offsets, r);
  _Alignas(64) vf sums[STREAMS][FEW_ROWS][WIDE];
  _Alignas(64) vbf16 patched[STRIP_VECTORS];
  const Patch *patches[STREAMS];
  for (int stream = 0; stream < STREAMS; stream++) {
    patches[stream] = panel_of(panels, stream)->patches;
    EACH(r, w) sums[stream][r][w] = splat(0);
  }
  ROLLED for (i64 strip = 0; strip < STRIPS; strip++)
    ROLLED for (i64 stream = 0; stream < STREAMS; stream++) {
      const PanelHeader *panel = panel_of(panels, stream);
      const vbf16 *packed = packed_strip(panel, strip);
      const int is_irregular = panel->overflow || is_in_strip(patches[stream], strip);
      if (is_irregular) patches[stream] = unpack_strip((Block *)patched, panel, strip, patches[stream]);
      vf sum[FEW_ROWS][WIDE];
      EACH(r, w) sum[r][w] = sums[stream][r][w];
      ROLLED for (i64 four = 0; four < STRIP_VECTORS / 4; four++, packed += 3) {
        if (PREFETCH_BYTES) prefetch((const char *)packed + PACKED_STRIP_BYTES + PREFETCH_BYTES, 3 * sizeof(vbf16));
        vbf16 values[4];
        if (__builtin_expect(is_irregular, 0)) UNROLLED for (int v = 0; v < 4; v++) values[v] = patched[4 * four + v];
        else unpack_vectors(values, packed, panel->bases);
        add_columns(sum, values, x, strip * STRIP_COLUMNS + four * FOUR_COLUMNS, at, rows);
      }
      EACH(r, w) sums[stream][r][w] = sum[r][w];
    }
  ROLLED for (int stream = 0; stream < STREAMS; stream++, y += STREAM_OUTPUT_BYTES)
    EACH(r, w) OUTPUT(r, w) = sums[stream][r][w];
}

// What `tile` takes for its weights.
typedef struct {
  Block columns[STRIPS_IN(64 << 10) * STRIP_COLUMNS];
  i64 count, is_first;
  const vbf16 *next;  // as many packed columns, which are fetched meanwhile
} Unpacked;

INLINE void tile(const char *weights, const char *x, char *y, const Offsets at, int rows) {
  const Unpacked *unpacked = (const Unpacked *)weights;
  vf sum[TILE][WIDE];
  if (unpacked->is_first) EACH(r, w) sum[r][w] = splat(0);
  else EACH(r, w) sum[r][w] = OUTPUT(r, w);
  const vbf16 *next = unpacked->next;
  ROLLED for (i64 k = 0; k < unpacked->count; k += FOUR_COLUMNS, next += 3) {
    if (PREFETCH_BYTES) prefetch_far(next, 3 * sizeof(vbf16));
    add_columns(sum, (const vbf16 *)(unpacked->columns + k), x, k, at, rows);
  }
  EACH(r, w) OUTPUT(r, w) = sum[r][w];
}

// Short runs stay in the first cache. With many rows, it matters more that each row's inputs come in long runs.
__attribute__((noinline)) static void multiply_many(const char *panels, const char *x, char *y, const RowOffsets *at,
                                                    i64 rows) {
  _Alignas(64) Unpacked unpacked;
  const Patch *patches[STREAMS];
  for (int stream = 0; stream < STREAMS; stream++) patches[stream] = panel_of(panels, stream)->patches;
  const i64 run = rows <= 32 ? STRIPS_IN(8 << 10) : STRIPS_IN(64 << 10);
  ROLLED for (i64 first = 0; first < STRIPS; first += run)
    ROLLED for (i64 stream = 0; stream < STREAMS; stream++) {
      const PanelHeader *panel = panel_of(panels, stream);
      const i64 strips = MIN(run, STRIPS - first);
      ROLLED for (i64 strip = 0; strip < strips; strip++)
        patches[stream] = unpack_strip(unpacked.columns + strip * STRIP_COLUMNS, panel, first + strip, patches[stream]);
      unpacked.count = strips * STRIP_COLUMNS, unpacked.is_first = !first;
      unpacked.next = packed_strip(panel, first + strips);
      multiply_tiles((const char *)&unpacked, x + first * STRIP_COLUMNS * sizeof(float),
                     y + stream * STREAM_OUTPUT_BYTES, at, rows);
    }
}

INLINE void multiply(const char *panels, const char *x, char *y, const RowOffsets *at, i64 rows) {
  if (rows > FEW_ROWS) multiply_many(panels, x, y, at, rows);
  else if (rows == 1) multiply_few(panels, x, y, at, 1);
  else if (rows == 2) multiply_few(panels, x, y, at, 2);
  else if (rows == 3) multiply_few(panels, x, y, at, MIN(3, FEW_ROWS));
  else multiply_few(panels, x, y, at, FEW_ROWS);
}
