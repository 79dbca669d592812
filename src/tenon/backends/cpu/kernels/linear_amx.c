// The matmul with quantised weights on AMX, which multiplies 16 rows of inputs by a vector's worth of weights' rows
// at once. A few rows go to linear_int.c. The integer sums are the same, and the floats are added up in the same
// order, so the bits are too.
#define BLOCK_ROWS 16
#define LEAST_ROWS 8
// A share's inputs should fit the second cache, and its sums the first. Spans with groups cost more to unpack for it.
#define MOST_ROWS (BLOCK_ROWS * (COLUMNS > 16384 ? 4 : COLUMNS > 6144 ? 6 : SPAN > GROUP ? 17 : 9))
#define TASK_ROWS MOST_ROWS
#define ROW_GRAIN BLOCK_ROWS
#define GATHERED_BYTES (MOST_ROWS * SPANS * sizeof(Input))
#include "linear_int.c"

#define DEPTH MIN(SPAN, 64)  // the columns that one instruction takes
#define STRETCH (GROUPS == 1 ? 2 : 1)  // the spans that are unpacked and multiplied together
// A span's groups have different scales, so its codes are multiplied by them first. That makes two bytes of each.
#define BYTES (GROUPS == 1 ? 1 : 2)
_Static_assert(WIDE == 2 && LANES == 16, "the tile registers are dealt out for this");

static const _Alignas(64) TileSettings tile_settings = {
    .palette = 1,
#if GROUPS == 1
// Tile registers 0 to 2 hold sums, and 3 holds inputs. 4 to 7 keep a stretch's codes for all its blocks.
    .row_bytes = {64, 64, 64, DEPTH, 64, 64, 64, 64},
    .rows = {BLOCK_ROWS, BLOCK_ROWS, BLOCK_ROWS, BLOCK_ROWS, DEPTH / 4, DEPTH / 4, DEPTH / 4, DEPTH / 4},
#else  // 0 to 3 hold sums, 4 and 5 hold inputs, and 6 and 7 hold codes.
    .row_bytes = {64, 64, 64, 64, DEPTH, DEPTH, 64, 64},
    .rows = {BLOCK_ROWS, BLOCK_ROWS, BLOCK_ROWS, BLOCK_ROWS, BLOCK_ROWS, BLOCK_ROWS, DEPTH / 4, DEPTH / 4},
#endif
};

typedef struct {
  vi codes[BYTES][WIDE][SPAN / 4];  // the highest byte is signed
  vf scale[WIDE], minimum[WIDE];
  vi group_minimums[WIDE][GROUPS / 2];  // in pairs, as `Input` has its sums
} Unpacked;
// A span of a block of rows, as `gathered` lays it out: a tile's rows must be evenly spaced, and within cache lines.
typedef struct {
  i8 values[BLOCK_ROWS][SPAN];
  struct Rest {  // of an `Input`
    float scale;
    union { float sum; i16 sums[(sizeof(Input) - SPAN - 4) / 2]; };
  } rest[BLOCK_ROWS];
} Block;
typedef vi Totals[BYTES][WIDE][BLOCK_ROWS];
typedef VECTOR(i8, 4 * LANES) vcodes;

INLINE vi weighed_byte(const Span *span, int w, int at, vi four, int byte) {
#if GROUPS == 1
  return (vi)((vcodes)four - (i8)ZERO);
#else
  int group = 4 * at / GROUP;
  vi biased = scale_quad(span, w, group / 4) >> group % 4 * 8 & 255;
  vpairs scale = (vpairs)(biased | biased << 16) - SCALE_ZERO;
  vu even = (vu)(((vpairs)(four & 0x00ff00ff) - ZERO) * scale);
  vu odd = (vu)(((vpairs)(four >> 8 & 0x00ff00ff) - ZERO) * scale);
  return (vi)(byte ? (even >> 8 & 0x00ff00ff) | (odd & 0xff00ff00) : (even & 0x00ff00ff) | (odd << 8 & 0xff00ff00));
#endif
}

INLINE void unpack_span(Unpacked *restrict to, const Span *restrict span) {
  UNROLLED for (int w = 0; w < WIDE; w++) {
    to->scale[w] = span_scale(span, w);
#if MINIMUM
    to->minimum[w] = span_minimum(span, w);
#endif
#if MINIMUM && GROUPS > 1
    UNROLLED for (int pair = 0; pair < GROUPS / 2; pair++)
      to->group_minimums[w][pair] = scale_quad(span, w, GROUPS / 4 + pair / 2) >> pair % 2 * 8 & 0x00ff00ff;
#endif
  }
  UNROLLED for (int unit = 0; unit < SPAN / UNIT; unit++)
    UNROLLED for (int q = 0; q < UNIT / 4; q++)
      UNROLLED for (int w = 0; w < WIDE; w++) {
        int at = unit * UNIT / 4 + q;
        vi four = code_quad(span->codes[unit][w], q);
        UNROLLED for (int byte = 0; byte < BYTES; byte++)
          to->codes[byte][w][at] = weighed_byte(span, w, at, four, byte);
      }
}

