// pack_int.c for the grid formats.
#include "panel_int.h"

#include "../../kernels/grid_blocks.h"

// The signs of an octet, each at the lowest bit of its code's nibble: four in the low nibbles, and four in the high.
INLINE u32 spread_signs(u32 signs) {
  return ((signs & 15) * 0x204081 & 0x01010101) | ((signs >> 4) * 0x204081 & 0x01010101) << 4;
}

// Adds field i to a row's quads.
INLINE void add_field(u32 *words, int i, int bits, u32 value) {
  words[i / 4 * bits / 8] |= value << (i % 4 * 8 + i / 4 * bits % 8);
}

#define WORD_OF(member) (__builtin_offsetof(GridRows, member) / sizeof(vu))
#define ALL_UNROLLED _Pragma("GCC unroll 64")

// `panels` is zeroed, and starts at the first of these rows.
void pack(const u8 *restrict source, i64 rows, i64 columns, GridSpan *restrict panels) {
  i64 spans = columns / SPAN;
  for (i64 first = 0; first < rows; first += PANEL_ROWS)
    for (i64 s = 0; s < spans; s++, panels++)
      for (int row = 0; row < MIN(PANEL_ROWS, rows - first); row++) {
        const u8 *block = source + ((first + row) * spans + s) * BLOCK_BYTES;
        u32 words[sizeof(GridRows) / sizeof(vu)] = {0};
        UNROLLED for (int i = 0; i < GRID_GROUPS; i++)
          add_field(words + WORD_OF(multiples), i, 4, grid_multiple(block, i));
        ALL_UNROLLED for (int i = 0; i < INDICES; i++) {
          u32 index = grid_index(block, i);
          add_field(words + WORD_OF(low), i, 8, index & 255);
          if (HIGH_INDEX_BITS) add_field(words + WORD_OF(high), i, HIGH_INDEX_BITS, index >> 8);
        }
        UNROLLED for (int i = 0; i < GRID_SIGNS * SPAN / 8; i++)
          words[WORD_OF(signs) + i / 4] |= spread_signs(grid_signs(block, i)) << i % 4;

        ((u16 *)panels->scale)[row] = grid_factor(block);
        u32 *lane = (u32 *)(panels->of + row / LANES) + row % LANES;
        UNROLLED for (int i = 0; i < sizeof words / 4; i++) lane[i * LANES] = words[i];
      }
}

_Static_assert(sizeof(GridSpan) == SPAN_BYTES * PANEL_ROWS, "layouts.py must agree on the size");
