// What all products share: a task multiplies a panel by all its rows, up to TILE of them at a time.
// Operands: the weights, the input, the output and, for EXPERTS, the groups. The includer defines `multiply`.
#pragma once
#include "groups.h"

// Where a tile's rows are, in bytes from its input and output. A dense product has strides instead.
typedef struct { i64 x[TILE], y[TILE]; } Offsets;
#define X_OFFSET(at, r) (EXPERTS ? (at)->x[r] : (i64)(r) * X_STRIDE)
#define Y_OFFSET(at, r) (EXPERTS ? (at)->y[r] : (i64)(r) * Y_STRIDE)

INLINE void multiply(const char *panel, const char *x, char *y, const Offsets *at, i64 rows);

// In even shares: 7 rows are faster as 3 + 4 than as 6 + 1.
#define FOR_TILES(first, rows, all) \
  for (i64 first = 0, rows, left = CEIL_DIV(all, TILE); left && (rows = ((all) - first) / left); first += rows, left--)

// With several tiles, a task has several panels, which then share each tile's inputs while those are in the cache.
#define PANELS_A_TASK (ROWS > TILE ? TASK_PANELS : 1)
#define FOR_PANELS(panel, task, all) \
  for (i64 panel = (i64)(task) * PANELS_A_TASK, end = panel + PANELS_A_TASK; panel < end && (TASK_PANELS == 1 || panel < (all)); panel++)

const i64 scratch_bytes = TILE * PANEL_ROWS * sizeof(float);

#if !EXPERTS

int count_tasks(const Step *step, char *const *arg) { return ROWS ? CEIL_DIV(PANELS, PANELS_A_TASK) : 0; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  FOR_TILES(first, rows, ROWS) FOR_PANELS(panel, task, PANELS) {
    char *y = arg[2] + first * Y_STRIDE + panel * PANEL_ROWS * sizeof(float);
    multiply(arg[0] + panel * PANEL_BYTES, arg[1] + first * X_STRIDE, y, 0, rows);
  }
}

#else  // An expert's panel is read once for all the rows that chose it.

#define USED_PANELS CEIL_DIV(OUTPUTS, PANEL_ROWS)
#define TASKS_AN_EXPERT CEIL_DIV(USED_PANELS, PANELS_A_TASK)

int count_tasks(const Step *step, char *const *arg) { return ROWS ? ((const Groups *)arg[3])->count * TASKS_AN_EXPERT : 0; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  const Groups *groups = (const Groups *)arg[3];
  const Group group = groups->group[task / TASKS_AN_EXPERT];
  FOR_TILES(first, rows, group.members) FOR_PANELS(panel, task % TASKS_AN_EXPERT, USED_PANELS) {
    int column = panel * PANEL_ROWS, is_short = OUTPUTS % PANEL_ROWS && column + PANEL_ROWS > OUTPUTS;
    Offsets at;
    i64 y[TILE];
    for (int r = 0; r < rows; r++) {
      i64 member = groups->member[group.first + first + r], row = member / CHOSEN, nth = member % CHOSEN;
      at.x[r] = row * X_STRIDE + nth * X_PART_BYTES;
      y[r] = row * Y_STRIDE + (nth * OUTPUTS + column) * sizeof(float);
      at.y[r] = is_short ? r * PANEL_ROWS * sizeof(float) : y[r];  // its padding would overwrite the next expert's
    }
    multiply(arg[0] + ((i64)group.expert * PANELS + panel) * PANEL_BYTES, arg[1], is_short ? scratch : arg[2], &at, rows);
    for (int r = 0; is_short && r < rows; r++)
      copy_bytes(arg[2] + y[r], (char *)scratch + at.y[r], OUTPUTS % PANEL_ROWS * sizeof(float));
  }
}

#endif
