// What all matmuls share: a task multiplies a panel by its rows, up to MOST_ROWS of them at a time.
// Operands: the weights, the input, the output and, for EXPERTS, the groups. The includer defines `multiply`.
#pragma once
#include "moe_sort.h"

#ifndef MOST_ROWS
#define MOST_ROWS TILE
#endif

// Where rows are, in bytes from the input and the output. A dense matmul has no RowOffsets, as it has strides.
typedef struct { i64 x[MOST_ROWS], y[MOST_ROWS]; } RowOffsets;
typedef struct { i64 x[8], y[8]; } Offsets;  // of a tile's rows
#define X_OFFSET(at, r) (EXPERTS ? (at)->x[r] : (i64)(r) * X_STRIDE)
#define Y_OFFSET(at, r) (EXPERTS ? (at)->y[r] : (i64)(r) * Y_STRIDE)

#define EACH(r, w) UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int w = 0; w < WIDE; w++)
#define OUTPUT(r, w) ((vf *)(y + at.y[r]))[w]

INLINE void multiply(const char *panel, const char *x, char *y, const RowOffsets *at, i64 rows);

// In even shares: 7 rows are faster as 3 + 4 than as 6 + 1.
#define FOR_SHARES(first, rows, all, most) \
  for (i64 first = 0, rows, left = CEIL_DIV(all, most); left && (rows = ((all) - first) / left); first += rows, left--)

// Some processors read memory much faster in several streams than in one. A task then has a panel from each of STREAMS
// equal parts of the matrix, and `multiply` takes them in turn, a few columns at a time. They share their inputs too.
// Padded experts have one, as the padding would overwrite the next expert's outputs.
#if INDEX_BITS || PANELS % STREAMS || (EXPERTS && OUTPUTS != PANELS * PANEL_ROWS)
#undef STREAMS
#define STREAMS 1
#endif
#define STREAM_PANELS (PANELS / STREAMS)
#define STREAM_BYTES ((i64)STREAM_PANELS * PANEL_BYTES)
#define STREAM_OUTPUT_BYTES (STREAM_PANELS * PANEL_ROWS * sizeof(float))

const i64 streams = STREAMS;

// A kernel may first rearrange a share's inputs, into GATHERED_BYTES that last between a thread's tasks.
#ifndef GATHERED_BYTES
#define GATHERED_BYTES 0
#define TASK_ROWS 288  // of a dense matmul, so that their inputs stay in the second cache from one panel to the next
#define ROW_GRAIN TILE
INLINE const char *gathered(void *room, int is_there, const char *x, const RowOffsets *at, i64 rows) { return x; }
#else
INLINE const char *gathered(void *room, int is_there, const char *x, const RowOffsets *at, i64 rows);
#endif

typedef struct {
  i64 gathered_share;  // a number for it, or 0
  _Alignas(64) char spare_outputs[MOST_ROWS][PANEL_ROWS * sizeof(float)];
  char gathered[GATHERED_BYTES];
#if INDEX_BITS
  _Alignas(64) char expanded[SPANS * sizeof(Span)];
#endif
} Scratch;
const i64 scratch_bytes = sizeof(Scratch);

// A task with `all` rows reads its panel from TASK_PANEL, and multiplies each share of them by `multiply_share`.
#if INDEX_BITS  // see linear_grid.h
static const char *expand_panel(const char *panel, char *scratch);
static void multiply_lone_row(const char *panel, const char *x, char *y);
#define TASK_PANEL(all, stored) ((all) == 1 ? (stored) : expand_panel(stored, ((Scratch *)scratch)->expanded))
#else
#define TASK_PANEL(all, stored) (stored)
#endif

INLINE void multiply_share(Scratch *own, i64 number, i64 all, const char *panel, const char *x, char *y,
                           const RowOffsets *at, i64 rows) {
#if INDEX_BITS
  if (all == 1) return multiply_lone_row(panel, x + X_OFFSET(at, 0), y + Y_OFFSET(at, 0));
#endif
  x = gathered(own->gathered, own->gathered_share == 1 + number, x, at, rows);
  own->gathered_share = 1 + number;
  multiply(panel, x, y, at, rows);
}

