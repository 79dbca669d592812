// The gated delta rule, a token at a time, so that the bits do not depend on where a prompt is chunked.
// A head has DECAYS decays: one, or one for each channel of a key. Without CORRECTS, the rule is Mamba-2's.
// Operands: queries, keys, values, decays, betas, the output, the state. A task is one head of one chunk.
#include "step.h"

#define VECTORS CEIL_DIV(VALUE_DIM, LANES)
// Vectors of the state's columns at a time, which then stay in the first cache.
#define STRIP (VECTORS % 4 == 0 ? 4 : 1)
#define EACH(w) UNROLLED for (int w = 0; w < STRIP; w++)
#define COUNT(w) (VALUE_DIM % LANES ? VALUE_DIM - column - (w) * LANES : LANES)

// A head's state. Drafts never reach the matrix: they wait in the log until a later chunk shows which were right.
typedef struct {
  float matrix[KEY_DIM][VALUE_DIM];
  float taken_in;  // this and the log exist only if there are DRAFTS
  struct { float k[KEY_DIM], v[VALUE_DIM], decays[DECAYS], beta; } log[MAX(DRAFTS, 1)];
} Head;

typedef struct {
  const float *k, *v, *decays;
  float beta;
} Lesson;

const i64 scratch_bytes = KEY_DIM * STRIP * sizeof(vf);

int count_tasks(const Step *step, char *const *arg) { return step->chunks * HEADS; }

INLINE Lesson lesson_at(char *const *arg, const Chunk *chunk, const Head *own, int head, int key_head, int position) {
  int row = chunk->first_row + position - chunk->start, entry = position % MAX(DRAFTS, 1);
  if (DRAFTS && position < chunk->start)
    return (Lesson){own->log[entry].k, own->log[entry].v, own->log[entry].decays, own->log[entry].beta};
  return (Lesson){ROW(arg[1], K_STRIDE, row) + key_head * KEY_DIM, ROW(arg[2], V_STRIDE, row) + head * VALUE_DIM,
                  ROW(arg[3], DECAY_STRIDE, row) + head * DECAYS, ROW(arg[4], BETA_STRIDE, row)[head]};
}

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  const Chunk *chunk = &step->chunk[task / HEADS];
  int head = task % HEADS, key_head = TILED ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
  Head *own = (Head *)part_of(step, chunk->block_tables, (const Location *)arg[6], head);
  int first = DRAFTS && chunk->start ? own->taken_in : chunk->start, end = chunk->start + chunk->rows;
  vf (*restrict state)[STRIP] = scratch;
  for (int column = 0; column < VALUE_DIM; column += STRIP * LANES) {
    for (int i = 0; i < KEY_DIM; i++) EACH(w) {
      state[i][w] = splat(0);
      if (chunk->start) state[i][w] = load_some(own->matrix[i] + column + w * LANES, COUNT(w));
    }
    for (int position = first; position < end; position++) {
      // The first row's own turn overwrites a replay's output.
      int row = chunk->first_row + MAX(position - chunk->start, 0);
      const Lesson x = lesson_at(arg, chunk, own, head, key_head, position);
      const float *q = ROW(arg[0], Q_STRIDE, row) + key_head * KEY_DIM;
      vf recalled[STRIP], change[STRIP], y[STRIP];
      EACH(w) recalled[w] = y[w] = splat(0);
      const float decay = DECAYS == 1 ? *x.decays : 1;
      for (int i = 0; CORRECTS && i < KEY_DIM; i++) {
        const vf key = splat(DECAYS == 1 ? x.k[i] : x.k[i] * x.decays[i]);
        EACH(w) recalled[w] = fused(state[i][w], key, recalled[w]);
      }
      EACH(w) change[w] = x.beta * (load_some(x.v + column + w * LANES, COUNT(w)) - decay * recalled[w]);
      for (int i = 0; i < KEY_DIM; i++) EACH(w) {
        state[i][w] = fused(change[w], splat(x.k[i]), state[i][w] * (DECAYS == 1 ? decay : x.decays[i]));
        y[w] = fused(state[i][w], splat(q[i]), y[w]);
      }
      EACH(w) store_some(ROW(arg[5], Y_STRIDE, row) + head * VALUE_DIM + column + w * LANES, y[w], COUNT(w));
      const i32 *block_tables =
          position + 1 == chunk->certain ? chunk->block_tables : checkpoint_at(chunk, position + 1);
      if (!block_tables) continue;
      Head *kept = (Head *)part_of(step, block_tables, (const Location *)arg[6], head);
      for (int i = 0; i < KEY_DIM; i++) EACH(w) store_some(kept->matrix[i] + column + w * LANES, state[i][w], COUNT(w));
      if (DRAFTS) kept->taken_in = position + 1;
    }
  }
#if DRAFTS
  own->taken_in = chunk->certain;
  for (int position = MAX(chunk->certain, chunk->start); position < end; position++) {
    const Lesson x = lesson_at(arg, chunk, own, head, key_head, position);
    __auto_type entry = &own->log[position % DRAFTS];
    copy_bytes(entry->k, x.k, sizeof entry->k), copy_bytes(entry->v, x.v, sizeof entry->v);
    copy_bytes(entry->decays, x.decays, sizeof entry->decays), entry->beta = x.beta;
  }
#endif
}
