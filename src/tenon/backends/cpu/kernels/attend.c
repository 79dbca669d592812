// Causal attention over pages. Operands: the queries, the layer's pages, the output, room for split results.
//
// Keys are taken in segments that are aligned to absolute positions. Each segment gives a Mix by itself, and a query's
// Mixes are merged from the first to the last. So the bits are the same whether one task walks all the segments or,
// in a step with few rows, each has a task of its own and the MERGING variant of this kernel finishes the work.
#include "kv_page.h"
#include "maths.h"

#define SHARING (HEADS / KV_HEADS)  // query heads on one KV head, which read it together
#define TILE 6                      // queries at a time
#define DIM_VECTORS (PADDED(DIM) / LANES)
#define PAGE_VECTORS (PAGE_TOKENS / LANES)

// A softmax under way: the largest score, the sum of exp(score - largest), and the values mixed with those weights.
typedef struct {
  vf values[DIM_VECTORS];
  _Alignas(64) float largest;
  float total;
} Mix;
_Static_assert(sizeof(Mix) <= MIX_BYTES, "lowering.py must leave room");

typedef struct {
  float weights[TILE][SEGMENT + 16];
  float queries[RUN_ROWS * SHARING][DIM];
  Mix latest[TILE], merged[RUN_ROWS * SHARING];
} Scratch;
const i64 scratch_bytes = sizeof(Scratch);

INLINE int first_visible(int position) { return WINDOW ? MAX(0, position + 1 - WINDOW) : 0; }

// The most segments that a row of this step sees, or 1 if they are not to be split up.
INLINE int splits(const Step *step) {
  int segments = CEIL_DIV(step->longest, SEGMENT), enough_tasks = step->runs * KV_HEADS >= 8 * step->threads;
  if (step->rows > SPLIT_ROWS || step->threads == 1 || enough_tasks) return 1;
  return WINDOW ? MIN(segments, WINDOW / SEGMENT + 2) : segments;
}

// Where a split step keeps the Mix of the `nth` segment that a row sees.
INLINE Mix *split_mix(char *const *arg, int row, int head, i64 nth) {
  return (Mix *)arg[3] + (nth * SPLIT_ROWS + row) * HEADS + head;
}

INLINE void merge(Mix *restrict into, const Mix *restrict next, int is_first) {
  if (is_first) {
    *into = *next;
    return;
  }
  float largest = MAX(into->largest, next->largest);
  vf old = exponential(splat(into->largest - largest)), new = exponential(splat(next->largest - largest));
  for (int i = 0; i < DIM_VECTORS; i++) into->values[i] = fused(next->values[i], new, into->values[i] * old);
  into->total = next->total * new[0] + into->total * old[0];
  into->largest = largest;
}

INLINE void finish(const Mix *mix, char *const *arg, i64 row, int head) {
  float inverse = 1 / mix->total, *restrict y = (float *)(arg[2] + row * Y_STRIDE) + head * DIM;
  for (int i = 0; i < DIM; i++) y[i] = ((const float *)mix->values)[i] * inverse;
}

#if MERGING

int count_tasks(const Step *step) { return splits(step) == 1 ? 0 : splits(step) < 16 ? 1 : MIN(HEADS, step->threads); }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  Mix *merged = ((Scratch *)scratch)->merged;
  int tasks = count_tasks(step);
  for (int row = 0; row < step->rows; row++)
    for (int head = HEADS * task / tasks; head < HEADS * (task + 1) / tasks; head++) {
      int position = step->position[row];
      for (int nth = 0; nth <= position / SEGMENT - first_visible(position) / SEGMENT; nth++)
        merge(merged, split_mix(arg, row, head, nth), nth == 0);
      finish(merged, arg, row, head);
    }
}

#else

#define EACH(q, w, wide) UNROLLED for (int q = 0; q < queries; q++) UNROLLED for (int w = 0; w < (wide); w++)

// sum[q] += the rows `from` to `to` of an f16 matrix, each times a factor of query q. Fetches `soon` at the same pace.
INLINE void add_rows(vf sum[][WIDE], int queries, int wide, const float *factors, int factor_stride, const u16 *matrix,
                     int stride, int from, int to, const u16 *soon) {
  _Pragma("GCC unroll 2") for (i64 i = from; i < to; i++) {
    prefetch(soon + i * stride, wide * sizeof(vhalf));
    vf row[WIDE];
    UNROLLED for (int w = 0; w < wide; w++) row[w] = from_f16(((const vhalf *)(matrix + i * stride))[w]);
    EACH(q, w, wide) sum[q][w] = fused(row[w], splat(factors[q * factor_stride + i]), sum[q][w]);
  }
}

// The keys that a tile of queries looks at, counted from the segment's start.
typedef struct {
  int from, to;
  u16 *keys[SEGMENT / PAGE_TOKENS];
  const u16 *afterwards;  // what the thread will probably read next
} Reach;

#define EACH_PAGE(page, reach) for (int page = (reach)->from / PAGE_TOKENS; page * PAGE_TOKENS < (reach)->to; page++)

INLINE void score(Scratch *own, const float *query, const Reach *reach, int queries) {
  enum { wide = MIN(WIDE, PAGE_VECTORS) };
  EACH_PAGE(page, reach) {
    int is_last = (page + 1) * PAGE_TOKENS >= reach->to;
    const u16 *soon = is_last ? values_after(reach->keys[reach->from / PAGE_TOKENS], DIM) : reach->keys[page + 1];
    ROLLED for (int slot = 0; slot < PAGE_TOKENS; slot += wide * LANES) {
      vf sum[TILE][WIDE];
      EACH(q, w, wide) sum[q][w] = splat(0);
      add_rows(sum, queries, wide, query, DIM, reach->keys[page] + slot, PAGE_TOKENS, 0, DIM, soon + slot);
      EACH(q, w, wide) ((vf *)(own->weights[q] + page * PAGE_TOKENS + slot))[w] = sum[q][w];
    }
  }
}

