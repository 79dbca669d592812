// linear_avx2.c's way with many rows and codes of 8 bits. It saves one instruction in four, and gives the same sums.
//
// Two unsigned codes times two inputs cannot overflow a 16-bit sum if the inputs' signs differ. Where they agree,
// `quantize` negates the second, and its code c must become 255 - c; the input's `start` makes up the difference.
// A quad has two such pairs, so there are four variants of its codes. They are laid out once for all the rows.
#pragma once
#include "input_int.h"

#define VECTORS_A_TASK (STREAMS * WIDE)
#define ACROSS MIN(VECTORS_A_TASK, 4)  // vectors of outputs that share each input
#define DOWN (8 / ACROSS)              // rows at a time
#define ROWS_AHEAD 8                   // whose inputs are fetched

// SLAB_SPANS of these must stay in the first cache.
typedef struct {
  vi codes[UNIT / 4][4][4];  // [quad][variant][vector]
  vf scale[4];
} Variants;

INLINE void lay_out_variants(Variants *variants, int v, const Span *span, int w) {
  prefetch(span + SLAB_SPANS, sizeof(Span));
  variants->scale[v] = span_scale(span, w);
  UNROLLED for (int q = 0; q < UNIT / 4; q++) {
    vi codes = code_quad(span->codes[0][w], q);
    UNROLLED for (u32 flips = 0; flips < 4; flips++)
      variants->codes[q][flips][v] = codes ^ (i32)(0x80808080 ^ flips % 2 * 0xff00 ^ flips / 2 * 0xff000000);
  }
}

#define EACH_SUM(r, v) UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < ACROSS; v++)

INLINE void add_slab(vf sum[][ACROSS], const Variants *variants, i64 spans, const Input *x, const Offsets at, int rows) {
  ROLLED for (const Variants *end = variants + spans; variants < end; variants++, x++) {
    vi total[DOWN][ACROSS], ones = splat_int(0x10001);
    EACH_SUM(r, v) total[r][v] = splat_int(INPUT(r)->start);
    UNROLLED for (int r = 0; r < rows && !EXPERTS; r++) prefetch((const char *)INPUT(r) + ROWS_AHEAD * X_STRIDE, sizeof(Input));
    UNROLLED for (int q = 0; q < UNIT / 4; q++)
      UNROLLED for (int r = 0; r < rows; r++) {
        const vi *codes = (const vi *)((const i64 *)variants->codes[q] + INPUT(r)->variants[q]);
        vi inputs = splat_word(INPUT(r)->flipped + 4 * q), part[ACROSS];
        UNROLLED for (int v = 0; v < ACROSS; v++) IN_ORDER("vpmaddubsw", part[v], codes[v], inputs);
        UNROLLED for (int v = 0; v < ACROSS; v++) IN_ORDER("vpmaddwd", part[v], part[v], ones);
        UNROLLED for (int v = 0; v < ACROSS; v++) IN_ORDER("vpaddd", total[r][v], total[r][v], part[v]);
      }
    float scale[DOWN];
    UNROLLED for (int r = 0; r < rows; r++) scale[r] = INPUT(r)->scale;
    EACH_SUM(r, v) {
      sum[r][v] = fused(to_float(total[r][v]), variants->scale[v] * scale[r], sum[r][v]);
      __asm__ volatile("" : "+m"(sum[r][v]));
    }
  }
}

__attribute__((noinline)) static void multiply_flipped(const char *panel, const char *inputs, char *y, const Places *places, i64 rows) {
  _Alignas(64) Variants variants[SLAB_SPANS];
  _Alignas(64) vf sums[MOST_ROWS][ACROSS];
  ROLLED for (int first = 0; first < VECTORS_A_TASK; first += ACROSS) {
    for (i64 row = 0; row < rows; row++)
      UNROLLED for (int v = 0; v < ACROSS; v++) sums[row][v] = splat(0);
    ROLLED for (i64 slab = 0; slab < SPANS; slab += SLAB_SPANS) {
      i64 spans = MIN(SLAB_SPANS, SPANS - slab), row = 0;
      ROLLED for (i64 s = 0; s < spans; s++)
        ROLLED for (int v = 0; v < ACROSS; v++)
          lay_out_variants(variants + s, v, (const Span *)(panel + (first + v) / WIDE * STREAM_BYTES) + slab + s, (first + v) % WIDE);
      ROLLED for (; row + DOWN <= rows; row += DOWN) {
        Offsets at;
        UNROLLED for (int r = 0; r < DOWN; r++) at.x[r] = X_OFFSET(places, row + r) - X_OFFSET(places, row);
        add_slab(sums + row, variants, spans, (const Input *)(inputs + X_OFFSET(places, row)) + slab, at, DOWN);
      }
      ROLLED for (; row < rows; row++)
        add_slab(sums + row, variants, spans, (const Input *)(inputs + X_OFFSET(places, row)) + slab, (Offsets){0}, 1);
    }
    for (i64 row = 0; row < rows; row++)
      UNROLLED for (int v = 0; v < ACROSS; v++)
        ((vf *)(y + Y_OFFSET(places, row) + (first + v) / WIDE * STREAM_OUTPUT_BYTES))[(first + v) % WIDE] = sums[row][v];
  }
}