#if !EXPERTS

// A matrix of few panels, such as a router, is shared out by rows too.
INLINE int row_blocks(const Step *step) {
  return MIN(MAX(CEIL_DIV(ROWS, TASK_ROWS), step->threads / STREAM_PANELS), CEIL_DIV(ROWS, 32));
}

int count_tasks(const Step *step, char *const *arg) { return row_blocks(step) * STREAM_PANELS; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  i64 block = task / STREAM_PANELS, blocks = row_blocks(step), grains = CEIL_DIV(ROWS, ROW_GRAIN);
  i64 start = grains * block / blocks * ROW_GRAIN, all = MIN(grains * (block + 1) / blocks * ROW_GRAIN, ROWS) - start;
  const char *panel = TASK_PANEL(all, arg[0] + (i64)(task % STREAM_PANELS) * PANEL_BYTES);
  const char *x = arg[1] + start * X_STRIDE;
  char *y = arg[2] + start * Y_STRIDE + task % STREAM_PANELS * PANEL_ROWS * sizeof(float);
  FOR_SHARES(first, rows, all, MOST_ROWS)
    multiply_share(scratch, start + first, all, panel, x + first * X_STRIDE, y + first * Y_STRIDE, 0, rows);
}

#else  // An expert's panel is read once for all the rows that chose it.
// There are MATRICES sets of experts, such as gate and up.

#define USED_PANELS CEIL_DIV(OUTPUTS, STREAMS * PANEL_ROWS)
#define GROUP_TASKS (MATRICES * USED_PANELS)

int count_tasks(const Step *step, char *const *arg) {
  const Groups *groups = (const Groups *)arg[3];
  return ROWS ? groups->count * GROUP_TASKS + (groups->absent > 0) * MATRICES : 0;
}

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  const Groups *groups = (const Groups *)arg[3];
  if (task >= groups->count * GROUP_TASKS) {
    char *outputs = arg[2] + task % GROUP_TASKS * MATRIX_OUTPUT_BYTES;
    for (const i32 *member = groups->member; member < groups->member + groups->absent; member++)
      __builtin_memset(ROW(outputs, Y_STRIDE, *member / CHOSEN) + *member % CHOSEN * OUTPUTS, 0,
                       OUTPUTS * sizeof(float));
    return;
  }
  const Group group = groups->group[task / GROUP_TASKS];
  const i64 matrix = task / USED_PANELS % MATRICES;
  const char *stored = arg[0] + ((matrix * EXPERTS + group.expert) * PANELS + task % USED_PANELS) * PANEL_BYTES;
  const char *panel = TASK_PANEL(group.members, stored);
  char *outputs = arg[2] + matrix * MATRIX_OUTPUT_BYTES, *spare = ((Scratch *)scratch)->spare_outputs[0];
  int column = task % USED_PANELS * PANEL_ROWS, is_short = OUTPUTS % PANEL_ROWS && column + PANEL_ROWS > OUTPUTS;
  FOR_SHARES(first, rows, group.members, MOST_ROWS) {
    RowOffsets at;
    i64 y[MOST_ROWS];
    for (int r = 0; r < rows; r++) {
      i64 member = groups->member[group.first + first + r], row = member / CHOSEN, nth = member % CHOSEN;
      at.x[r] = row * X_STRIDE + nth * X_PART_BYTES;
      y[r] = row * Y_STRIDE + (nth * OUTPUTS + column) * sizeof(float);
      at.y[r] = is_short ? r * PANEL_ROWS * sizeof(float) : y[r];  // its padding would overwrite the next expert's
    }
    multiply_share(scratch, group.first + first, group.members, panel, arg[1], is_short ? spare : outputs, &at, rows);
    for (int r = 0; is_short && r < rows; r++)
      copy_bytes(outputs + y[r], spare + at.y[r], OUTPUTS % PANEL_ROWS * sizeof(float));
  }
}

#endif
