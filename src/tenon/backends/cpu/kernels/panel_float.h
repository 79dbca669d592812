// The layout in memory of f32, f16 and bf16: panels of WIDE * LANES rows, each stored a column at a time.
#pragma once
#include "vector.h"

#define PANEL_ROWS (WIDE * LANES)

#if FORMAT_F32
typedef u32 Element;
#else
typedef u16 Element;
#endif
typedef struct { Element row[PANEL_ROWS]; } Column;

// Two vectors of bf16 share one vector's lanes, so that a shift or a mask widens each.
INLINE int place_in_column(int row) {
#if FORMAT_BF16
  return row / (2 * LANES) * (2 * LANES) + row % LANES * 2 + row / LANES % 2;
#else
  return row;
#endif
}

INLINE vf column_vector(const Column *column, int w) {
#if FORMAT_BF16
  vu both = ((const vu *)column)[w / 2];
  if (w % 2) return (vf)(both & 0xffff0000);
  return (vf)(both << 16);
#elif FORMAT_F16
  return from_f16(((const vhalf *)column)[w]);
#else
  return ((const vf *)column)[w];
#endif
}

// One row of the matrix, as floats.
#ifdef COLUMNS
INLINE void unpack_row(const char *weights, i64 row, float *out) {
  const Column *panel = (const Column *)weights + row / PANEL_ROWS * COLUMNS;
  for (int k = 0; k < COLUMNS; k++) out[k] = column_vector(panel + k, row % PANEL_ROWS / LANES)[row % LANES];
}
#endif