// Adds row `r` of the totals to its outputs.
INLINE void add_row(vf *restrict y, Totals *restrict totals, int r, const Unpacked *restrict spans,
                    const Block *restrict x, int count) {
  vf sum[WIDE] = {y[0], y[1]};
  UNROLLED for (int s = 0; s < count; s++)
    UNROLLED for (int w = 0; w < WIDE; w++) {
      vi total = totals[s][0][w][r];
#if GROUPS > 1
      total += totals[s][1][w][r] * 256;
#endif
#if MINIMUM && GROUPS > 1
      vi weighed = splat_int(0);
      UNROLLED for (int pair = 0; pair < GROUPS / 2; pair++)
        weighed = dot2(weighed, spans[s].group_minimums[w][pair], splat_word(x[s].rest[r].sums + 2 * pair));
      sum[w] = fused(to_float(weighed), spans[s].minimum[w] * x[s].rest[r].scale, sum[w]);
#elif MINIMUM
      sum[w] = fused(spans[s].minimum[w], splat(x[s].rest[r].sum), sum[w]);
#endif
      sum[w] = fused(to_float(total), spans[s].scale[w] * x[s].rest[r].scale, sum[w]);
    }
  y[0] = sum[0], y[1] = sum[1];
}

// A stretch's blocks follow one another, and then come the next stretch's. The last block's spare rows hold anything.
INLINE const char *gathered(void *room, int is_there, const char *x, const RowOffsets *at, i64 rows) {
  if (rows < LEAST_ROWS) return x;
  const i64 blocks = CEIL_DIV(rows, BLOCK_ROWS);
  ROLLED for (i64 row = 0; row < rows && !is_there; row++) {
    const Input *input = (const Input *)(x + X_OFFSET(at, row));
    const Input *next = (const Input *)(x + X_OFFSET(at, MIN(row + 2, rows - 1)));
    ROLLED for (u64 s = 0; s < SPANS; s++) {
      Block *block = (Block *)room + s / STRETCH * STRETCH * blocks +
                     row / BLOCK_ROWS * MIN(STRETCH, SPANS - s / STRETCH * STRETCH) + s % STRETCH;
      prefetch_far(next + s, sizeof(Input));
      copy_bytes(block->values[row % BLOCK_ROWS], input[s].values, SPAN);
      copy_bytes(block->rest + row % BLOCK_ROWS, &input[s].scale, sizeof(struct Rest));
    }
  }
  return room;
}

// The first block's rows share the fetching of later weights.
INLINE void fetch_row_share(const Span *span, int r) {
  enum { bytes = STRETCH * sizeof(Span), share = CEIL_DIV(bytes, 64 * BLOCK_ROWS) * 64, ahead = GROUPS == 1 ? 6 : 3 };
  if (r * share < bytes) prefetch_far((const char *)span + ahead * bytes + r * share, share);
}

#if GROUPS == 1

// Tiles reach the vector registers only through memory, which is slow to turn round. So a block's totals are added to
// the sums between the instructions that make the next block's.
INLINE const Block *multiply_stretch(const Span *span, const Block *x, vf sums[][WIDE], i64 rows, int count) {
#define ADD_ROWS(from, to) \
  if (first) UNROLLED for (int r = from; r < to; r++) { \
    if (first == BLOCK_ROWS) fetch_row_share(span, r); \
    add_row(sums[first - BLOCK_ROWS + r], totals[!turn], r, spans, x - count, count); \
  }
#define SECOND(instructions) if (count == 2) instructions
  _Alignas(64) Unpacked spans[STRETCH];
  _Alignas(64) Totals totals[2][STRETCH];
  ROLLED for (int s = 0; s < count; s++) unpack_span(spans + s, span + s);
  LOAD_TILE(4, spans[0].codes[0][0], 64), LOAD_TILE(5, spans[0].codes[0][1], 64);
  SECOND((LOAD_TILE(6, spans[1].codes[0][0], 64), LOAD_TILE(7, spans[1].codes[0][1], 64)));
  i64 first = 0, turn = 0;
  ROLLED for (; first < rows; first += BLOCK_ROWS, x += count, turn ^= 1) {
    Totals *now = totals[turn];
    ZERO_TILE(0), ZERO_TILE(1), LOAD_TILE(3, x[0].values, SPAN), DOT_SIGNED_TILE(0, 3, 4), DOT_SIGNED_TILE(1, 3, 5);
    ADD_ROWS(0, 5)
    SECOND((ZERO_TILE(2), LOAD_TILE(3, x[1].values, SPAN), DOT_SIGNED_TILE(2, 3, 6)));
    STORE_TILE(0, now[0][0][0], 64);
    SECOND((ZERO_TILE(0), DOT_SIGNED_TILE(0, 3, 7)));
    ADD_ROWS(5, 9)
    STORE_TILE(1, now[0][0][1], 64);
    ADD_ROWS(9, 12)
    SECOND(STORE_TILE(2, now[1][0][0], 64));
    ADD_ROWS(12, BLOCK_ROWS)
    SECOND(STORE_TILE(0, now[1][0][1], 64));
  }
  ROLLED for (i64 r = 0; r < rows - (first - BLOCK_ROWS); r++) {
    if (first == BLOCK_ROWS) fetch_row_share(span, r);
    add_row(sums[first - BLOCK_ROWS + r], totals[!turn], r, spans, x - count, count);
  }
  return x;
}

