// The gated delta rule, a token at a time, so that the bits do not depend on where a prompt is cut.
// Operands: queries, keys, values, decays, betas, the output, the state. A task is one head of one chunk.
#include "step.h"

#define VECTORS CEIL_DIV(VALUE_DIM, LANES)
#define STRIP (VECTORS % 4 == 0 ? 4 : 1)  // vectors of the state's columns at a time, which then stay in the first cache
#define EACH(w) UNROLLED for (int w = 0; w < STRIP; w++)
#define COUNT(w) (VALUE_DIM % LANES ? VALUE_DIM - column - (w) * LANES : LANES)

const i64 scratch_bytes = KEY_DIM * STRIP * sizeof(vf);

int count_tasks(const Step *step, char *const *arg) { return step->chunks * HEADS; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  const Chunk *chunk = &step->chunk[task / HEADS];
  int head = task % HEADS, key_head = TILED ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
  float *stored = part_of(step, chunk, (const Place *)arg[6], head);
  vf (*restrict state)[STRIP] = scratch;
  for (int column = 0; column < VALUE_DIM; column += STRIP * LANES) {
    for (int i = 0; i < KEY_DIM; i++) EACH(w) {
      state[i][w] = splat(0);
      if (chunk->start) state[i][w] = load_some(stored + i * VALUE_DIM + column + w * LANES, COUNT(w));
    }
    for (int row = chunk->first_row; row < chunk->first_row + chunk->rows; row++) {
      const float *q = ROW(arg[0], Q_STRIDE, row) + key_head * KEY_DIM, *k = ROW(arg[1], K_STRIDE, row) + key_head * KEY_DIM;
      const float *v = ROW(arg[2], V_STRIDE, row) + head * VALUE_DIM + column;
      float decay = ROW(arg[3], DECAY_STRIDE, row)[head], beta = ROW(arg[4], BETA_STRIDE, row)[head];
      vf recalled[STRIP], change[STRIP], y[STRIP];
      EACH(w) recalled[w] = y[w] = splat(0);
      for (int i = 0; i < KEY_DIM; i++) EACH(w) recalled[w] = fused(state[i][w], splat(k[i]), recalled[w]);
      EACH(w) change[w] = beta * (load_some(v + w * LANES, COUNT(w)) - decay * recalled[w]);
      for (int i = 0; i < KEY_DIM; i++) EACH(w) {
        state[i][w] = fused(change[w], splat(k[i]), state[i][w] * decay);
        y[w] = fused(state[i][w], splat(q[i]), y[w]);
      }
      EACH(w) store_some(ROW(arg[5], Y_STRIDE, row) + head * VALUE_DIM + column + w * LANES, y[w], COUNT(w));
    }
    for (int i = 0; i < KEY_DIM; i++) EACH(w) store_some(stored + i * VALUE_DIM + column + w * LANES, state[i][w], COUNT(w));
  }
}
