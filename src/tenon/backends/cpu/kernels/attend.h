// Attention over pages, apart from its matmuls and its softmax, which the includer defines.
// Operands: the queries, the cache, the output, room for split results; sinks, bias, compressed cache, chosen rows.
//
// Keys are taken in segments that are aligned to absolute positions. Each segment gives a Mix by itself, and a query's
// Mixes are merged from the first to the last. So the bits are the same whether one task walks all the segments or,
// in a step with few rows, each has a task of its own and the MERGING variant of this kernel finishes the work.
#pragma once
#include "kv_cache.h"
#include "maths.h"

#define TEAMS (HEADS / SHARING)  // a team is SHARING query heads, which read their KV head together
#define DIM_VECTORS (PADDED(DIM) / LANES)
#define PAGE_VECTORS (PAGE_TOKENS / LANES)
#ifndef QUERY_FLOATS
#define QUERY_FLOATS DIM  // the room for a prepared query
#endif

// A softmax under way: the largest score, the sum of exp(score - largest), and the values mixed with those weights.
typedef struct {
  vf values[DIM_VECTORS];
  _Alignas(64) float largest;
  float total;
} Mix;
_Static_assert(sizeof(Mix) <= MIX_BYTES, "lowering.py must leave room");

typedef struct {
  _Alignas(64) float weights[TILE][SEGMENT + 16];
  float queries[RUN_ROWS * SHARING][QUERY_FLOATS];
  Mix latest[TILE], merged[RUN_ROWS * SHARING];
  u16 gathered[PLAIN || STRIDE ? SEGMENT / PAGE_TOKENS : 1][HEAD_HALVES(DIM)];
} Scratch;
const i64 scratch_bytes = sizeof(Scratch);

// Neither ever falls from one row of a chunk to the next. MASK_TYPE is `ops.Mask`.
INLINE int first_visible(const Step *step, int row) {
  int position = step->position[row], anchor = MASK_TYPE == 2 ? step->span_first[row] : position;
  return MAX(WINDOW ? anchor + 1 - WINDOW : 0, MIN(FIRST, position));
}
INLINE int last_visible(const Step *step, int row) {
  if (MASK_TYPE == 3 && WINDOW) return MIN(step->span_last[row], step->position[row] + WINDOW - 1);
  return MASK_TYPE ? step->span_last[row] : step->position[row];
}

// The most segments that a row of this step sees, or 1 if they are not to be split up.
INLINE int splits(const Step *step) {
  int segments = CEIL_DIV(step->longest, SEGMENT), enough_tasks = step->runs * TEAMS >= 8 * step->threads;
  if (step->rows > SPLIT_ROWS || step->threads == 1 || STRIDE || (MASK_TYPE && step->spans) || enough_tasks) return 1;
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
  vf both = exponential(choose(LANE_NUMBERS == 0, splat(into->largest), splat(next->largest)) - largest);
  vf old = splat(both[0]), new = splat(both[1]);
  for (int i = 0; i < DIM_VECTORS; i++) into->values[i] = fused(next->values[i], new, into->values[i] * old);
  into->total = next->total * new[0] + into->total * old[0];
  into->largest = largest;
}

INLINE void finish(Mix *mix, char *const *arg, i64 row, int head) {
  if (SINKS) merge(mix, &(Mix){.largest = ((const float *)arg[4])[head], .total = 1}, 0);
  float inverse = 1 / mix->total, *restrict y = (float *)(arg[2] + row * Y_STRIDE) + head * DIM;
  for (int i = 0; i < DIM; i++) y[i] = ((const float *)mix->values)[i] * inverse;
}

#if MERGING

int count_tasks(const Step *step, char *const *arg) {
  return splits(step) == 1 ? 0 : splits(step) < 16 ? 1 : MIN(HEADS, step->threads);
}

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  Mix *merged = ((Scratch *)scratch)->merged;
  int tasks = count_tasks(step, arg);
  for (int row = 0; row < step->rows; row++)
    for (int head = HEADS * task / tasks; head < HEADS * (task + 1) / tasks; head++) {
      for (int nth = 0; nth <= step->position[row] / SEGMENT - first_visible(step, row) / SEGMENT; nth++)
        merge(merged, split_mix(arg, row, head, nth), nth == 0);
      finish(merged, arg, row, head);
    }
}

#else

#define SEGMENT_PAGES (SEGMENT / PAGE_TOKENS)

