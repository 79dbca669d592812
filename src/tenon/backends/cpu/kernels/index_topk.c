// Chooses the compressed rows that a token will attend to.
// Operands: queries, their heads' weights, the output, the cache.
#include "kv_cache.h"
#include "maths.h"

#define HEAD_VECTORS CEIL_DIV(HEADS, LANES)

typedef struct {
  vf queries[DIM][HEAD_VECTORS];  // a head in each lane
  vf key[PADDED(DIM) / LANES];
  u64 heap[CHOSEN];  // the least at the top
} Scratch;
const i64 scratch_bytes = sizeof(Scratch);

// Puts `rank` in the place of the heap's least.
static void replace_least(u64 *heap, int size, u64 rank) {
  int at = 0;
  for (int child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && heap[child + 1] < heap[child];
    if (heap[child] >= rank) break;
    heap[at] = heap[child];
  }
  heap[at] = rank;
}

INLINE float score(Scratch *own, const vhalf *key, const float *head_weights) {
  for (int v = 0; v < PADDED(DIM) / LANES; v++) own->key[v] = from_f16(key[v]);
  vf dots[HEAD_VECTORS] = {0}, sum = splat(0);
  for (int i = 0; i < DIM; i++)
    UNROLLED for (int h = 0; h < HEAD_VECTORS; h++)
      dots[h] = fused(own->queries[i][h], splat(((float *)own->key)[i]), dots[h]);
  UNROLLED for (int h = 0; h < HEAD_VECTORS; h++)
    sum = fused(maximum(dots[h], splat(0)), load_some(head_weights + h * LANES, HEADS - h * LANES), sum);
  return lanes_sum(sum)[0];
}

int count_tasks(const Step *step, char *const *arg) { return step->rows; }

void run_task(const Step *step, char *const *arg, int row, void *scratch) {
  Scratch *own = scratch;
  float *y = ROW(arg[2], Y_STRIDE, row);
  int finished = (step->position[row] + 1) / STRIDE;
  if (finished <= CHOSEN) {
    for (int i = 0; i < CHOSEN; i++) y[i] = i < finished ? i : -1;
    return;
  }
  for (int i = 0; i < DIM; i++)
    for (int head = 0; head < HEAD_VECTORS * LANES; head++)
      ((float *)own->queries[i])[head] = head < HEADS ? ROW(arg[0], X_STRIDE, row)[head * DIM + i] : 0;

  __builtin_memset(own->heap, 0, sizeof own->heap);
  for (int n = 0; n < finished; n++) {
    const vhalf *key = plain_row(step, step->block_tables[row], (const Location *)arg[3], n, STRIDE, 1, DIM);
    u64 rank = rank_of(score(own, key, ROW(arg[1], WEIGHT_STRIDE, row)), n);
    if (rank > own->heap[0]) replace_least(own->heap, CHOSEN, rank);
  }

  // The same heap then sorts the rows' numbers.
  for (int i = 0; i < CHOSEN; i++) y[i] = (u32)~own->heap[i], own->heap[i] = 0;
  for (int i = 0; i < CHOSEN; i++) replace_least(own->heap, CHOSEN, (u64)y[i] + 1);
  for (int i = 0; i < CHOSEN; i++) y[i] = own->heap[0] - 1, replace_least(own->heap, CHOSEN, ~0ull);
}
