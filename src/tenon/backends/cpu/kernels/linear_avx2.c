// linear_int.c for AVX2, which has no dot product of four bytes. It multiplies unsigned by signed bytes into two 16-bit
// sums a lane: a "part", which must be widened before it overflows.
//
// A part may wrap on its way, so a CENTRED one, which starts at -ZERO times the sum of its inputs, takes twice as many
// quads. Codes of 8 bits could overflow, but not where the two inputs' signs differ. So the inputs are FLIPPED:
// where the signs agree, `quantize` negates the second, and its code c must become 255 - c. `starts` has the rest.
#include "input_int.h"
#include "tiles.h"

#define QUADS_A_PART (MINIMUM && (BITS == 5 || BITS == 6) ? 128 >> BITS : GROUP / 4)

// A few rows leave registers for several streams at once. Their vectors of outputs then share each input.
#define VECTORS_FOR(rows) ((rows) > 4 ? 1 : (rows) <= 2 && FLIPPED ? 4 : 2)
#define TOGETHER(rows) MIN(STREAMS, MAX(VECTORS_FOR(rows) / WIDE, 1))
#define EACH_VECTOR(v) UNROLLED for (int v = 0, vectors = TOGETHER(rows) * WIDE; v < vectors; v++)
#define EACH_SUM(r, v) UNROLLED for (int r = 0; r < rows; r++) EACH_VECTOR(v)
#define SPAN_OF(v) ((const Span *)((const char *)span + (v) / WIDE * STREAM_BYTES))
#define SUM(r, v) sums[(r) * STREAMS * WIDE + (v)]
typedef vi Across[4];

// Where a span's codes come from: the weights, the weights with a copy kept for further rows, or that copy.
// Codes of 8 bits are as good as their copy, so none is made.
typedef enum { PACKED, KEEPING, KEPT } Source;
typedef Across Copy[SPAN / 4];

