// The product with quantised weights on AMX, which multiplies 16 rows of inputs by a vector's worth of weights' rows
// at once. Fewer rows go to linear_int.c. The integer sums are the same, and the floats are added up in the same
// order, so the bits are too.
#define MOST_ROWS MAX_ROWS
#include "linear_int.c"

#define BLOCK_ROWS 16
#define FEWEST_ROWS 32  // that repay unpacking the codes
#define DEPTH MIN(SPAN, 64)  // the columns that one instruction takes
// A span's groups have different scales, so its codes are multiplied by them first. That makes two bytes of each.
#define BYTES (GROUPS == 1 ? 1 : 2)
_Static_assert(WIDE == 2 && LANES == 16, "the tile registers are dealt out for this");

// Tile registers 0 to 3 hold sums, 4 holds inputs, and 5 to 7 hold codes.
static const _Alignas(64) struct {
  u8 palette, first_row, reserved[14];
  u16 row_bytes[16];
  u8 rows[16];
} tile_settings = {
    .palette = 1,
    .row_bytes = {64, 64, 64, 64, DEPTH, 64, 64, 64},
    .rows = {BLOCK_ROWS, BLOCK_ROWS, BLOCK_ROWS, BLOCK_ROWS, BLOCK_ROWS, DEPTH / 4, DEPTH / 4, DEPTH / 4},
};

typedef vi Codes[BYTES][WIDE][SPAN / 4];  // unsigned low bytes, then signed high ones
typedef vi Totals[BYTES][WIDE][BLOCK_ROWS];

INLINE void unpack_span(Codes codes, const Span *span) {
  UNROLLED for (int unit = 0; unit < SPAN / UNIT; unit++)
    UNROLLED for (int q = 0; q < UNIT / 4; q++) {
      fetch_ahead(span, unit, q);
      UNROLLED for (int w = 0; w < WIDE; w++) {
        vi four = code_quad(span->codes[unit][w], q);
        int at = unit * UNIT / 4 + q;
#if GROUPS == 1
        codes[0][w][at] = four;
#else
        int group = 4 * at / GROUP;
        vi biased = scale_quad(span, w, group / 4) >> group % 4 * 8 & 255;
        vpairs scale = (vpairs)(biased | biased << 16) - SCALE_ZERO;
        vu even = (vu)(((vpairs)(four & 0x00ff00ff) - ZERO) * scale), odd = (vu)(((vpairs)(four >> 8 & 0x00ff00ff) - ZERO) * scale);
        codes[0][w][at] = (vi)((even & 0x00ff00ff) | (odd << 8 & 0xff00ff00));
        codes[1][w][at] = (vi)((even >> 8 & 0x00ff00ff) | (odd & 0xff00ff00));
#endif
      }
    }
}

INLINE void multiply_block(Totals totals, Codes codes, const Input *x, const Places *at, i64 first) {
  const char *values = (const char *)x + X_OFFSET(at, first);
  _Alignas(64) char gathered[BLOCK_ROWS][SPAN];  // a tile's rows must be evenly spaced
  for (int r = 0; EXPERTS && r < BLOCK_ROWS; r++) copy_bytes(gathered[r], (const char *)x + at->x[first + r], SPAN);
  ZERO_TILE(0); ZERO_TILE(1);
  if (BYTES == 2) { ZERO_TILE(2); ZERO_TILE(3); }
  UNROLLED for (int column = 0; column < SPAN; column += DEPTH) {
    LOAD_TILE(4, (EXPERTS ? gathered[0] : values) + column, EXPERTS ? SPAN : X_STRIDE);
    LOAD_TILE(5, codes[0][0] + column / 4, 64); DOT_UNSIGNED_TILE(0, 4, 5);
    LOAD_TILE(6, codes[0][1] + column / 4, 64); DOT_UNSIGNED_TILE(1, 4, 6);
#if BYTES == 2
    LOAD_TILE(7, codes[1][0] + column / 4, 64); DOT_SIGNED_TILE(2, 4, 7);
    LOAD_TILE(5, codes[1][1] + column / 4, 64); DOT_SIGNED_TILE(3, 4, 5);
#endif
  }
  STORE_TILE(0, totals[0][0], 64); STORE_TILE(1, totals[0][1], 64);
#if BYTES == 2
  STORE_TILE(2, totals[1][0], 64); STORE_TILE(3, totals[1][1], 64);
#endif
}

// Adds the span to the outputs of the rows `from` to `to`. The block's totals start at row `first`.
INLINE void add_block(Totals totals, const Span *restrict span, const Input *x, char *restrict y, const Places *at, i64 first, i64 from, i64 to) {
  for (i64 row = from; row < to; row++) {
    const Input *input = (const Input *)((const char *)x + X_OFFSET(at, row));
    vf *sum = (vf *)(y + Y_OFFSET(at, row));
    prefetch_far((const char *)(input + 1) + 63, sizeof(Input));  // a step's inputs may not fit the second cache
    UNROLLED for (int w = 0; w < WIDE; w++) {
      vi total = totals[0][w][row - first];
#if GROUPS > 1
      total += totals[1][w][row - first] * 256;
#elif !MINIMUM
      total += input->start;
#endif
#if MINIMUM && GROUPS > 1
      sum[w] = fused(to_float(weighed_sums(span, w, input, GROUPS / 4)), from_f16(span->minimum[w]) * input->scale, sum[w]);
#elif MINIMUM
      sum[w] = fused(from_f16(span->minimum[w]), splat(input->sum), sum[w]);
#endif
      sum[w] = fused(to_float(total), span_scale(span, w) * input->scale, sum[w]);
    }
  }
}

static void multiply_panel(const Span *span, const Input *x, char *y, const Places *at, i64 rows) {
  _Alignas(64) Codes codes;
  _Alignas(64) Totals totals[2];  // one block is added up while the next is multiplied
  for (i64 row = 0; row < rows; row++) __builtin_memset(y + Y_OFFSET(at, row), 0, PANEL_ROWS * sizeof(float));
  i64 blocks = CEIL_DIV(rows, BLOCK_ROWS);
#define FIRST_OF(block) MIN((block) * BLOCK_ROWS, rows - BLOCK_ROWS)  // the last block overlaps the one before it
  ROLLED for (int s = 0; s < SPANS; s++, span++, x++) {
    unpack_span(codes, span);
    ROLLED for (i64 next = 0, done = -1; done < blocks; next++, done++) {
      if (next < blocks) multiply_block(totals[next % 2], codes, x, at, FIRST_OF(next));
      if (done >= 0) add_block(totals[done % 2], span, x, y, at, FIRST_OF(done), done * BLOCK_ROWS, MIN(next * BLOCK_ROWS, rows));
    }
  }
}

INLINE void multiply(const char *panel, const char *x, char *y, const Places *at, i64 rows) {
  if (rows < FEWEST_ROWS) return multiply_tiles(panel, x, y, at, rows);
  CONFIGURE_TILES(tile_settings);
  for (int stream = 0; stream < STREAMS; stream++)
    multiply_panel((const Span *)(panel + stream * STREAM_BYTES), (const Input *)x, y + stream * STREAM_OUTPUT_BYTES, at, rows);
  RELEASE_TILES();
}
