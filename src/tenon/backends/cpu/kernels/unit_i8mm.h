// `multiply_unit` of linear_int.c for ARM's i8mm, which multiplies two rows of inputs by two rows of weights at once.
// The codes are PAIRED for it: see panel_int.h. A last, odd row is paired with itself.
#pragma once
#include "input_int.h"

INLINE vi halves(vi a, vi b, int high) {
  return high ? __builtin_shufflevector(a, b, 2, 3, 6, 7) : __builtin_shufflevector(a, b, 0, 1, 4, 5);
}

#define EACH_PAIR(r, w) UNROLLED for (int r = 0; r < rows; r += 2) UNROLLED for (int w = 0; w < WIDE; w++)

INLINE void multiply_unit(const Span *span, const Input *x, int unit, vi scales[][WIDE], vi total[][WIDE],
                          const Offsets at, int rows) {
  vi part[TILE + 1][WIDE];  // [r] has rows r and r + 1 with the lower lanes' weights, and [r + 1] with the upper lanes'
  UNROLLED for (int q = 0; q < UNIT / 4; q++) {
    fetch_ahead(span, unit, q);
    vi codes[WIDE];
    UNROLLED for (int w = 0; w < WIDE; w++) codes[w] = code_quad(span->codes[unit][w], q);
    EACH_PAIR(r, w) {
      int next = MIN(r + 1, rows - 1), column = unit * UNIT + q / 4 * 16;
      vi inputs = halves(*(const vi *)(INPUT(r)->values + column), *(const vi *)(INPUT(next)->values + column),
                         q / 2 % 2);
      part[r + q % 2][w] = dot8_of_pairs(q % (GROUP / 4) < 2 ? splat_int(0) : part[r + q % 2][w], codes[w], inputs);
    }
    if ((q + 1) % (GROUP / 4) == 0) EACH(r, w) {
      vi sums = halves(part[r - r % 2][w], part[r - r % 2 + 1][w], r % 2);
      total[r][w] += GROUPS == 1 ? sums : sums * scales[4 * q / GROUP][w];
    }
  }
}
