// What the kernels with a conv state share. A task takes some channels through all of a chunk's rows, and then leaves
// the last rows in that state, so no other task can be reading what it overwrites. Needs CHANNELS and STATE_ROWS.
#pragma once
#include "step.h"

#define TASK_CHANNELS 512
#define CHUNK_TASKS CEIL_DIV(CHANNELS, TASK_CHANNELS)

const i64 scratch_bytes = 0;

int count_tasks(const Step *step, char *const *arg) { return step->chunks * CHUNK_TASKS; }

// One input of the op, and where its part of the conv state's rows starts.
typedef struct {
  const char *rows;
  i64 stride;
  const Location *state;
  int column;
} ConvInput;

// The input at a position that is not negative.
INLINE const float *input_at(const Step *step, const Chunk *chunk, ConvInput input, int position) {
  if (position >= chunk->start) return ROW(input.rows, input.stride, chunk->first_row + position - chunk->start);
  return part_of(step, chunk->block_tables, input.state, position % STATE_ROWS) + input.column;
}

// Leaves some channels of the last rows in each of the chunk's checkpoints, and then in its own state slot.
INLINE void remember(const Step *step, const Chunk *chunk, ConvInput input, int from, int to) {
  for (int stop = chunk->start + 1, end = chunk->start + chunk->rows; stop <= end; stop++) {
    const i32 *block_tables = stop == end ? chunk->block_tables : checkpoint_at(chunk, stop);
    for (int position = MAX(stop == end ? chunk->start : 0, stop - STATE_ROWS); block_tables && position < stop;
         position++)
      copy_bytes(part_of(step, block_tables, input.state, position % STATE_ROWS) + input.column + from,
                 input_at(step, chunk, input, position) + from, 4 * (to - from));
  }
}
