// linear_int.c for AVX2, which has no dot product of four bytes. It multiplies unsigned by signed bytes into two 16-bit
// sums a lane: a "part", which must be widened before it overflows.
//
// A part may wrap on its way, so a CENTRED one, which starts at -ZERO times the sum of its inputs, takes twice as many
// quads. Unsigned codes of 8 bits would overflow at once. So they are SIGNED, and the inputs take their signs.
#include "input_int.h"
#include "tiles.h"

#define QUADS_A_PART (SIGNED ? 1 : MINIMUM && BITS == 5 ? 4 : GROUP / 4)

// Left to itself, a compiler regroups sums and hoists loads until it has to spill the wrong registers.
#define ADD_PRODUCTS(multiply, add, sum, a, b) \
  do { \
    vi products; \
    __asm__ volatile(multiply " %3, %2, %1\n" add " %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b)); \
  } while (0)
#define IN_ORDER(mnemonic, result, a, b) __asm__ volatile(mnemonic " %2, %1, %0" : "=x"(result) : "x"(a), "x"(b))
#define LEAVE_IN_MEMORY(sum) \
  if (rows * WIDE > 4) __asm__ volatile("" : "+m"(sum))

// Adds 32 columns' products to `total`. `scales` has those of the unit's groups, in both halves of each lane.
INLINE void multiply_unit(const Span *span, const Input *x, int unit, vi scales[][WIDE], vi total[][WIDE], const Offsets at, int rows) {
  const char *values = (const char *)x->values + unit * UNIT;
  __asm__("" : "+r"(values));  // an address without an index is a shorter instruction
  vi part[TILE][WIDE];
  UNROLLED for (int q = 0; q < UNIT / 4; q++) {
    fetch_ahead(span, unit, q);
    int group = 4 * q / GROUP, starts = q % QUADS_A_PART == 0, ends = (q + 1) % QUADS_A_PART == 0;
    vi codes[WIDE], sizes[WIDE], scale[WIDE];
    UNROLLED for (int w = 0; w < WIDE; w++) {
      codes[w] = code_quad(span->codes[unit][w], q), scale[w] = scales[group][w];
      sizes[w] = SIGNED ? times_sign_of(codes[w], codes[w]) : codes[w];
    }
    EACH(r, w) {
      vi inputs = splat_word(values + at.x[r] + 4 * q);
      if (SIGNED) inputs = times_sign_of(inputs, codes[w]);
#if CENTRED
      if (starts) part[r][w] = splat_word(INPUT(r)->starts[unit * (UNIT / GROUP) + group]);
#endif
      if (starts && !CENTRED) part[r][w] = multiply_bytes(sizes[w], inputs);
      else ADD_PRODUCTS("vpmaddubsw", "vpaddw", part[r][w], sizes[w], inputs);
      if (!ends) continue;
      if (GROUPS == 1 && q < QUADS_A_PART) total[r][w] = multiply_pairs(part[r][w], scale[w]);
      else ADD_PRODUCTS("vpmaddwd", "vpaddd", total[r][w], part[r][w], scale[w]);
      if (GROUPS > 1 && !SIGNED) LEAVE_IN_MEMORY(total[r][w]);
    }
  }
}

INLINE void add_span(vf sum[][WIDE], const Span *span, const Input *x, const Offsets at, int rows) {
  _Alignas(32) vi total[TILE][WIDE], scales[GROUPS][WIDE];
  vf factor[WIDE];
#if GROUPS == 1
  UNROLLED for (int w = 0; w < WIDE; w++) scales[0][w] = splat_int(0x10001);
#else
  UNROLLED for (int group = 0; group < GROUPS; group++)
    UNROLLED for (int w = 0; w < WIDE; w++)
      scales[group][w] = (vi)((vpairs)byte_in_both_halves(scale_quad(span, w, group / 4), group % 4) - SCALE_ZERO);
#endif
#if MINIMUM
  UNROLLED for (int w = 0; w < WIDE; w++) factor[w] = load_f16(span->minimum + w);
#if GROUPS == 1
  EACH(r, w) sum[r][w] = fused(factor[w], splat(INPUT(r)->sum), sum[r][w]);
#else
  EACH(r, w) total[r][w] = splat_int(0);
  weigh_sums(span, x, GROUPS / 4, total, at, rows);
  EACH(r, w) {
    sum[r][w] = fused(to_float(total[r][w]), factor[w] * INPUT(r)->scale, sum[r][w]);
    LEAVE_IN_MEMORY(sum[r][w]);
  }
#endif
#endif
  EACH(r, w) total[r][w] = splat_int(0);
  ROLLED for (int unit = 0; unit < SPAN / UNIT; unit++)
    multiply_unit(span, x, unit, scales + unit * (UNIT / GROUP), total, at, rows);
  UNROLLED for (int w = 0; w < WIDE; w++) factor[w] = span_scale(span, w);
  EACH(r, w) {
    sum[r][w] = fused(to_float(total[r][w]), factor[w] * INPUT(r)->scale, sum[r][w]);
    LEAVE_IN_MEMORY(sum[r][w]);
  }
}

INLINE void tile(const char *panel, const char *inputs, char *y, const Offsets at, int rows) {
  _Alignas(32) vf sum[STREAMS][TILE][WIDE];
  for (int stream = 0; stream < STREAMS; stream++) EACH(r, w) sum[stream][r][w] = splat(0);
  ROLLED for (i64 s = 0; s < SPANS; s++)
    ROLLED for (i64 stream = 0; stream < STREAMS; stream++)
      add_span(sum[stream], (const Span *)(panel + stream * STREAM_BYTES) + s, (const Input *)inputs + s, at, rows);
  ROLLED for (int stream = 0; stream < STREAMS; stream++, y += STREAM_OUTPUT_BYTES) EACH(r, w) OUTPUT(r, w) = sum[stream][r][w];
}

#if FLIPPED
#include "flipped.h"

INLINE void multiply(const char *panel, const char *x, char *y, const Places *at, i64 rows) {
  if (rows < FLIPPED_ROWS) multiply_tiles(panel, x, y, at, rows);
  else multiply_flipped(panel, x, y, at, rows);
}
#endif
