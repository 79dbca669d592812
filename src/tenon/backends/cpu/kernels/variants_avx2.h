// linear_avx2.c's way with FLIPPED inputs in many rows. It gives the same sums with three instructions for four.
// A quad has two pairs that may be flipped, so there are four variants of its codes. All rows share one copy of them.
#pragma once

#define VARIANT_ROWS 40                // that repay laying them out
#define VARIANT_SPANS 4                // whose variants must stay in the first cache
#define ACROSS MIN(STREAMS * WIDE, 4)  // vectors of outputs that share each input
#define DOWN 2                         // rows at a time
#define EACH_ACROSS(v) UNROLLED for (int v = 0; v < ACROSS; v++)

typedef struct {
  Across codes[UNIT / 4][4];  // [quad][variant]
  vf scale[4];
} Variants;

INLINE void lay_out(Variants *variants, const Span *span) {
  EACH_ACROSS(v) {
    prefetch_far(SPAN_OF(v) + VARIANT_SPANS, sizeof(Span));
    variants->scale[v] = span_scale(SPAN_OF(v), v % WIDE);
    UNROLLED for (int q = 0; q < UNIT / 4; q++) {
      vi codes = code_quad(SPAN_OF(v)->codes[0][v % WIDE], q);
      UNROLLED for (u32 flips = 0; flips < 4; flips++)
        variants->codes[q][flips][v] = codes ^ (i32)(flips % 2 * 0xff00 ^ flips / 2 * 0xff000000);
    }
  }
}

INLINE void add_variants(vf *sums, const Variants *variants, i64 spans, const Input *x, const Offsets at, int rows) {
  ROLLED for (const Variants *end = variants + spans; variants < end; variants++, x++) {
    Across total[DOWN], part;
    vi start[DOWN];
    UNROLLED for (int r = 0; r < rows; r++) {
      if (!EXPERTS) prefetch((const char *)INPUT(r) + 2 * DOWN * X_STRIDE, sizeof(Input));
      start[r] = splat_word(INPUT(r)->starts);
    }
    // Each turn's parts are added between the next turn's multiplications, by when they are ready.
    UNROLLED for (int turn = 0; turn < UNIT / 4 * rows; turn++) {
      int q = turn / rows, r = turn % rows, last = (r + rows - 1) % rows;
      const vi *codes = (const vi *)((const i64 *)variants->codes[q] + INPUT(r)->variants[q]);
      vi inputs = splat_word(INPUT(r)->values + 4 * q);
      EACH_ACROSS(v) {
        if (turn) IN_ORDER("vpaddd", total[last][v], turn > rows ? total[last][v] : start[last], "x", part[v]);
        IN_ORDER("vpmaddubsw", part[v], codes[v], "x", inputs);
      }
      EACH_ACROSS(v) IN_ORDER("vpmaddwd", part[v], part[v], "x", splat_int(0x10001));
    }
    EACH_ACROSS(v) total[rows - 1][v] += part[v];
    UNROLLED for (int r = 0; r < rows; r++) {
      vf scale = splat(INPUT(r)->scale);
      EACH_ACROSS(v) {
        SUM(r, v) = fused(to_float(total[r][v]), variants->scale[v] * scale, SUM(r, v));
        LEAVE_IN_MEMORY(SUM(r, v));
      }
    }
  }
}

__attribute__((noinline)) static void multiply_variants(const char *panel, const char *inputs, char *y,
                                                        const RowOffsets *at, i64 rows) {
  _Alignas(64) Variants variants[VARIANT_SPANS];
  _Alignas(64) vf sums[MOST_ROWS * STREAMS * WIDE];
  __builtin_memset(sums, 0, rows * STREAMS * WIDE * sizeof(vf));
  ROLLED for (i64 first = 0; first < SPANS; first += VARIANT_SPANS)
    ROLLED for (i64 v = 0; v < STREAMS * WIDE; v += ACROSS) {
      const Span *span = (const Span *)panel + first;
      i64 spans = MIN(VARIANT_SPANS, SPANS - first), row = 0;
      ROLLED for (i64 s = 0; s < spans; s++) lay_out(variants + s, SPAN_OF(v) + s);
#define ADD_VARIANTS(count) \
  add_variants(&SUM(row, v), variants, spans, (const Input *)(inputs + X_OFFSET(at, row)) + first, \
               (Offsets){{0, X_OFFSET(at, row + count - 1) - X_OFFSET(at, row)}}, count)
      ROLLED for (; row + DOWN <= rows; row += DOWN) ADD_VARIANTS(DOWN);
      if (row < rows) ADD_VARIANTS(1);
    }
  for (i64 row = 0; row < rows; row++)
    UNROLLED for (int v = 0; v < STREAMS * WIDE; v++) STREAM_OUTPUT(y + Y_OFFSET(at, row), v) = SUM(row, v);
}
