// The product with quantised weights. The input has been rounded to 8 bits by `quantize` in rows.h.
//
// Within a span all arithmetic is on integers, and exact. The spans are then added up as floats, in their order. So a
// result does not depend on how many rows are multiplied at once.
#include "panel_int.h"
#include "linear.h"

// A span of an input row.
typedef struct {
  i8 values[SPAN];
  float scale;
#if GROUPS > 1
  i16 sums[GROUPS];  // of each group's values; each four in the order 0, 2, 1, 3
#elif MINIMUM
  float sum;  // of the values, scaled
#else
  i32 start;  // -ZERO times the sum of the values
#endif
} Input;

#define EACH(r, w) UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int w = 0; w < WIDE; w++)
#define INPUT(r) ((const Input *)((const char *)x + at.x[r]))
#define OUTPUT(r, w) ((vf *)(y + at.y[r]))[w]

// Products gather in a `part` for QUADS_A_PART quads, which is then scaled and added to a 32-bit total.
#if TARGET_AVX2  // A part is two 16-bit sums, and must end before they can overflow.

// Unsigned 8-bit codes would overflow at once. So they are signed, and the inputs take their signs.
#define QUADS_A_PART MIN(GROUP / 4, SIGNED ? 1 : LARGEST_CODE < 16 ? 8 : LARGEST_CODE < 32 ? 4 : 2)

INLINE vi add_products(vi part, vi codes, vi x, int first) {
  if (SIGNED) x = times_sign_of(x, codes), codes = times_sign_of(codes, codes);
  vi products = multiply_bytes(codes, x);
  if (first) return products;
  __asm__("vpaddw %1, %0, %0" : "+v"(part) : "v"(products));  // a plain sum would be regrouped, and spill registers
  return part;
}
INLINE vi part_scale(vi biased) { return (vi)((vpairs)(biased | biased << 16) - SCALE_ZERO); }
INLINE vi add_part(vi total, vi part, vi scale) {
  __asm__("vpaddd %1, %0, %0" : "+v"(total) : "v"(multiply_pairs(part, scale)));
  return total;
}

#else

#define QUADS_A_PART (GROUP / 4)

INLINE vi add_products(vi part, vi codes, vi x, int first) {
  if (first) part = splat_int(0);
  return dot4(part, codes, x);
}
INLINE vi part_scale(vi biased) { return biased - SCALE_ZERO; }
INLINE vi add_part(vi total, vi part, vi scale) { return total + part * scale; }

#endif

// Adds 32 columns' products to `total`. `scales` has those of the unit's groups.
INLINE void multiply_unit(const Span *span, const Input *x, int unit, vi scales[][WIDE], vi total[][WIDE], const Offsets at, int rows) {
  enum { unit_bytes = sizeof(Span) * UNIT / SPAN, lines = CEIL_DIV(unit_bytes, 64) };
  const char *ahead = (const char *)span + PREFETCH_BYTES + unit * unit_bytes;
  vi part[TILE][WIDE];
  UNROLLED for (int q = 0; q < UNIT / 4; q++) {
    // A line or two at a time: a burst of prefetches fills the queue, and the arithmetic behind it waits.
    prefetch(ahead + lines * q / 8 * 64, (lines * (q + 1) / 8 - lines * q / 8) * 64);
    vi codes[WIDE];
    UNROLLED for (int w = 0; w < WIDE; w++) codes[w] = code_quad(span->codes[unit][w], q);
    EACH(r, w) {
      vi inputs = splat_word(INPUT(r)->values + unit * UNIT + 4 * q);
#if GROUPS == 1 && !TARGET_AVX2
      total[r][w] = dot4(total[r][w], codes[w], inputs);
#else
      part[r][w] = add_products(part[r][w], codes[w], inputs, q % QUADS_A_PART == 0);
      if ((q + 1) % QUADS_A_PART == 0) total[r][w] = add_part(total[r][w], part[r][w], scales[4 * q / GROUP][w]);
#endif
    }
  }
}

#if GROUPS == 1

INLINE void tile(const char *panel, const char *inputs, char *y, const Offsets at, int rows) {
  const Span *span = (const Span *)panel;
  vf sum[TILE][WIDE];
  vi total[TILE][WIDE], ones[1][WIDE];
  EACH(r, w) sum[r][w] = splat(0), ones[0][w] = part_scale(splat_int(1));
  ROLLED for (const Input *x = (const Input *)inputs; x < (const Input *)inputs + SPANS; x++, span++) {
#if MINIMUM
    EACH(r, w) total[r][w] = splat_int(0), sum[r][w] = fused(from_f16(span->minimum[w]), splat(INPUT(r)->sum), sum[r][w]);
#else
    EACH(r, w) total[r][w] = splat_int(ZERO ? INPUT(r)->start : 0);
#endif
    multiply_unit(span, x, 0, ones, total, at, rows);
    EACH(r, w) sum[r][w] = fused(to_float(total[r][w]), span_scale(span, w) * INPUT(r)->scale, sum[r][w]);
  }
  EACH(r, w) OUTPUT(r, w) = sum[r][w];
}

#else

// Adds each group's sum of inputs times its scale (`first` is 0) or minimum (GROUPS / 4).
INLINE void weigh_sums(const Span *span, const Input *x, int first, vi total[][WIDE], const Offsets at, int rows) {
  UNROLLED for (int pair = 0; pair < GROUPS / 2; pair++) EACH(r, w) {
    vpairs two = (vpairs)(scale_quad(span, w, first + pair / 2) >> pair % 2 * 8 & 0x00ff00ff) - SCALE_ZERO;
    total[r][w] = dot2(total[r][w], (vi)two, splat_word(INPUT(r)->sums + 2 * pair));
  }
}

// The sums stay in the output, as the registers are needed for the totals and the parts.
INLINE void tile(const char *panel, const char *inputs, char *y, const Offsets at, int rows) {
  const Span *span = (const Span *)panel;
  EACH(r, w) OUTPUT(r, w) = splat(0);
  ROLLED for (const Input *x = (const Input *)inputs; x < (const Input *)inputs + SPANS; x++, span++) {
    vi total[TILE][WIDE], scales[GROUPS][WIDE];
    UNROLLED for (int group = 0; group < GROUPS; group++)
      UNROLLED for (int w = 0; w < WIDE; w++)
        scales[group][w] = part_scale(scale_quad(span, w, group / 4) >> group % 4 * 8 & 255);
    EACH(r, w) total[r][w] = splat_int(0);
    if (MINIMUM || ZERO) weigh_sums(span, x, MINIMUM ? GROUPS / 4 : 0, total, at, rows);
#if MINIMUM
    EACH(r, w) OUTPUT(r, w) = fused(to_float(total[r][w]), from_f16(span->minimum[w]) * INPUT(r)->scale, OUTPUT(r, w));
#endif
    EACH(r, w) total[r][w] *= -ZERO;
    ROLLED for (int unit = 0; unit < SPAN / UNIT; unit++)
      multiply_unit(span, x, unit, scales + unit * (UNIT / GROUP), total, at, rows);
    EACH(r, w) OUTPUT(r, w) = fused(to_float(total[r][w]), span_scale(span, w) * INPUT(r)->scale, OUTPUT(r, w));
  }
}

#endif
