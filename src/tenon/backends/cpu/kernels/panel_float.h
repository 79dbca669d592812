// The layout in memory of the formats whose values are floats: panels of WIDE * LANES rows, a column at a time.
// FP8 and FP4 have scales, so they come in blocks of columns.
#pragma once
#include "vector.h"

#define PANEL_ROWS (WIDE * LANES)

// An e4m3 number's bits, moved into an f16, are that number over 256.
INLINE vf from_e4m3_over_256(vbyte bytes) {
  return from_f16((vhalf)__builtin_convertvector(bytes, VECTOR(i16, LANES)) << 7 & 0xbfff);
}

// Each format's `column_vector` gives column `k` of a block's `octet`th eight.
// Apart, the compiler sees what these share.
#if FORMAT_FP8

typedef struct {
  vf scale[WIDE];  // times 256
  vbyte codes[BLOCK][WIDE];
} Block;

INLINE vf column_vector(const Block *block, u64 octet, int k, int w) {
  return from_e4m3_over_256(block->codes[8 * octet + k][w]) * block->scale[w];
}

#elif FORMAT_NVFP4_SCALED

typedef struct {
  vf scale[WIDE];  // times 128
  vbyte group_scale[BLOCK / 16][WIDE];
  vi codes[BLOCK / 8][WIDE];  // eight columns a lane, the first in the lowest bits
} Block;

#define DOUBLED_FP4 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

INLINE vf column_vector(const Block *block, u64 octet, int k, int w) {
#if LANES == 16 && !TARGET_PORTABLE
  vf doubled = pick_lanes((vf)((vu)block->codes[octet][w] >> k * 4), (vf){DOUBLED_FP4});
#else
  static const i8 table[64] = {DOUBLED_FP4, DOUBLED_FP4, DOUBLED_FP4, DOUBLED_FP4};
  vi four = look_up((const u8 *)table, block->codes[octet][w] >> k % 2 * 4 & 0x0f0f0f0f);
  vf doubled = to_float((vi)((vu)four << (24 - k / 2 * 8)) >> 24);
#endif
  return doubled * from_e4m3_over_256(block->group_scale[octet / 2][w]) * block->scale[w];
}

#else

#if FORMAT_F32
typedef u32 Element;
#else
typedef u16 Element;
#endif
typedef struct { Element row[PANEL_ROWS]; } Block;

// Two vectors of bf16 share one vector's lanes, so that a shift or a mask widens each.
INLINE int place_in_column(int row) {
#if FORMAT_BF16
  return row / (2 * LANES) * (2 * LANES) + row % LANES * 2 + row / LANES % 2;
#else
  return row;
#endif
}

INLINE vf column_vector(const Block *column, u64 octet, int k, int w) {
#if FORMAT_BF16
  vu both = ((const vu *)column)[w / 2];
  if (w % 2) return (vf)(both & 0xffff0000);
  return (vf)(both << 16);
#elif FORMAT_F16
  return load_f16((const vhalf *)column + w);
#else
  return ((const vf *)column)[w];
#endif
}

#endif

// One row of the matrix, as floats.
#ifdef COLUMNS
INLINE void unpack_row(const char *weights, i64 row, float *out) {
  const Block *panel = (const Block *)weights + row / PANEL_ROWS * (COLUMNS / BLOCK);
  for (int k = 0; k < COLUMNS; k++)
    out[k] = column_vector(panel + k / BLOCK, k % BLOCK / 8, k % 8, row % PANEL_ROWS / LANES)[row % LANES];
}
#endif
