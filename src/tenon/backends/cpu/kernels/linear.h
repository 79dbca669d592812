// What the two products share: a task multiplies one panel by all its rows, up to TILE of them at a time.
// Operands: the weights, the input, the output and, for EXPERTS, the groups. The includer defines `tile`.
#pragma once
#include "groups.h"

// Where a tile's rows are, in bytes from its input and output. For a dense product these are constants.
typedef struct { i64 x[TILE], y[TILE]; } Offsets;

INLINE void tile(const char *panel, const char *x, char *y, const Offsets at, int rows);

// A function for each row count, in which every loop over rows is unrolled and every sum has a register.
#define TILE_OF(count) \
  __attribute__((noinline)) static void tile_##count(const char *panel, const char *x, char *y, const Offsets *given) { \
    Offsets at; \
    UNROLLED for (int r = 0; r < MIN(count, TILE); r++) \
      at.x[r] = EXPERTS ? given->x[r] : r * X_STRIDE, at.y[r] = EXPERTS ? given->y[r] : r * Y_STRIDE; \
    if (count <= TILE) tile(panel, x, y, at, MIN(count, TILE)); \
  }
TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
static void (*const tiles[])(const char *, const char *, char *, const Offsets *) = {tile_1, tile_2, tile_3, tile_4, tile_5, tile_6};

// In even shares: 7 rows are faster as 3 + 4 than as 6 + 1.
#define FOR_TILES(first, rows, all) \
  for (i64 first = 0, rows, left = CEIL_DIV(all, TILE); left && (rows = ((all) - first) / left); first += rows, left--)

const i64 scratch_bytes = TILE * PANEL_ROWS * sizeof(float);

#if !EXPERTS

int count_tasks(const Step *step, char *const *arg) { return ROWS ? PANELS : 0; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  const char *panel = arg[0] + (i64)task * PANEL_BYTES;
  char *y = arg[2] + task * PANEL_ROWS * sizeof(float);
  FOR_TILES(first, rows, ROWS) tiles[rows - 1](panel, arg[1] + first * X_STRIDE, y + first * Y_STRIDE, 0);
}

#else  // An expert's panel is read once for all the rows that chose it.

#define USED_PANELS CEIL_DIV(OUTPUTS, PANEL_ROWS)

int count_tasks(const Step *step, char *const *arg) { return ROWS ? ((const Groups *)arg[3])->count * USED_PANELS : 0; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  const Groups *groups = (const Groups *)arg[3];
  const Group group = groups->group[task / USED_PANELS];
  const char *panel = arg[0] + ((i64)group.expert * PANELS + task % USED_PANELS) * PANEL_BYTES;
  int column = task % USED_PANELS * PANEL_ROWS, is_short = OUTPUTS % PANEL_ROWS && column + PANEL_ROWS > OUTPUTS;
  FOR_TILES(first, rows, group.members) {
    Offsets at;
    i64 y[TILE];
    for (int r = 0; r < rows; r++) {
      i64 member = groups->member[group.first + first + r], row = member / CHOSEN, nth = member % CHOSEN;
      at.x[r] = row * X_STRIDE + nth * X_PART_BYTES;
      y[r] = row * Y_STRIDE + (nth * OUTPUTS + column) * sizeof(float);
      at.y[r] = is_short ? r * PANEL_ROWS * sizeof(float) : y[r];  // its padding would overwrite the next expert's
    }
    tiles[rows - 1](panel, arg[1], is_short ? scratch : arg[2], &at);
    for (int r = 0; is_short && r < rows; r++)
      copy_bytes(arg[2] + y[r], (char *)scratch + at.y[r], OUTPUTS % PANEL_ROWS * sizeof(float));
  }
}

#endif