// Turns one query's scores into weights, which are exactly 0 for the keys that only other queries of the tile see.
static void weigh(float *scores, const Reach *reach, int first, int last, Mix *mix) {
  int from = reach->from / LANES * LANES;
  vf largest = splat(-INFINITY), total = splat(0);
  for (int i = from; i < reach->to; i += LANES) {
    vf *score = (vf *)(scores + i);
    if (i < first || i + LANES - 1 > last)
      *score = choose((LANE_NUMBERS >= first - i) & (LANE_NUMBERS <= last - i), *score, splat(-INFINITY));
    largest = larger(*score, largest);
  }
  largest = lanes_max(largest);
  for (int i = from; i < reach->to; i += LANES) total += *(vf *)(scores + i) = exponential(*(vf *)(scores + i) - largest);
  mix->largest = largest[0], mix->total = lanes_sum(total)[0];
}

INLINE void mix_values(Scratch *own, const Reach *reach, int queries) {
  enum { wide = DIM_VECTORS % WIDE == 0 ? WIDE : DIM_VECTORS % 2 == 0 ? 2 : 1 };
  ROLLED for (int v = 0; v < DIM_VECTORS; v += wide) {
    vf sum[TILE][WIDE];
    EACH(q, w, wide) sum[q][w] = splat(0);
    EACH_PAGE(page, reach) {
      int start = page * PAGE_TOKENS, is_last = start + PAGE_TOKENS >= reach->to;
      const u16 *soon = is_last ? reach->afterwards : values_after(reach->keys[page + 1], DIM);
      add_rows(sum, queries, wide, own->weights[0] + start, SEGMENT + 16, values_after(reach->keys[page], DIM) + v * LANES,
               PADDED(DIM), MAX(reach->from - start, 0), MIN(reach->to - start, PAGE_TOKENS), soon + v * LANES);
    }
    EACH(q, w, wide) own->latest[q].values[v + w] = sum[q][w];
  }
}

// Leaves in `latest` a segment's Mixes for the queries from `first` on. `origin` is the run's start within the segment.
INLINE void tile(Scratch *own, const Reach *reach, int first, int origin, int base, int queries) {
  score(own, own->queries[first], reach, queries);
  for (int q = 0; q < queries; q++) {
    int last = origin + (first + q) / SHARING;
    weigh(own->weights[q], reach, first_visible(base + last) - base, last, &own->latest[q]);
  }
  mix_values(own, reach, queries);
}

#define TILE_OF(count) \
  __attribute__((noinline)) static void tile_##count(Scratch *own, const Reach *reach, int first, int origin, int base) { \
    tile(own, reach, first, origin, base, count); \
  }
TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)

// A run's rows can start in two segments, so a split step has a task more than its rows have segments.
INLINE int tasks_a_run(const Step *step) { return splits(step) == 1 ? 1 : splits(step) + (WINDOW > 0); }

int count_tasks(const Step *step) { return KV_HEADS * step->runs * tasks_a_run(step); }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  static void (*const tiles[])(Scratch *, const Reach *, int, int, int) = {tile_1, tile_2, tile_3, tile_4, tile_5, tile_6};
  Scratch *own = scratch;
  int parts = tasks_a_run(step), is_split = parts > 1, kv_head = task / parts / step->runs;
  const Run *run = &step->run[task / parts % step->runs];
  int queries = run->rows * SHARING, end = run->start + run->rows;
  for (int q = 0; q < queries; q++) {
    const float *query = (const float *)(arg[0] + (i64)(run->first_row + q / SHARING) * X_STRIDE);
    for (int i = 0; i < DIM; i++) own->queries[q][i] = query[(kv_head * SHARING + q % SHARING) * DIM + i] * SCALE;
  }

  int start = (first_visible(run->start) / SEGMENT + task % parts) * SEGMENT;
  for (int base = start; base < (is_split ? MIN(start + 1, end) : end); base += SEGMENT) {
    Reach reach;
    for (int page = 0; page < SEGMENT / PAGE_TOKENS && base + page * PAGE_TOKENS < end; page++)
      reach.keys[page] = keys_of(step, arg[1], run->pages[base / PAGE_TOKENS + page], kv_head, DIM);
    reach.afterwards = base + SEGMENT < end ? keys_of(step, arg[1], run->pages[(base + SEGMENT) / PAGE_TOKENS], kv_head, DIM)
                                            : keys_of(step, arg[1], run->pages[start / PAGE_TOKENS], kv_head + 1, DIM);
    for (int first = 0, count, left = CEIL_DIV(queries, TILE); left; first += count, left--) {
      count = (queries - first) / left;
      reach.from = MAX(first_visible(run->start + first / SHARING) - base, 0);
      reach.to = MIN(run->start + (first + count - 1) / SHARING + 1 - base, SEGMENT);
      if (reach.from >= reach.to) continue;
      tiles[count - 1](own, &reach, first, run->start - base, base);
      for (int q = first; q < first + count; q++) {
        int position = run->start + q / SHARING, nth = base / SEGMENT - first_visible(position) / SEGMENT;
        if (position < base || nth < 0) continue;
        int row = run->first_row + q / SHARING, head = kv_head * SHARING + q % SHARING;
        merge(is_split ? split_mix(arg, row, head, nth) : &own->merged[q], &own->latest[q - first], is_split || nth == 0);
      }
    }
  }
  if (!is_split)
    for (int q = 0; q < queries; q++) finish(&own->merged[q], arg, run->first_row + q / SHARING, kv_head * SHARING + q % SHARING);
}

#endif
