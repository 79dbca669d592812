// The part of panel_int.h for the grid formats, IQ1 to IQ3, which grid_formats.py describes.
//
// Their panels hold indices, in a `GridSpan` for each span. Looking those up expands it to an ordinary span, whose
// codes of 4 bits stand for entries of TABLE.
#pragma once

#define INDICES (SPAN / 8 * OCTET_INDICES)
#define HIGH_INDEX_BITS (INDEX_BITS - 8)
#define GRID_GROUPS (SPAN / GRID_GROUP)

// LANES rows, each in its own lane. Multiples and the indices' high bits are quads, as `field` reads them.
typedef struct {
  vu multiples[GRID_GROUPS / 8];
  vu low[INDICES / 4];  // a byte of each index
  vu high[INDICES * HIGH_INDEX_BITS / 32];
  vu signs[GRID_SIGNS * SPAN / UNIT];  // a bit for each octet of the unit, in each of the nibbles of its codes
} GridRows;

typedef struct {
  vhalf scale[WIDE];
  GridRows of[WIDE];
} GridSpan;

// Each entry as the codes of one quad, or of two.
static const u32 grid[1 << INDEX_BITS] = {GRID};

// The entry for each lane's index, which is its lane's first byte at `indices`, or its first two.
// The gather instructions are slower than this on Zen, and on Intel's processors that are patched for Downfall.
INLINE vu entries_of(const u8 *indices) {
#define ENTRY(lane, first) \
  grid[HIGH_INDEX_BITS ? *(const u16 *)(indices + 4 * (first + lane)) : indices[4 * (first + lane)]]
#if __AVX2__ && LANES >= 8
  VECTOR(u32, 8) eights[LANES / 8], one;
  UNROLLED for (int i = 0; i < LANES / 8; i++) {
#define BROADCAST(to, lane) __asm__("vpbroadcastd %1, %0" : "=x"(to) : "m"(ENTRY(lane, 8 * i)))
#define BLEND_IN(lane) \
  BROADCAST(one, lane); \
  __asm__("vpblendd %2, %1, %0, %0" : "+x"(eights[i]) : "x"(one), "i"(1 << lane))
    BROADCAST(eights[i], 0);
    BLEND_IN(1); BLEND_IN(2); BLEND_IN(3); BLEND_IN(4); BLEND_IN(5); BLEND_IN(6); BLEND_IN(7);
  }
  return __builtin_shufflevector(eights[0], eights[LANES / 8 - 1], EACH_LANE(PARTNER, 0));
#else
  return (vu){EACH_LANE(ENTRY, 0)};
#endif
}

// A span's indices in 16 bits, if they have more than 8: each four's first and third, then its second and fourth.
typedef struct { vu of[INDICES / 4][2]; } WholeIndices;

INLINE void join_indices(WholeIndices *whole, const GridRows *rows) {
#if HIGH_INDEX_BITS
  UNROLLED for (int i = 0; i < INDICES / 4; i++) {
    vu low = rows->low[i], high = field(rows->high, i, HIGH_INDEX_BITS, 0);
    whole->of[i][0] = (low & 0x00ff00ff) | (vu)((vpairs)high << 8);
    whole->of[i][1] = (low >> 8 & 0x00ff00ff) | (high & 0xff00ff00);
  }
  __asm__("" : "+m"(*whole));  // loading a lane is faster than extracting it
#endif
}

// The codes of one of a unit's four octets, as two quads.
INLINE vu octet_codes(const GridRows *rows, const WholeIndices *whole, i64 unit, int octet) {
  vu codes = {0};
  UNROLLED for (int i = 0; i < OCTET_INDICES; i++) {
    i64 own = octet * OCTET_INDICES + i, four = unit * OCTET_INDICES + own / 4;
    const u8 *low = (const u8 *)&rows->low[four] + own % 4;
    const u8 *both = (const u8 *)&whole->of[four][own % 2] + own % 4 / 2 * 2;
    codes |= entries_of(HIGH_INDEX_BITS ? both : low) << 4 * i;
  }
  if (GRID_SIGNS) codes |= rows->signs[unit] << (3 - octet) & 0x88888888;
  return codes;
}

INLINE vu stored_multiples(const GridRows *rows, int quad) { return field(rows->multiples, quad, 4, 1) | 0x01010101; }

// An ordinary span may have smaller groups, which then share a multiple.
INLINE vu expanded_multiples(const GridRows *rows, int index) {
  enum { sharing = GRID_GROUP / GROUP };
  vu quad = stored_multiples(rows, index / sharing);
  if (sharing == 1) return quad;
  quad >>= index % sharing * 32 / sharing;
  quad = (quad & 255) | (sharing == 2 ? quad << 8 & 0xff0000 : (quad & 255) << 16);
  return quad | quad << 8;
}

INLINE void expand_span(Span *restrict to, const GridSpan *restrict from) {
  ROLLED for (int w = 0; w < WIDE; w++) {
    const GridRows *rows = from->of + w;
    to->scale[w] = from->scale[w];
    UNROLLED for (int i = 0; i < SCALE_QUADS; i++) to->group_scales[w][i] = expanded_multiples(rows, i);
    WholeIndices whole;
    join_indices(&whole, rows);
    ROLLED for (i64 unit = 0; unit < SPAN / UNIT; unit++)
      UNROLLED for (int octet = 0; octet < 4; octet++) {
        vu codes = octet_codes(rows, &whole, unit, octet);
#if PAIRED
        vu first = codes & 0x0f0f0f0f, second = codes >> 4 & 0x0f0f0f0f;
        codes = __builtin_shufflevector(first, second, 0, 4, 1, 5) |
                __builtin_shufflevector(first, second, 2, 6, 3, 7) << 4;
#endif
        to->codes[unit][w][octet] = codes;
      }
  }
}
