// A function for each row count, in which every loop over rows is unrolled and every sum has a register.
// The includer defines `tile`.
#pragma once
#include "linear.h"

INLINE void tile(const char *panel, const char *x, char *y, const Offsets at, int rows);

#define TILE_OF(count) \
  __attribute__((noinline)) static void tile_##count(const char *panel, const char *x, char *y, \
                                                     const RowOffsets *offsets) { \
    Offsets at; \
    UNROLLED for (int r = 0; r < MIN(count, TILE); r++) \
      at.x[r] = X_OFFSET(offsets, r), at.y[r] = Y_OFFSET(offsets, r); \
    if (count <= TILE) tile(panel, x, y, at, MIN(count, TILE)); \
  }
TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6) TILE_OF(7) TILE_OF(8)
_Static_assert(TILE <= 8, "a tile needs a function");

INLINE void multiply_tile(const char *panel, const char *x, char *y, const RowOffsets *at, i64 rows) {
  static void (*const tiles[])(const char *, const char *, char *, const RowOffsets *) = {
      tile_1, tile_2, tile_3, tile_4, tile_5, tile_6, tile_7, tile_8};
  tiles[rows - 1](panel, x, y, at);
}

// For a kernel that takes more rows than a tile.
INLINE void multiply_tiles(const char *panel, const char *x, char *y, const RowOffsets *at, i64 all) {
  FOR_SHARES(first, rows, all, TILE) {
    RowOffsets own;
    for (int r = 0; EXPERTS && r < rows; r++) own.x[r] = at->x[first + r], own.y[r] = at->y[first + r];
    multiply_tile(panel, EXPERTS ? x : x + first * X_STRIDE, EXPERTS ? y : y + first * Y_STRIDE, &own, rows);
  }
}

#if MOST_ROWS == TILE
INLINE void multiply(const char *panel, const char *x, char *y, const RowOffsets *at, i64 rows) {
  multiply_tile(panel, x, y, at, rows);
}
#endif
