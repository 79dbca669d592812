// Rows of floats, as a file has them -> panels.
#include "panel_float.h"

#define STRIP 64  // columns at a time, so that what is being written stays in the first cache

// `panels` is zeroed, and starts at the first of these rows.
void pack(const Element *restrict source, i64 rows, i64 columns, Column *restrict panels) {
  for (i64 first = 0; first < rows; first += PANEL_ROWS, panels += columns)
    for (i64 strip = 0; strip < columns; strip += STRIP)
      for (int row = 0; row < MIN(PANEL_ROWS, rows - first); row++) {
        const Element *values = source + (first + row) * columns;
        for (i64 k = strip; k < MIN(strip + STRIP, columns); k++) panels[k].row[place_in_column(row)] = values[k];
      }
}
