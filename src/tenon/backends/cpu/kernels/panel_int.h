// The layout in memory of every quantised format. `layouts.py` has each format's parameters, and explains them.
//
// A panel is WIDE * LANES rows of a matrix. Each row keeps to one lane, so a matmul needs no sum across lanes. A
// "quad" is a vector of four bytes for each of LANES rows: the codes of four columns, or the scales of four groups.
// Quads of fewer than 8 bits share vectors, their low and their high bits apart.
#pragma once
#include "vector.h"

#define PANEL_ROWS (WIDE * LANES)
#define SPANS (COLUMNS / SPAN)
#define GROUPS (SPAN / GROUP)
#define UNIT 32                    // columns
#define SIGNED (!ZERO && (!MINIMUM || BITS == 8))  // the codes are in two's complement

// For i8mm the codes are PAIRED: of each two quads, the first has both's columns for two rows, and the second for the
// other two. So a row's quad q is in this quad and lane.
#if TARGET_I8MM
#define PAIRED 1
#else
#define PAIRED 0
#endif
#define QUAD_OF(q, lane) (PAIRED ? (q) / 2 * 2 + (lane) / 2 : (q))
#define LANE_OF(q, lane) (PAIRED ? (lane) % 2 * 2 + (q) % 2 : (lane))

#define LOW_BITS(bits) ((bits) == 8 ? 8 : (bits) >= 4 ? 4 : 2)
#define LOW_VECTORS(quads, bits) CEIL_DIV((quads) * LOW_BITS(bits), 8)
#define VECTORS(quads, bits) (LOW_VECTORS(quads, bits) + CEIL_DIV((quads) * ((bits) - LOW_BITS(bits)), 8))
#define SCALE_QUADS (GROUPS / 4 * (1 + MINIMUM))  // the groups' scales, then their minimums

#if POWER_SCALE
typedef vbyte Factors;
#elif SCALES_F32
typedef vf Factors;
#else
typedef vhalf Factors;
#endif

typedef struct {
  Factors scale[WIDE];
#if MINIMUM
  Factors minimum[WIDE];  // as the file has it, which `span_minimum` explains
#endif
#if GROUPS > 1
  vu group_scales[WIDE][VECTORS(SCALE_QUADS, SCALE_BITS)];
#endif
  vu codes[SPAN / UNIT][WIDE][VECTORS(UNIT / 4, BITS)];
} Span;

// The `index`th field of `width` bits in each byte, moved to bit `to`.
INLINE vu field(const vu *vectors, int index, int width, int to) {
  int from = index * width % 8;
  vu bits = vectors[index * width / 8];
  return bits >> MAX(from - to, 0) << MAX(to - from, 0) & (((1u << width) - 1) << to) * 0x01010101u;
}

INLINE vi quad(const vu *vectors, int index, int quads, int bits) {
  int low = LOW_BITS(bits);
  vu bytes = field(vectors, index, low, 0);
  if (bits > low) bytes |= field(vectors + LOW_VECTORS(quads, bits), index, bits - low, low);
  return (vi)bytes;
}

// Four columns' integers, each plus ZERO.
INLINE vi code_quad(const vu *unit, int index) {
  vi codes = quad(unit, index, UNIT / 4, BITS);
#ifdef TABLE
  static const u8 table[64] = {TABLE, TABLE, TABLE, TABLE};
  codes = look_up(table, codes);
#endif
  return codes;
}

INLINE vf load_factors(const Factors *factors) {
#if POWER_SCALE  // 2^(byte - 128), of which the two smallest are subnormal
  vu power = __builtin_convertvector(*factors, vu) & 255;
  return choose(power < 2, (vf)((power + 1) << 21), (vf)((power - 1) << 23));
#elif SCALES_F32
  return *factors;
#elif SCALES_BF16
  return (vf)(__builtin_convertvector(*factors, vu) << 16);
#else
  return load_f16(factors);
#endif
}

INLINE vf span_scale(const Span *span, int w) {
#if DIVISOR
  return load_factors(span->scale + w) * (1.f / DIVISOR);
#else
  return load_factors(span->scale + w);
#endif
}

#if MINIMUM
// Codes of 8 bits are multiplied less 128, so their minimum is the value of that code. No type but f32 would hold it.
INLINE vf span_minimum(const Span *span, int w) {
  vf stored = load_factors(span->minimum + w);
  if (BITS < 8) return stored;
  if (ZERO_POINTS) return (128 - stored) * span_scale(span, w);
  return fused(span_scale(span, w), splat(128), stored);
}
#endif

#if GROUPS > 1
INLINE vi scale_quad(const Span *span, int w, int index) {
  return quad(span->group_scales[w], index, SCALE_QUADS, SCALE_BITS);
}
#endif

#if INDEX_BITS
#include "panel_grid.h"
#endif

// One row of the matrix, as floats.
#ifdef COLUMNS
INLINE void unpack_row(const char *weights, i64 row, float *out) {
  int w = row % PANEL_ROWS / LANES, lane = row % LANES;
  for (i64 s = row / PANEL_ROWS * SPANS, end = s + SPANS; s < end; s++) {
#if INDEX_BITS
    Span span[1];
    expand_span(span, (const GridSpan *)weights + s);
#else
    const Span *span = (const Span *)weights + s;
#endif
    for (int group = 0; group < GROUPS; group++) {
      float scale = span_scale(span, w)[lane], minimum = 0;
#if MINIMUM
      minimum = load_factors(span->minimum + w)[lane];
#endif
#if GROUPS > 1
      scale *= (scale_quad(span, w, group / 4)[lane] >> group % 4 * 8 & 255) - SCALE_ZERO;
      if (ZERO_POINTS) minimum = 1;
      if (MINIMUM) minimum *= scale_quad(span, w, (GROUPS + group) / 4)[lane] >> group % 4 * 8 & 255;
#endif
      for (int column = group * GROUP; column < (group + 1) * GROUP; column += 4) {
        int q = column % UNIT / 4;
        i32 codes = code_quad(span->codes[column / UNIT][w], QUAD_OF(q, lane))[LANE_OF(q, lane)];
        for (int i = 0; i < 4; i++, codes >>= 8) {
          int code = (SIGNED ? (i8)codes : (u8)codes - ZERO) + (MINIMUM && BITS == 8) * 128;
          *out++ = ZERO_POINTS ? scale * (code - minimum) : scale * code + minimum;
        }
      }
    }
  }
}
#endif
