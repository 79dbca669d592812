// Panels of bf16 in 12 bits a weight, without loss. They unpack to the columns of panel_float.h.
//
// Nearly all of a row's exponents are among the 16 from its base up. With the base taken off, a weight leaves four bits
// free, so three vectors can carry a fourth. The few smaller weights, about one in 10,000, are patched in.
// A panel with more of those than its header has room for stays in 16 bits, and its last quarter lies elsewhere.
#pragma once
#include "panel_float.h"

#define STRIP_COLUMNS 32  // a panel has whole strips, and so have its first three quarters if it overflowed
#define COLUMN_VECTORS (WIDE / 2)
#define STRIP_VECTORS (STRIP_COLUMNS * COLUMN_VECTORS)
#define PACKED_STRIP_BYTES (STRIP_COLUMNS * sizeof(Block) * 3 / 4)
#define KEPT_BITS 0x87ff  // the sign, the exponent above the base, and the mantissa
#define FREE_BITS 0x7800
#define NO_PATCH 0xffffffff

typedef VECTOR(u16, 2 * LANES) vbf16;

typedef struct {
  u32 place;  // among the unpacked panel's weights
  u32 value;
} Patch;

typedef struct {
  vbf16 bases[COLUMN_VECTORS];  // in the place of an exponent
  Block *overflow;              // the columns that do not fit, if the panel is not packed
  Patch patches[];              // in order, and then one whose place is NO_PATCH
} PanelHeader;

// The free bits of three vectors give a fourth's codes. The kept bits are not masked off first, as the packer has
// chosen the free ones to cancel them.
INLINE vbf16 fourth_codes(vbf16 a, vbf16 b, vbf16 c) { return (a >> 11 ^ b >> 7 ^ c >> 3 ^ c << 1) & KEPT_BITS; }

// The header comes first, and layouts.py has the same sizes.
INLINE i64 header_bytes(i64 columns) { return PANEL_ROWS * (columns / 1024 * 8 + 16); }
INLINE i64 panel_bytes(i64 columns) { return header_bytes(columns) + columns / STRIP_COLUMNS * PACKED_STRIP_BYTES; }

// Where a strip lies if its panel overflowed.
INLINE Block *plain_strip(const PanelHeader *panel, i64 columns, i64 strip) {
  i64 fitting = columns / STRIP_COLUMNS * 3 / 4;
  if (strip >= fitting) return panel->overflow + (strip - fitting) * STRIP_COLUMNS;
  return (Block *)((char *)panel + header_bytes(columns)) + strip * STRIP_COLUMNS;
}

#ifdef COLUMNS

INLINE const vbf16 *packed_strip(const PanelHeader *panel, i64 strip) {
  return (const vbf16 *)((const char *)panel + header_bytes(COLUMNS) + strip * PACKED_STRIP_BYTES);
}

// Three vectors to four, but for any patches.
INLINE void unpack_vectors(vbf16 *restrict values, const vbf16 *packed, const vbf16 *bases) {
  const vbf16 a = packed[0], b = packed[1], c = packed[2];
  const vbf16 codes[4] = {a & KEPT_BITS, b & KEPT_BITS, c & KEPT_BITS, fourth_codes(a, b, c)};
  UNROLLED for (int v = 0; v < 4; v++) values[v] = codes[v] + bases[v % COLUMN_VECTORS];
}

// Whether `patch`, which is in no earlier strip, is in this one.
INLINE int is_in_strip(const Patch *patch, i64 strip) {
  return patch->place < (strip + 1) * STRIP_COLUMNS * PANEL_ROWS;
}

// A panel's strips are unpacked in order. `patch` is the first that is yet to come, and the result is the next such.
static const Patch *unpack_strip(Block *restrict to, const PanelHeader *panel, i64 strip, const Patch *patch) {
  vbf16 *restrict values = (vbf16 *)to;
  if (panel->overflow) {
    const vbf16 *plain = (const vbf16 *)plain_strip(panel, COLUMNS, strip);
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) values[v] = plain[v];
    return patch;
  }
  const vbf16 *packed = packed_strip(panel, strip);
  UNROLLED for (int four = 0; four < STRIP_VECTORS / 4; four++)
    unpack_vectors(values + 4 * four, packed + 3 * four, panel->bases);
  for (; is_in_strip(patch, strip); patch++)
    ((Element *)to)[patch->place % (STRIP_COLUMNS * PANEL_ROWS)] = patch->value;
  return patch;
}

// One row of the matrix, as floats.
INLINE void unpack_packed_row(const char *weights, i64 row, float *out) {
  const PanelHeader *panel = (const PanelHeader *)(weights + row / PANEL_ROWS * panel_bytes(COLUMNS));
  const Patch *patch = panel->patches;
  for (int strip = 0; strip < COLUMNS / STRIP_COLUMNS; strip++) {
    Block columns[STRIP_COLUMNS];
    patch = unpack_strip(columns, panel, strip, patch);
    for (int k = 0; k < STRIP_COLUMNS; k++) {
      u32 bits = (u32)columns[k].row[place_in_column(row % PANEL_ROWS)] << 16;
      copy_bytes(out + strip * STRIP_COLUMNS + k, &bits, 4);
    }
  }
}

#endif
