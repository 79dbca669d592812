// linear_grid.h's `span_total` for IQ2 on AVX2, where loads set the pace. This has about half as many.
//
// Entries are bytes, ready to be multiplied, and the signs go to the inputs instead. An octet of LANES rows fills two
// vectors, its halves: one has rows 0, 1, 4 and 5, and the other has the rest.
#pragma once

#define PART_COLUMNS 16  // whose products fit in 16 bits
#define EACH_HALF(half) UNROLLED for (int half = 0; half < 2; half++)
#define EACH_SLOT(slot) UNROLLED for (int slot = 0; slot < 4; slot++)  // a half's rows

INSTRUCTION(vi, sign_bytes, "vpsignb")  // a's, times the signs of b's
INSTRUCTION(vi, interleave_low_bytes, "vpunpcklbw")
INSTRUCTION(vi, interleave_high_bytes, "vpunpckhbw")
INSTRUCTION(vi, add_neighbours, "vphaddd")

static const _Alignas(8) u32 grid_bytes[1 << INDEX_BITS][2] = {GRID_BYTES};

// Each row's four indices of a unit, which one load brings to a scalar register.
#if HIGH_INDEX_BITS
typedef u16 Index;
typedef union { vi vector; u64 of[4]; } Fours;
#else
typedef u8 Index;
#endif

INLINE vi splat_octet(const void *bytes) {
  vi result;
  __asm__("vpbroadcastq %1, %0" : "=x"(result) : "m"(*(const u8(*)[8])bytes));
  return result;
}

// For each row of a half, its lane of `first` and then that of `second`.
INLINE vi half_of(vi first, vi second, int half) {
  if (half) return __builtin_shufflevector(first, second, 2, 10, 3, 11, 6, 14, 7, 15);
  return __builtin_shufflevector(first, second, 0, 8, 1, 9, 4, 12, 5, 13);
}

// The entries of a half's next indices, which leave `fours`.
INLINE vi next_entries(u64 fours[4]) {
  vi entries[4];
  EACH_SLOT(slot) {
    __asm__("" : "+r"(fours[slot]));  // or the compiler would load each index by itself
    entries[slot] = splat_octet(grid_bytes[(Index)fours[slot]]);
    fours[slot] >>= 8 * sizeof(Index);
  }
#define BLEND_SLOT(slot) __asm__("vpblendd %2, %1, %0, %0" : "+x"(entries[0]) : "x"(entries[slot]), "i"(3 << 2 * slot))
  BLEND_SLOT(1); BLEND_SLOT(2); BLEND_SLOT(3);
  return entries[0];
}

INLINE vi span_total(const GridSpan *span, int w, const Input *x) {
  const GridRows *rows = span->of + w;
#if HIGH_INDEX_BITS
  Fours joined[SPAN / UNIT][2];
  UNROLLED for (int unit = 0; unit < SPAN / UNIT; unit++) {
    vi low = (vi)rows->low[unit], high = (vi)field(rows->high, unit, HIGH_INDEX_BITS, 0);
    joined[unit][0].vector = interleave_low_bytes(low, high), joined[unit][1].vector = interleave_high_bytes(low, high);
  }
  __asm__("" : "+m"(joined));  // loading a lane is faster than extracting it
#define FOUR_INDICES(unit, half, slot) joined[unit][half].of[slot]
#else
#define FOUR_INDICES(unit, half, slot) ((const u32 *)(rows->low + (unit)))[(slot) / 2 * 4 + 2 * (half) + (slot) % 2]
#endif
  vi multiples[GRID_GROUPS / 4], totals[2] = {0};
  UNROLLED for (int quad = 0; quad < GRID_GROUPS / 4; quad++) multiples[quad] = (vi)stored_multiples(rows, quad);
  UNROLLED for (int unit = 0; unit < SPAN / UNIT; unit++) {
    fetch_share(span, w, unit);
    vi signs[2], parts[2];
    u64 fours[2][4];
    EACH_HALF(half) {  // a byte of 0 would clear its input
      signs[half] = half_of((vi)(rows->signs[unit] << 4), (vi)rows->signs[unit], half) | 0x01010101;
      EACH_SLOT(slot) fours[half][slot] = FOUR_INDICES(unit, half, slot);
    }
    UNROLLED for (int octet = 0; octet < 4; octet++) {
      int column = unit * UNIT + 8 * octet, group = column / GRID_GROUP;
      vi inputs = splat_octet(x->values + column);
      EACH_HALF(half) {
        vi products = multiply_bytes(next_entries(fours[half]), sign_bytes(inputs, signs[half] << (3 - octet)));
        parts[half] = column % PART_COLUMNS ? (vi)((vpairs)parts[half] + (vpairs)products) : products;
        if ((column + 8) % PART_COLUMNS == 0) {
          vi byte = half_of(LANE_NUMBERS % 4 * 4, LANE_NUMBERS % 4 * 4, half) + group % 4;
          totals[half] = dot2(totals[half], parts[half],
                              shuffle_bytes(multiples[group / 4], byte * 0x10001 | (i32)0x80008000));
          __asm__ volatile("" : "+x"(totals[half]));  // or the compiler would regroup the sums, and spill them
        }
      }
    }
  }
  return add_neighbours(totals[0], totals[1]);
}