// Left to itself, a compiler regroups sums and hoists loads until it has to spill the wrong registers.
#define ADD_PRODUCTS(multiply, add, sum, a, b) \
  do { \
    vi products; \
    __asm__ volatile(multiply " %3, %2, %1\n" add " %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b)); \
  } while (0)
#define IN_ORDER(mnemonic, result, a, place, b) \
  __asm__ volatile(mnemonic " %2, %1, %0" : "=x"(result) : "x"(a), place(b))
#define LEAVE_IN_MEMORY(sum) __asm__ volatile("" : "+m"(sum))

// Adds 32 columns' products to `total`. `scales` has those of the unit's groups.
INLINE void multiply_unit(const Span *span, Source source, Across *copy, const Input *x, int unit, Across *scales,
                          Across *total, const Offsets at, int rows) {
  const char *values = (const char *)x->values + unit * UNIT;
  __asm__("" : "+r"(values));  // an address without an index is a shorter instruction
  Across part[MAX(TILE, 2)], codes, scale;
  UNROLLED for (int q = 0; q < UNIT / 4; q++) {
    int group = 4 * q / GROUP, starts = q % QUADS_A_PART == 0, ends = (q + 1) % QUADS_A_PART == 0;
    EACH_VECTOR(v) {
      if (source != KEPT && v % WIDE == 0) fetch_ahead(SPAN_OF(v), unit, q);
      if (source != KEPT) codes[v] = code_quad(SPAN_OF(v)->codes[unit][v % WIDE], q);
      if (source == KEEPING && BITS < 8) copy[q][v] = codes[v];
      scale[v] = scales[group][v];
    }
    UNROLLED for (int r = 0; r < rows; r++) {
      vi inputs = splat_word(values + at.x[r] + 4 * q), start = splat_int(0);
#if CENTRED || FLIPPED
      if (starts) start = splat_word(&INPUT(r)->starts[unit * (UNIT / GROUP) + group]);
#endif
#if FLIPPED
      vi flips = splat_word(values + __builtin_offsetof(Input, flips) + at.x[r] + 4 * q), pairs;
#endif
      EACH_VECTOR(v) {
        if (starts) part[r][v] = start;
#if FLIPPED
        if (source == KEPT && BITS < 8) IN_ORDER("vpxor", pairs, flips, "m", copy[q][v]);
        else if (BITS == 8) IN_ORDER("vpxor", pairs, flips, "m", SPAN_OF(v)->codes[unit][v % WIDE][q]);
        else IN_ORDER("vpxor", pairs, flips, "x", codes[v]);
        IN_ORDER("vpmaddubsw", pairs, pairs, "x", inputs);
        IN_ORDER("vpmaddwd", pairs, pairs, "x", splat_int(0x10001));
        IN_ORDER("vpaddd", part[r][v], part[r][v], "x", pairs);
        if (ends) total[r][v] += part[r][v] * scale[v];
#else
        if (starts && !CENTRED) part[r][v] = multiply_bytes(codes[v], inputs);
        else ADD_PRODUCTS("vpmaddubsw", "vpaddw", part[r][v], codes[v], inputs);
        if (ends && GROUPS == 1 && q < QUADS_A_PART) total[r][v] = multiply_pairs(part[r][v], scale[v]);
        else if (ends) ADD_PRODUCTS("vpmaddwd", "vpaddd", total[r][v], part[r][v], scale[v]);
#endif
        if (ends && GROUPS > 1 && rows * TOGETHER(rows) * WIDE > 4) LEAVE_IN_MEMORY(total[r][v]);
      }
    }
  }
}

INLINE void add_totals(vf *sums, Across *total, const vf *factor, const Input *x, const Offsets at, int rows) {
  UNROLLED for (int r = 0; r < rows; r++) {
    vf scale = splat(INPUT(r)->scale);
    EACH_VECTOR(v) {
      SUM(r, v) = fused(to_float(total[r][v]), factor[v] * scale, SUM(r, v));
      LEAVE_IN_MEMORY(SUM(r, v));
    }
  }
}

INLINE void add_span(vf *sums, const Span *span, Source source, Across *copy, const Input *x, const Offsets at,
                     int rows) {
  _Alignas(32) Across total[MAX(TILE, 2)], scales[GROUPS];  // a scale is in both halves of its lane, unless FLIPPED
  vf factor[4];
  UNROLLED for (int group = 0; group < GROUPS; group++) EACH_VECTOR(v) {
#if GROUPS == 1
    scales[group][v] = splat_int(FLIPPED ? 1 : 0x10001);
#elif FLIPPED
    scales[group][v] = (scale_quad(SPAN_OF(v), v % WIDE, group / 4) >> group % 4 * 8 & 255) - SCALE_ZERO;
#else
    scales[group][v] =
        (vi)((vpairs)byte_in_both_halves(scale_quad(SPAN_OF(v), v % WIDE, group / 4), group % 4) - SCALE_ZERO);
#endif
  }
#if MINIMUM
  EACH_VECTOR(v) factor[v] = span_minimum(SPAN_OF(v), v % WIDE);
#if GROUPS == 1
  EACH_SUM(r, v) SUM(r, v) = fused(factor[v], splat(INPUT(r)->sum), SUM(r, v));
#else
  Across weighed[MAX(TILE, 2)];  // after a store to `total`, the compiler would unpack the minimums again
  EACH_SUM(r, v) weighed[r][v] = weighed_sums(SPAN_OF(v), v % WIDE, INPUT(r), GROUPS / 4);
  add_totals(sums, weighed, factor, x, at, rows);
#endif
#endif
  EACH_SUM(r, v) total[r][v] = splat_int(0);
  ROLLED for (int unit = 0; unit < SPAN / UNIT; unit++)
    multiply_unit(span, source, source == PACKED ? 0 : copy + unit * (UNIT / 4), x, unit,
                  scales + unit * (UNIT / GROUP), total, at, rows);
  EACH_VECTOR(v) factor[v] = span_scale(SPAN_OF(v), v % WIDE);
  add_totals(sums, total, factor, x, at, rows);
}

#define STREAM_OUTPUT(y, v) ((vf *)((y) + (v) / WIDE * STREAM_OUTPUT_BYTES))[(v) % WIDE]

INLINE void tile(const char *panel, const char *inputs, char *y, const Offsets at, int rows) {
  _Alignas(32) vf sums[TILE * STREAMS * WIDE];
  for (int i = 0; i < rows * STREAMS * WIDE; i++) sums[i] = splat(0);
  ROLLED for (const Span *span = (const Span *)panel; span < (const Span *)panel + SPANS;
              span++, inputs += sizeof(Input))
    ROLLED for (i64 v = 0; v < STREAMS * WIDE; v += TOGETHER(rows) * WIDE)
      add_span(sums + v, SPAN_OF(v), PACKED, 0, (const Input *)inputs, at, rows);
  ROLLED for (int v = 0; v < STREAMS * WIDE; v++)
    UNROLLED for (int r = 0; r < rows; r++) STREAM_OUTPUT(y + at.y[r], v) = SUM(r, v);
}

#if FLIPPED
// A row needs two vectors of input for each quad, so tiles are low and wide, and take turns on a slab of spans.

#define SLAB_SPANS (256 / SPAN)
#define ROWS_AHEAD 2  // whose inputs are fetched

INLINE void add_slab(vf *sums, const Span *span, i64 spans, Source source, Copy *copy, const char *x, i64 second_row,
                     int rows) {
  ROLLED for (const Span *end = span + spans; span < end; span++, copy++, x += sizeof(Input)) {
    UNROLLED for (int r = 0; r < rows && !EXPERTS; r++) prefetch(x + (ROWS_AHEAD + r) * X_STRIDE, sizeof(Input));
    add_span(sums, span, source, *copy, (const Input *)x, (Offsets){{0, second_row}}, rows);
  }
}

__attribute__((noinline)) static void multiply_slabs(const char *panel, const char *inputs, char *y,
                                                     const RowOffsets *at, i64 rows) {
  _Alignas(64) Copy copy[SLAB_SPANS];
  _Alignas(64) vf sums[MOST_ROWS * STREAMS * WIDE];
  __builtin_memset(sums, 0, rows * STREAMS * WIDE * sizeof(vf));
  i64 most = MIN(CEIL_DIV(rows, 4), SLAB_SPANS);  // a few rows wait for memory, and must ask for it evenly
  ROLLED for (i64 first = 0; first < SPANS; first += most)
    ROLLED for (i64 v = 0; v < STREAMS * WIDE; v += TOGETHER(2) * WIDE) {
      const Span *span = (const Span *)panel + first;
      i64 spans = MIN(most, SPANS - first);
#define ADD_SLAB(row, source, count) \
  add_slab(&SUM(row, v), SPAN_OF(v), spans, source, copy, inputs + X_OFFSET(at, row) + first * sizeof(Input), \
           X_OFFSET(at, (row) + count - 1) - X_OFFSET(at, row), count)
      if (rows % 2) ADD_SLAB(0, KEEPING, 1);
      else ADD_SLAB(0, KEEPING, 2);
      ROLLED for (i64 row = 2 - rows % 2; row < rows; row += 2) {
        for (int i = 0; first + spans == SPANS && i < 2 * TOGETHER(2); i++)
          __builtin_prefetch(&STREAM_OUTPUT(y + Y_OFFSET(at, row + i % 2), v + i / 2 * WIDE), 1);
        ADD_SLAB(row, KEPT, 2);
      }
    }
  for (i64 row = 0; row < rows; row++)
    UNROLLED for (int v = 0; v < STREAMS * WIDE; v++) STREAM_OUTPUT(y + Y_OFFSET(at, row), v) = SUM(row, v);
}

#include "variants_avx2.h"

INLINE void multiply(const char *panel, const char *x, char *y, const RowOffsets *at, i64 rows) {
  if (rows <= MIN(BITS == 8 ? 2 : 4, TILE)) multiply_tile(panel, x, y, at, rows);
  else if (GROUPS == 1 && !MINIMUM && rows >= VARIANT_ROWS) multiply_variants(panel, x, y, at, rows);
  else multiply_slabs(panel, x, y, at, rows);
}

#endif