#else

INLINE void multiply_block(Totals totals, const Unpacked *span, const Block *x) {
#define MULTIPLY_PAIR(DOT, first, second, inputs, codes, column) \
  LOAD_TILE(6, (codes)[0] + (column) / 4, 64), DOT(first, inputs, 6), \
  LOAD_TILE(7, (codes)[1] + (column) / 4, 64), DOT(second, inputs, 7)
#define MULTIPLY(column, inputs) \
  LOAD_TILE(inputs, x->values[0] + column, SPAN), \
  MULTIPLY_PAIR(DOT_UNSIGNED_TILE, 0, 1, inputs, span->codes[0], column), \
  MULTIPLY_PAIR(DOT_SIGNED_TILE, 2, 3, inputs, span->codes[1], column)
  ZERO_TILE(0), ZERO_TILE(1), ZERO_TILE(2), ZERO_TILE(3);
  UNROLLED for (int column = 0; column < SPAN; column += 2 * DEPTH) MULTIPLY(column, 4), MULTIPLY(column + DEPTH, 5);
  STORE_TILE(0, totals[0][0], 64), STORE_TILE(1, totals[0][1], 64);
  STORE_TILE(2, totals[1][0], 64), STORE_TILE(3, totals[1][1], 64);
}

INLINE const Block *multiply_stretch(const Span *span, const Block *x, vf sums[][WIDE], i64 rows, int count) {
  _Alignas(64) Unpacked unpacked;
  _Alignas(64) Totals totals;
  unpack_span(&unpacked, span);
  ROLLED for (i64 first = 0; first < rows; first += BLOCK_ROWS, x++) {
    multiply_block(totals, &unpacked, x);
    ROLLED for (i64 r = 0; r < MIN(BLOCK_ROWS, rows - first); r++) {
      if (!first) fetch_row_share(span, r);
      add_row(sums[first + r], &totals, r, &unpacked, x, 1);
    }
  }
  return x;
}

#endif

static void multiply_panel(const Span *span, const Block *x, char *y, const RowOffsets *at, i64 rows) {
  _Alignas(64) vf sums[MOST_ROWS][WIDE];
  __builtin_memset(sums, 0, rows * sizeof *sums);
  enum { stretches = SPANS / STRETCH };
  ROLLED for (i64 stretch = 0, row = 0; stretch < stretches; stretch++, span += STRETCH) {
    for (; row < rows * (stretch + 1) / MAX(stretches, 1); row++)
      prefetch_to_write(y + Y_OFFSET(at, row), sizeof *sums);
    x = multiply_stretch(span, x, sums, rows, STRETCH);
  }
  if (SPANS % STRETCH) multiply_stretch(span, x, sums, rows, SPANS % STRETCH);
  for (i64 row = 0; row < rows; row++) copy_bytes(y + Y_OFFSET(at, row), sums[row], sizeof *sums);
}

INLINE void multiply(const char *panel, const char *x, char *y, const RowOffsets *at, i64 rows) {
  if (rows < LEAST_ROWS) return multiply_tiles(panel, x, y, at, rows);
  CONFIGURE_TILES(tile_settings);
  for (int stream = 0; stream < STREAMS; stream++)
    multiply_panel((const Span *)(panel + stream * STREAM_BYTES), (const Block *)x, y + stream * STREAM_OUTPUT_BYTES,
                   at, rows);
  RELEASE_TILES();
}
