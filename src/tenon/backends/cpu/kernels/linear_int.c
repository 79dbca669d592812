// The matmul with quantised weights.
//
// Within a span all arithmetic is on integers, and exact. The spans are then added up as floats, in their order. So a
// result does not depend on how many rows are multiplied at once.
#include "input_int.h"
#include "tiles.h"

#if PAIRED
#include "unit_i8mm.h"
#else

// Adds the products with a row's quad `q` of the 32 inputs at `values`.
INLINE vi add_products(vi sum, vi codes, const i8 *values, int q) {
#if TARGET_NEON
  return dot4_by_word(sum, codes, ((const vi *)values)[q / 4], q % 4);
#else
  return dot4(sum, codes, splat_word(values + 4 * q));
#endif
}

// Adds 32 columns' products to `total`. `scales` has those of the unit's groups.
INLINE void multiply_unit(const Span *span, const Input *x, int unit, vi scales[][WIDE], vi total[][WIDE],
                          const Offsets at, int rows) {
  vi part[TILE][WIDE];  // a group's sums
  UNROLLED for (int q = 0; q < UNIT / 4; q++) {
    fetch_ahead(span, unit, q);
    vi codes[WIDE];
    UNROLLED for (int w = 0; w < WIDE; w++) codes[w] = code_quad(span->codes[unit][w], q);
    EACH(r, w) {
      const i8 *values = INPUT(r)->values + unit * UNIT;
#if GROUPS == 1
      total[r][w] = add_products(total[r][w], codes[w], values, q);
#else
      part[r][w] = add_products(q % (GROUP / 4) ? part[r][w] : splat_int(0), codes[w], values, q);
      if ((q + 1) % (GROUP / 4) == 0) total[r][w] += part[r][w] * scales[4 * q / GROUP][w];
#endif
    }
  }
}

#endif

// Each span in turn, of each stream in turn.
#define EACH_SPAN \
  ROLLED for (const Input *x = (const Input *)inputs; x < (const Input *)inputs + SPANS; x++, first++) \
    ROLLED for (i64 stream = 0; stream < STREAMS; stream++)
#define STREAM_SPAN ((const Span *)((const char *)first + stream * STREAM_BYTES))

#if GROUPS == 1

INLINE void tile(const char *panel, const char *inputs, char *y, const Offsets at, int rows) {
  const Span *first = (const Span *)panel;
  vf sums[STREAMS][TILE][WIDE];
  vi total[TILE][WIDE];
  for (int stream = 0; stream < STREAMS; stream++) EACH(r, w) sums[stream][r][w] = splat(0);
  EACH_SPAN {
    const Span *span = STREAM_SPAN;
    vf(*sum)[WIDE] = sums[stream];
#if MINIMUM
    EACH(r, w) sum[r][w] = fused(span_minimum(span, w), splat(INPUT(r)->sum), sum[r][w]);
#endif
#if ZERO
    EACH(r, w) total[r][w] = splat_int(INPUT(r)->start);
#else
    EACH(r, w) total[r][w] = splat_int(0);
#endif
    multiply_unit(span, x, 0, 0, total, at, rows);
    EACH(r, w) sum[r][w] = fused(to_float(total[r][w]), span_scale(span, w) * INPUT(r)->scale, sum[r][w]);
  }
  for (int stream = 0; stream < STREAMS; stream++, y += STREAM_OUTPUT_BYTES)
    EACH(r, w) OUTPUT(r, w) = sums[stream][r][w];
}

#else

// The sums stay in the output, as the registers are needed for the totals and the parts.
INLINE void tile(const char *panel, const char *inputs, char *outputs, const Offsets at, int rows) {
  const Span *first = (const Span *)panel;
  for (char *y = outputs; y < outputs + STREAMS * STREAM_OUTPUT_BYTES; y += STREAM_OUTPUT_BYTES)
    EACH(r, w) OUTPUT(r, w) = splat(0);
  EACH_SPAN {
    const Span *span = STREAM_SPAN;
    char *y = outputs + stream * STREAM_OUTPUT_BYTES;
    vi total[TILE][WIDE], scales[GROUPS][WIDE];
    UNROLLED for (int group = 0; group < GROUPS; group++)
      UNROLLED for (int w = 0; w < WIDE; w++)
        scales[group][w] = (scale_quad(span, w, group / 4) >> group % 4 * 8 & 255) - SCALE_ZERO;
    EACH(r, w) total[r][w] = MINIMUM || ZERO ? weighed_sums(span, w, INPUT(r), MINIMUM ? GROUPS / 4 : 0) : splat_int(0);
#if MINIMUM
    EACH(r, w) OUTPUT(r, w) = fused(to_float(total[r][w]), span_minimum(span, w) * INPUT(r)->scale, OUTPUT(r, w));
#endif
    EACH(r, w) total[r][w] *= -ZERO;
    ROLLED for (int unit = 0; unit < SPAN / UNIT; unit++)
      multiply_unit(span, x, unit, scales + unit * (UNIT / GROUP), total, at, rows);
    EACH(r, w) OUTPUT(r, w) = fused(to_float(total[r][w]), span_scale(span, w) * INPUT(r)->scale, OUTPUT(r, w));
  }
}

#endif
