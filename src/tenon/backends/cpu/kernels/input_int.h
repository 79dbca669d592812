// What the products with quantised weights share: their input, which `quantize` in rows.h has rounded to 8 bits.
#pragma once
#include "panel_int.h"

#define CENTRED (TARGET_AVX2 && ZERO)  // see linear_avx2.c
#define FLIPPED (TARGET_AVX2 && SIGNED && GROUPS == 1)  // see flipped.h
#if FLIPPED
#define MOST_ROWS MAX_ROWS
#endif
#include "linear.h"

// A span of an input row. `layouts.py` must agree on the size.
typedef struct {
  i8 values[SPAN];
  float scale;
#if CENTRED
  i16 starts[GROUPS][2];  // -ZERO times the sum of a group's values: of the first two in each four, and of the others
#elif FLIPPED
  i32 start;
  i8 flipped[SPAN];
  u8 variants[SPAN / 4];  // for each quad: how far its variant of the codes is from the first, in 8 bytes
#elif GROUPS > 1
  i16 sums[GROUPS];  // of each group's values; each four in the order 0, 2, 1, 3
#elif MINIMUM
  float sum;  // of the values, scaled
#else
  i32 start;  // -ZERO times the sum of the values
#endif
} Input;

#define INPUT(r) ((const Input *)((const char *)x + at.x[r]))

// A line or two with each quad: a burst of prefetches fills the queue, and the arithmetic behind it waits.
INLINE void fetch_ahead(const Span *span, int unit, int q) {
  enum { unit_bytes = sizeof(Span) * UNIT / SPAN, lines = CEIL_DIV(unit_bytes, 64) };
  const char *ahead = (const char *)span + PREFETCH_BYTES + unit * unit_bytes;
  if (PREFETCH_BYTES) prefetch(ahead + lines * q / 8 * 64, (lines * (q + 1) / 8 - lines * q / 8) * 64);
}

#if GROUPS > 1 && !CENTRED
// Adds each group's sum of inputs times its scale (`first` is 0) or minimum (GROUPS / 4).
INLINE void weigh_sums(const Span *span, const Input *x, int first, vi total[][WIDE], const Offsets at, int rows) {
  UNROLLED for (int pair = 0; pair < GROUPS / 2; pair++) EACH(r, w) {
    vpairs two = (vpairs)(scale_quad(span, w, first + pair / 2) >> pair % 2 * 8 & 0x00ff00ff) - SCALE_ZERO;
    total[r][w] = dot2(total[r][w], (vi)two, splat_word(INPUT(r)->sums + 2 * pair));
  }
}
#endif
