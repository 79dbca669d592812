// Attention in vectors of f32, for a tile of a few queries whose sums stay in registers.
#include "attend.h"

#if !MERGING

#define EACH(q, w, wide) UNROLLED for (int q = 0; q < queries; q++) UNROLLED for (int w = 0; w < (wide); w++)
#define MOST_WIDE MAX(WIDE, 4)
#define WIDE_FOR(queries) ((queries) <= 3 ? MOST_WIDE : WIDE)  // a few leave registers, and need more sums under way

// A cold segment's values are fetched while its keys are scored, and the next keys while the values are mixed. That
// goes in streams, from several pages at once.
#define STREAMS 4
typedef struct { const char *streams[STREAMS]; } Soon;

// What to fetch in the `nth` pass over a page, if each takes `passes`: of every page's `count` numbers from `offset`.
INLINE Soon share_of(u16 *const *pages, i64 offset, int count, int passes, int nth) {
  Soon soon;
  int pieces = passes * STREAMS;
  UNROLLED for (int s = 0; s < STREAMS; s++)
    soon.streams[s] =
        (const char *)(keys_of(pages[nth / pieces * STREAMS + s]) + offset + nth % pieces * count / pieces);
  return soon;
}

// Whichever are fewer, the factors or the row's vectors, wait in registers.
INLINE void add_row(vf sum[][MOST_WIDE], int queries, int wide, const float *factors, int factor_stride,
                    const Stored *stored) {
  vf row[MOST_WIDE], factor[TILE];
  UNROLLED for (int q = 0; q < queries; q++) if (queries < wide) factor[q] = splat(factors[q * factor_stride]);
  UNROLLED for (int w = 0; w < wide; w++) {
    row[w] = load_stored(stored + w * LANES);
    UNROLLED for (int q = 0; q < queries; q++) if (queries < wide) sum[q][w] = fused(row[w], factor[q], sum[q][w]);
  }
  EACH(q, w, wide) if (queries >= wide) sum[q][w] = fused(row[w], splat(factors[q * factor_stride]), sum[q][w]);
}

// sum[q] += the rows `from` to `to` of a matrix, each times a factor of query q. Fetches as much as it reads.
INLINE void add_rows(vf sum[][MOST_WIDE], int queries, int wide, const float *factors, int factor_stride,
                     const Stored *matrix, int stride, i64 from, int to, int is_cold, const Soon soon) {
  const int row_bytes = wide * LANES * sizeof(Stored), cold_end = is_cold ? to : 0;
  ROLLED for (i64 fetched = Q8_0 ? from / STREAMS * row_bytes : 0; from + STREAMS <= cold_end; fetched += row_bytes)
    UNROLLED for (int s = 0; s < STREAMS; s++, from++) {
      prefetch_far(soon.streams[s] + fetched, row_bytes);
      add_row(sum, queries, wide, factors + from, factor_stride, matrix + from * stride);
    }
  _Pragma("GCC unroll 2") for (; from < to; from++)
    add_row(sum, queries, wide, factors + from, factor_stride, matrix + from * stride);
}

#define EACH_PAGE(page, reach) for (int page = (reach)->from / PAGE_TOKENS; page * PAGE_TOKENS < (reach)->to; page++)

INLINE void score(Scratch *own, const float *query, const Reach *reach, int queries) {
  const int wide = MIN(WIDE_FOR(queries), PAGE_VECTORS), passes = PAGE_VECTORS / wide;
  EACH_PAGE(page, reach) ROLLED for (int pass = 0; pass < passes; pass++) {
    int slot = pass * wide * LANES;
    Soon values = share_of(reach->keys, PAGE_TOKENS * DIM, PAGE_TOKENS * PADDED(DIM), passes, page * passes + pass);
    const int block = Q8_0 ? KEY_BLOCK : DIM;
    ROLLED for (int first = 0; first < DIM; first += block) {
      vf sum[TILE][MOST_WIDE];
      EACH(q, w, wide) sum[q][w] = splat(0);
      add_rows(sum, queries, wide, query, DIM, keys_of(reach->keys[page]) + slot, PAGE_TOKENS, first,
               MIN(first + block, DIM), reach->is_cold, values);
      const vhalf *scales = (const vhalf *)(reach->keys[page] + first / KEY_BLOCK * PAGE_TOKENS + slot);
      EACH(q, w, wide) {
        vf *score = (vf *)(own->weights[q] + page * PAGE_TOKENS + slot) + w;
        *score = Q8_0 ? fused(sum[q][w], load_f16(scales + w), first ? *score : splat(0)) : sum[q][w];
      }
    }
  }
}

// Turns one query's scores into weights, which are exactly 0 where they are masked.
static void weigh(float *scores, const Reach *reach, int q, Mix *mix) {
  vf largest = mask_scores(scores, reach, q), total = splat(0);
  _Pragma("GCC unroll 4") for (int i = reach->from / LANES * LANES, to = reach->to; i < to; i += LANES)
    total += *(vf *)(scores + i) = exponential(*(vf *)(scores + i) - largest);
  mix->largest = largest[0], mix->total = lanes_sum(total)[0];
}

INLINE void mix_values(Scratch *own, const Reach *reach, int queries) {
  const int wide = DIM_VECTORS % WIDE_FOR(queries) == 0 ? WIDE_FOR(queries) : DIM_VECTORS % 2 == 0 ? 2 : 1;
  if (Q8_0) EACH_PAGE(page, reach) {  // a value's scale goes into its weights
    if (reach->is_cold) prefetch_far(reach->afterwards[page], 2 * KEYS_START);
    const vhalf *scales = (const vhalf *)(reach->keys[page] + KEYS_START - PAGE_TOKENS);
    EACH(q, w, PAGE_VECTORS) ((vf *)(own->weights[q] + page * PAGE_TOKENS))[w] *= load_f16(scales + w);
  }
  ROLLED for (int v = 0, nth = 0; v < DIM_VECTORS; v += wide) {
    vf sum[TILE][MOST_WIDE];
    EACH(q, w, wide) sum[q][w] = splat(0);
    EACH_PAGE(page, reach) {
      int start = page * PAGE_TOKENS;
      Soon keys = share_of(reach->afterwards, 0, PAGE_TOKENS * DIM, DIM_VECTORS / wide, nth++);
      add_rows(sum, queries, wide, own->weights[0] + start, SEGMENT + 16,
               keys_of(reach->keys[page]) + PAGE_TOKENS * DIM + v * LANES,
               PADDED(DIM), MAX(reach->from - start, 0), MIN(reach->to - start, PAGE_TOKENS), reach->is_cold, keys);
    }
    EACH(q, w, wide) own->latest[q].values[v + w] = sum[q][w];
  }
}

#define TILE_OF(count) \
  __attribute__((noinline)) static void tile_##count(Scratch *own, const float *query, const Reach *reach) { \
    if (count > TILE) return; \
    score(own, query, reach, MIN(count, TILE)); \
    for (int q = 0; q < MIN(count, TILE); q++) weigh(own->weights[q], reach, q, &own->latest[q]); \
    mix_values(own, reach, MIN(count, TILE)); \
  }
TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)

INLINE void prepare_query(float *query) {}

INLINE void take_tile(Scratch *own, const float *query, const Reach *reach, int queries) {
  static void (*const tiles[])(Scratch *, const float *, const Reach *) = {
      tile_1, tile_2, tile_3, tile_4, tile_5, tile_6};
  tiles[queries - 1](own, query, reach);
}

#endif