// A head's part of a page: its size, where its keys start, and the type of those and of its values.
#if Q8_0
enum { OWN_HALVES = Q8_HEAD_HALVES(DIM), KEYS_START = Q8_SCALES(DIM) };
typedef i8 Stored;
INLINE vf load_stored(const Stored *at) { return to_float(load_bytes((const vbyte *)at)); }
#else
enum { OWN_HALVES = HEAD_HALVES(DIM), KEYS_START = 0 };
typedef u16 Stored;
INLINE vf load_stored(const Stored *at) { return load_f16((const vhalf *)at); }
#endif
INLINE const Stored *keys_of(const u16 *head) { return (const Stored *)(head + KEYS_START); }

// The keys that a tile of queries looks at, counted from the segment's start.
typedef struct {
  int from, to;
  u16 *keys[SEGMENT_PAGES];
  u16 *afterwards[SEGMENT_PAGES];  // the keys that the thread will probably read next
  int is_cold;                     // no other tile has read this segment
  int first[TILE], last[TILE];     // of each query
  const float *bias[TILE];         // by distance from its last key, or null
} Reach;

// Finishes one query's scores, and returns the largest. A key that only other queries of the tile see gets -INFINITY.
INLINE vf mask_scores(float *scores, const Reach *reach, int q) {
  int from = reach->from / LANES * LANES, first = reach->first[q], last = reach->last[q];
  if (EXTENT && reach->bias[q])
    for (int i = MAX(last + 1 - EXTENT, reach->from); i < MIN(last + 1, reach->to); i++)
      scores[i] += reach->bias[q][last - i];
  vf largest = splat(-INFINITY);
  int is_whole = first <= 0 && last >= SEGMENT - 1;  // then nothing is masked
  if (is_whole) {
    vf four[4] = {largest, largest, largest, largest};
    UNROLLED for (int v = 0; v < SEGMENT / LANES; v++) four[v % 4] = larger(((vf *)scores)[v], four[v % 4]);
    largest = larger(larger(four[0], four[1]), larger(four[2], four[3]));
  }
  for (int i = from; i < reach->to && !is_whole; i += LANES) {
    vf *score = (vf *)(scores + i);
    if (i < first || i + LANES - 1 > last)
      *score = choose((LANE_NUMBERS >= first - i) & (LANE_NUMBERS <= last - i), *score, splat(-INFINITY));
    largest = larger(*score, largest);
  }
  return lanes_max(largest);
}

// The includer's. The first puts a query into the form that the second takes, which leaves in `latest` a segment's Mix
// for each of up to TILE queries.
INLINE void prepare_query(float *query);
INLINE void take_tile(Scratch *own, const float *query, const Reach *reach, int queries);

// What a task works on. Its queries are numbered by row, then by head.
typedef struct {
  const Step *step;
  char *const *arg;
  Scratch *own;
  const Chunk *run;
  int first_head, is_split;
} Task;

// Takes in the segment at `base` for the queries `from` to `to`. `count` is 0 for the cache's own keys; for compressed
// rows it is how many there are, of which a query sees those that are finished.
static void take_segment(const Task *task, Reach *reach, int base, int from, int to, int count) {
  Scratch *own = task->own;
  for (int queries, left = CEIL_DIV(to - from, TILE); left; from += queries, left--) {
    queries = (to - from) / left;
    for (int q = 0; q < queries; q++) {
      int row = task->run->first_row + (from + q) / SHARING, last = last_visible(task->step, row);
      int head = task->first_head + (from + q) % SHARING;
      reach->first[q] = (count ? 0 : first_visible(task->step, row)) - base;
      reach->last[q] = (count ? MIN(count, (last + 1) / MAX(STRIDE, 1)) - 1 : last) - base;
      reach->bias[q] = EXTENT && !count ? ROW(task->arg[5], BIAS_STRIDE, row) + head * EXTENT : 0;
    }
    reach->from = MAX(reach->first[0], 0), reach->to = MIN(reach->last[queries - 1] + 1, SEGMENT);
    if (reach->from >= reach->to) continue;
    take_tile(own, own->queries[from], reach, queries);
    reach->is_cold = 0;
    for (int q = 0; q < queries; q++) {
      if (reach->last[q] < 0 || reach->first[q] >= SEGMENT) continue;
      int nth = base / SEGMENT - (base + reach->first[q]) / SEGMENT;
      if (task->is_split)
        *split_mix(task->arg, task->run->first_row + (from + q) / SHARING, task->first_head + (from + q) % SHARING,
                   nth) = own->latest[q];
      else
        merge(&own->merged[from + q], &own->latest[q], !count && nth == 0);
    }
  }
}

