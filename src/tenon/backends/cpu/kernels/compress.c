// Pools each group of tokens into one row.
// Operands: the values, the scores, the output, the conv state, the scores' offsets.
#include "maths.h"
#include "conv_state.h"

#define WIDTH (CHANNELS * (1 + OVERLAP))

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  const Chunk *chunk = &step->chunk[task / CHUNK_TASKS];
  const ConvInput values = {arg[0], X_STRIDE, (const Location *)arg[3], 0};
  const ConvInput scores = {arg[1], SCORE_STRIDE, values.state, WIDTH};
  int from = task % CHUNK_TASKS * TASK_CHANNELS, to = MIN(from + TASK_CHANNELS, CHANNELS);
  for (int row = 0; row < chunk->rows; row++) {
    int end = chunk->start + row + 1, first = end % GROUP ? end : MAX(end - GROUP * (1 + OVERLAP), 0);
    for (int i = from; i < to; i += LANES) {
      vf largest = splat(-INFINITY), total = splat(first == end), sum = splat(0);
      for (int pass = 0; pass < 2; pass++)
        for (int position = first; position < end; position++) {
          int column = i + (position < end - GROUP ? 0 : WIDTH - CHANNELS);
          vf offset = *(const vf *)((const float *)arg[4] + position % GROUP * WIDTH + column);
          vf score = *(const vf *)(input_at(step, chunk, scores, position) + column) + offset;
          if (pass == 0) {
            largest = larger(score, largest);
            continue;
          }
          vf weight = exponential(score - largest);
          total += weight, sum = fused(weight, *(const vf *)(input_at(step, chunk, values, position) + column), sum);
        }
      *(vf *)(ROW(arg[2], Y_STRIDE, chunk->first_row + row) + i) = sum / total;
    }
  }
  for (int half = 0; half < WIDTH; half += CHANNELS) {
    remember(step, chunk, values, half + from, half + to);
    remember(step, chunk, scores, half + from, half + to);
  }
}
