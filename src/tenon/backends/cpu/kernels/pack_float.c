// Rows of floats, as a file has them -> panels.
#include "panel_float.h"

#if BLOCK == 1

#define STRIP 64  // columns at a time, so that what is being written stays in the first cache

// `panels` is zeroed, and starts at the first of these rows.
void pack(const Element *restrict source, i64 rows, i64 columns, Block *restrict panels) {
  for (i64 first = 0; first < rows; first += PANEL_ROWS, panels += columns)
    for (i64 strip = 0; strip < columns; strip += STRIP)
      for (int row = 0; row < MIN(PANEL_ROWS, rows - first); row++) {
        const Element *values = source + (first + row) * columns;
        for (i64 k = strip; k < MIN(strip + STRIP, columns); k++) panels[k].row[place_in_column(row)] = values[k];
      }
}

#else

void pack(const u8 *restrict source, i64 rows, i64 columns, Block *restrict panels) {
  i64 blocks = columns / BLOCK;
  for (i64 first = 0; first < rows; first += PANEL_ROWS)
    for (i64 b = 0; b < blocks; b++, panels++)
      for (int row = 0; row < MIN(PANEL_ROWS, rows - first); row++) {
        const u8 *bytes = source + ((first + row) * blocks + b) * (sizeof(Block) / PANEL_ROWS);
        float scale;
        copy_bytes(&scale, bytes, 4);
#if FORMAT_FP8
        ((float *)panels->scale)[row] = scale * 256;
        for (int k = 0; k < BLOCK; k++) ((u8 *)panels->codes[k])[row] = bytes[4 + k];
#else
        ((float *)panels->scale)[row] = scale * 128;
        for (int group = 0; group < BLOCK / 16; group++) ((u8 *)panels->group_scale[group])[row] = bytes[4 + group];
        for (int i = 0; i < BLOCK / 8; i++) copy_bytes((i32 *)panels->codes[i] + row, bytes + 8 + 4 * i, 4);
#endif
      }
}

#endif