// Copies a row that is both key and value into the scratch, in the form of a page.
static void gather(Scratch *own, Reach *reach, int index, const vhalf *row) {
  u16 *keys = reach->keys[index / PAGE_TOKENS] = own->gathered[index / PAGE_TOKENS];
  for (int v = 0; v < DIM_VECTORS; v++) put_vectors(keys, index % PAGE_TOKENS, v * LANES, DIM, row[v], row[v]);
}

static void take_own_keys(const Task *task, int part) {
  const Chunk *run = task->run;
  const Location *location = (const Location *)task->arg[1];
  int kv_head = task->first_head / (HEADS / KV_HEADS), first = first_visible(task->step, run->first_row);
  int end = last_visible(task->step, run->first_row + run->rows - 1) + 1;
  int start = (first / SEGMENT + part) * SEGMENT;
#define KEYS_AT(position, head) (page_at(task->step, run->block_tables, location, position) + (i64)(head) * OWN_HALVES)
  for (int base = start; base < (task->is_split ? MIN(start + 1, end) : end); base += SEGMENT) {
    Reach reach = {.is_cold = !PLAIN};
    for (int at = MAX(base, PLAIN ? first : first / PAGE_TOKENS * PAGE_TOKENS); at < MIN(base + SEGMENT, end);
         at += PLAIN ? 1 : PAGE_TOKENS)
      if (PLAIN)
        gather(task->own, &reach, at - base,
               plain_row(task->step, run->block_tables, location, at, 1, KV_HEADS, DIM) + kv_head * DIM_VECTORS);
      else reach.keys[(at - base) / PAGE_TOKENS] = KEYS_AT(at, kv_head);
    int is_last = base + SEGMENT >= end, next = is_last ? first / SEGMENT * SEGMENT : base + SEGMENT;
    for (int page = 0; page < SEGMENT_PAGES && !PLAIN; page++) {
      reach.afterwards[page] = KEYS_AT(MIN(MAX(next + page * PAGE_TOKENS, first), end - 1), kv_head + is_last);
      if (!reach.keys[page]) reach.keys[page] = KEYS_AT(MAX(base, first), kv_head);  // only fetched
    }
    take_segment(task, &reach, base, 0, run->rows * SHARING, 0);
  }
}

// The first `count` compressed rows, or the first `count` of those that were `chosen`.
static void take_compressed(const Task *task, int from, int to, int count, const float *chosen) {
  for (int base = 0; base < count; base += SEGMENT) {
    Reach reach = {0};
    for (int i = base; i < MIN(base + SEGMENT, count); i++) {
      int n = chosen ? chosen[i] : i;
      gather(task->own, &reach, i - base,
             plain_row(task->step, task->run->block_tables, (const Location *)task->arg[6], n, MAX(STRIDE, 1), 1, DIM));
    }
    take_segment(task, &reach, base, from, to, count);
  }
}

// A run's rows can start in two segments, so a split step has a task more than its rows have segments.
INLINE int tasks_a_run(const Step *step) { return splits(step) == 1 ? 1 : splits(step) + (WINDOW > 0); }

int count_tasks(const Step *step, char *const *arg) { return TEAMS * step->runs * tasks_a_run(step); }

void run_task(const Step *step, char *const *arg, int number, void *scratch) {
  int parts = tasks_a_run(step);
  const Chunk *run = &step->run[number / parts % step->runs];
  const Task task = {step, arg, scratch, run, .first_head = number / parts / step->runs * SHARING,
                     .is_split = parts > 1};
  int queries = run->rows * SHARING;
  for (int q = 0; q < queries; q++) {
    const float *query = ROW(arg[0], X_STRIDE, run->first_row + q / SHARING) + (task.first_head + q % SHARING) * DIM;
    for (int i = 0; i < DIM; i++) task.own->queries[q][i] = query[i] * SCALE;
    prepare_query(task.own->queries[q]);
  }
  take_own_keys(&task, number % parts);
#if CHOSEN
  for (int row = 0; row < run->rows; row++) {
    const float *chosen = ROW(arg[7], CHOSEN_STRIDE, run->first_row + row);
    int count = 0;
    while (count < CHOSEN && chosen[count] >= 0) count++;
    take_compressed(&task, row * SHARING, (row + 1) * SHARING, count, chosen);
  }
#elif STRIDE
  take_compressed(&task, 0, queries, (run->start + run->rows) / STRIDE, 0);
#endif
  for (int q = 0; q < queries && !task.is_split; q++)
    finish(&task.own->merged[q], arg, run->first_row + q / SHARING, task.first_head + q % SHARING);
}

#endif
