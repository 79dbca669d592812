// What the matmuls do with a panel in a grid format: see panel_grid.h.
//
// For several input rows it is expanded once, and the target's own kernel multiplies that. A lone row's products are
// taken straight from the grid's entries. The integer sums are the same, and so are the bits of the result.
#pragma once

#define GRID_PREFETCH_BYTES 2048

// By each unit of each of a span's vectors of rows.
INLINE void fetch_share(const GridSpan *span, int w, i64 unit) {
  enum { share = CEIL_DIV(sizeof(GridSpan) * UNIT, SPAN * WIDE) };
  prefetch((const char *)span + GRID_PREFETCH_BYTES + (w * (SPAN / UNIT) + unit) * share, share);
}

static const char *expand_panel(const char *panel, char *scratch) {
  ROLLED for (i64 s = 0; s < SPANS; s++) {
    prefetch((const GridSpan *)(panel + GRID_PREFETCH_BYTES) + s, sizeof(GridSpan));
    expand_span((Span *)scratch + s, (const GridSpan *)panel + s);
  }
  return scratch;
}

#if TARGET_AVX2 && GRID_SIGNS && OCTET_INDICES == 1
#include "linear_grid_avx2.h"
#else

// A group's sums before its first product: -ZERO times the sum of its inputs.
INLINE vi group_start(const Input *x, i64 group) {
#if CENTRED
  return splat_word(x->starts + group);
#else
  return splat_int(-ZERO * x->sums[group / 4 * 4 + group % 2 * 2 + group % 4 / 2]);
#endif
}

// The sums of a span's products for one vector of its rows.
INLINE vi span_total(const GridSpan *span, int w, const Input *x) {
  const GridRows *rows = span->of + w;
  WholeIndices whole;
  join_indices(&whole, rows);
  vi multiples[GRID_GROUPS], total = splat_int(0), part;
  UNROLLED for (int group = 0; group < GRID_GROUPS; group++) {
#if TARGET_AVX2
    multiples[group] = byte_in_both_halves((vi)stored_multiples(rows, group / 4), group % 4);
#else
    multiples[group] = (vi)stored_multiples(rows, group / 4) >> group % 4 * 8 & 255;
#endif
  }
  ROLLED for (i64 unit = 0; unit < SPAN / UNIT; unit++) {
    fetch_share(span, w, unit);
    UNROLLED for (int octet = 0; octet < 4; octet++) {
      vu codes = octet_codes(rows, &whole, unit, octet);
      i64 column = 8 * octet;
      if (column % GROUP == 0) part = group_start(x, unit * (UNIT / GROUP) + column / GROUP);
      UNROLLED for (int q = 0; q < 2; q++) {
        vi quad = code_quad(&codes, q), inputs = splat_word(x->values + unit * UNIT + column + 4 * q);
#if TARGET_AVX2
        part = (vi)((vpairs)part + (vpairs)multiply_bytes(quad, inputs));
#else
        part = dot4(part, quad, inputs);
#endif
      }
      if ((column + 8) % GROUP) continue;
      vi multiple = multiples[unit * (UNIT / GRID_GROUP) + column / GRID_GROUP];
#if TARGET_AVX2
      total = dot2(total, part, multiple);
#else
      total += part * multiple;
#endif
    }
  }
  return total;
}

#endif

static void multiply_lone_row(const char *panel, const char *inputs, char *y) {
  vf sums[WIDE] = {0};
  const GridSpan *span = (const GridSpan *)panel;
  ROLLED for (const Input *x = (const Input *)inputs; x < (const Input *)inputs + SPANS; x++, span++)
    ROLLED for (int w = 0; w < WIDE; w++)
      sums[w] = fused(to_float(span_total(span, w, x)), load_f16(span->scale + w) * (1.f / DIVISOR) * x->scale,
                      sums[w]);
  copy_bytes(y, sums, sizeof sums);
}
