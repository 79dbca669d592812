// Attention on AMX, for all of a task's queries at once. It is for results that are next rounded to 8 bits.
//
// bf16 is enough for the weights and the values, but an error in a score is exponentiated. So each query and key
// becomes integers of 16 bits with one scale, and a score is three products of their bytes: all but low by low.
// A query's sums never depend on a tile's other rows, and decoding takes this path too, so its bits are a prefill's.
#define BLOCK 32  // the queries, the outputs and the depth that are multiplied together
#define TILE (CEIL_DIV(RUN_ROWS * SHARING, BLOCK) * BLOCK)
#define QUERY_FLOATS (DIM + 16)
#include "attend.h"

_Static_assert(LANES == 16 && DIM % BLOCK == 0 && PAGE_TOKENS == BLOCK, "the blocks must be whole");

// Tile registers 0 to 3 hold sums, 4 and 5 the left factor, and 6 and 7 the right one. Fewer rows take less time.
INLINE void configure_for(int queries) {
  u8 rows = MIN(queries, 16);
  const _Alignas(64) TileSettings settings = {
      .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
      .rows = {rows, rows, rows, rows, rows, rows, 16, 16}};
  CONFIGURE_TILES(settings);
}

// A block of the right factor, two tiles wide. Along the depth, a word pairs the number at i with the one at i + 16.
typedef struct { vu rows[2][LANES]; } Right;

INLINE vu rounded_pair(vf first, vf second) { return ((vu)first + 0x8000) >> 16 | ((vu)second + 0x8000 & 0xffff0000); }

#define DEPTHS CEIL_DIV(DIM, 64)  // an instruction takes 64 bytes of each row
#define LARGEST_INTEGER (127 * 256)
enum { HIGH, LOW };

// An integer is 256 times its high byte plus its low one, both signed. Any dimensions past DIM are zero.
typedef struct { i8 bytes[DEPTHS][2][64]; float scale; } Query;
typedef struct { vu bytes[DEPTHS][2][16]; vf scale; } Keys;  // a lane for each key, and a word for four dimensions
_Static_assert(sizeof(Query) <= sizeof(float[QUERY_FLOATS]), "a query is prepared in place");

// The lowest two bytes are those of the integer, but the low one has 128 added.
INLINE vu to_integer(vf x, vf inverse) { return (vu)fused(x, inverse, splat(ROUNDER + 128)); }

INLINE void prepare_query(float *values) {
  vi largest = (vi)splat(1e-30f);
  for (int v = 0; v < DIM_VECTORS; v++) largest = larger_int(largest, ((vi *)values)[v] & 0x7fffffff);  // a NaN wins
  vf limit = (vf)lanes_max_int(largest), inverse = LARGEST_INTEGER / limit;
  Query query = {.scale = limit[0] * (256.f / LARGEST_INTEGER)};
  for (int v = 0; v < DIM_VECTORS; v++) {
    vi integers = (vi)to_integer(((vf *)values)[v], inverse);
    ((vbyte *)query.bytes[v / 4][HIGH])[v % 4] = narrowed(integers >> 8);
    ((vbyte *)query.bytes[v / 4][LOW])[v % 4] = narrowed(integers ^ 128);
  }
  *(Query *)values = query;
}

// The largest size in each of a page's keys, or in Q8_0 a bound on it.
INLINE void find_limits(vf limits[2], const u16 *head) {
#if Q8_0
  UNROLLED for (int w = 0; w < 2; w++) {
    limits[w] = splat(0);
    for (int block = 0; block < DIM / KEY_BLOCK; block++)
      limits[w] = larger(load_f16((const vhalf *)(head + block * PAGE_TOKENS) + w) * 127, limits[w]);
  }
#else  // as integers, sizes in f16 have their order
  union { vi all; vhalf halves[2]; } largest = {0};
  _Pragma("GCC unroll 8") for (int i = 0; i < DIM; i++)
    largest.all = larger_pairs(largest.all, ((const vi *)head)[i] & 0x7fff7fff);
  UNROLLED for (int w = 0; w < 2; w++) limits[w] = from_f16(largest.halves[w]);
#endif
}

// If the page is cold, its values are fetched meanwhile.
static void prepare_keys(Keys keys[2], const u16 *head, int is_cold) {
  const Stored *rows = keys_of(head);
  vf limits[2], inverses[2];
  find_limits(limits, head);
  UNROLLED for (int w = 0; w < 2; w++) {
    limits[w] = larger(limits[w], splat(1e-30f));
    keys[w].scale = limits[w] * (1.f / LARGEST_INTEGER), inverses[w] = LARGEST_INTEGER / limits[w];
  }
  _Pragma("GCC unroll 2") for (u64 quad = 0; quad < DIM / 4; quad++, rows += 4 * PAGE_TOKENS) {
    if (is_cold) prefetch_far(rows + PAGE_TOKENS * DIM, 4 * PAGE_TOKENS * sizeof(Stored));
    UNROLLED for (int w = 0; w < 2; w++) {
      vf inverse =
          inverses[w] * (Q8_0 ? load_f16((const vhalf *)(head + 4 * quad / KEY_BLOCK * PAGE_TOKENS) + w) : splat(1));
      vu four[4];
      UNROLLED for (int i = 0; i < 4; i++)
        four[i] = to_integer(load_stored(rows + i * PAGE_TOKENS + w * LANES), inverse);
      vu even = (four[0] & 0xffff) | four[2] << 16, odd = (four[1] & 0xffff) | four[3] << 16;
      keys[w].bytes[quad / 16][HIGH][quad % 16] = (even >> 8 & 0x00ff00ff) | (odd & 0xff00ff00);
      keys[w].bytes[quad / 16][LOW][quad % 16] = ((even & 0x00ff00ff) | (odd << 8 & 0xff00ff00)) ^ 0x80808080;
    }
  }
}

// For 16 queries and a page's keys: the products of the high bytes, and those of a high byte and a low one.
typedef vi Products[2][2][16];

INLINE void multiply_bytes(Products products, const float *queries, const Keys *keys) {
  const i64 stride = sizeof(float[QUERY_FLOATS]);
  const Query *query = (const Query *)queries;
  ZERO_TILE(0), ZERO_TILE(1), ZERO_TILE(2), ZERO_TILE(3);
  UNROLLED for (int d = 0; d < DEPTHS; d++) {
    LOAD_TILE(4, query->bytes[d][HIGH], stride), LOAD_TILE(6, keys[0].bytes[d][HIGH], 64), DOT_SIGNED_TILE(0, 4, 6);
    LOAD_TILE(5, query->bytes[d][LOW], stride), DOT_SIGNED_TILE(2, 5, 6);
    LOAD_TILE(7, keys[1].bytes[d][HIGH], 64), DOT_SIGNED_TILE(1, 4, 7), DOT_SIGNED_TILE(3, 5, 7);
    LOAD_TILE(6, keys[0].bytes[d][LOW], 64), DOT_SIGNED_TILE(2, 4, 6);
    LOAD_TILE(7, keys[1].bytes[d][LOW], 64), DOT_SIGNED_TILE(3, 4, 7);
  }
  STORE_TILE(0, products[HIGH][0], 64), STORE_TILE(1, products[HIGH][1], 64);
  STORE_TILE(2, products[LOW][0], 64), STORE_TILE(3, products[LOW][1], 64);
}

// BLOCK outputs for 16 queries, or for 32 if there are `two` tiles of them.
INLINE void multiply_block(char *y, i64 y_stride, const char *left, i64 stride, const Right *right, int depth,
                           int two) {
#define SECOND(instructions) if (two) instructions
#define FETCH(quarter) UNROLLED for (int r = 0; r < 8 * two; r++) prefetch(next + (8 * (quarter) + r) * stride, 64)
  ZERO_TILE(0), ZERO_TILE(1);
  SECOND((ZERO_TILE(2), ZERO_TILE(3)));
  const char *afterwards = left + BLOCK * stride;
  ROLLED for (const Right *end = right + depth; right < end; right++, left += 64) {
    const char *next = right + 1 < end ? left + 64 : afterwards;
    LOAD_TILE(4, left, stride), LOAD_TILE(6, right->rows[0], 64), DOT_BF16_TILE(0, 4, 6);
    FETCH(0);
    SECOND((LOAD_TILE(5, left + 16 * stride, stride), DOT_BF16_TILE(2, 5, 6)));
    FETCH(1);
    LOAD_TILE(7, right->rows[1], 64), DOT_BF16_TILE(1, 4, 7);
    SECOND(DOT_BF16_TILE(3, 5, 7));
    FETCH(2);
    FETCH(3);
  }
  STORE_TILE(0, y, y_stride), STORE_TILE(1, y + 64, y_stride);
  SECOND((STORE_TILE(2, y + 16 * y_stride, y_stride), STORE_TILE(3, y + 16 * y_stride + 64, y_stride)));
}

// Rows past the last query hold anything, and so do their outputs.
INLINE void multiply(char *y, i64 y_stride, const char *left, i64 stride, const Right *right, int depth, int queries) {
  ROLLED for (; queries > 16; queries -= BLOCK, y += BLOCK * y_stride, left += BLOCK * stride)
    multiply_block(y, y_stride, left, stride, right, depth, 1);
  if (queries > 0) multiply_block(y, y_stride, left, stride, right, depth, 0);
}

#define FIRST_KEY(reach) ((reach)->from / BLOCK * BLOCK)
#define EACH_BLOCK(key, reach) for (int key = FIRST_KEY(reach), end = (reach)->to; key < end; key += BLOCK)

INLINE void store_scores(Scratch *own, Products products, const float *query, const Keys *keys, i64 first, i64 count,
                         int key) {
  const vf scales[2] = {keys[0].scale, keys[1].scale};
  _Pragma("GCC unroll 2") for (i64 q = 0; q < count; q++) {
    float scale = ((const Query *)(query + (first + q) * QUERY_FLOATS))->scale;
    UNROLLED for (int w = 0; w < 2; w++)
      ((vf *)(own->weights[first + q] + key))[w] =
          fused(to_float(products[HIGH][w][q]), splat(256), to_float(products[LOW][w][q])) * (scales[w] * scale);
  }
}

// The products of 16 queries become scores while those of the next are under way.
static void score(Scratch *own, const float *query, const Reach *reach, int queries) {
  _Alignas(64) Keys keys[2];
  _Alignas(64) Products products[2];
  EACH_BLOCK(key, reach) {
    prepare_keys(keys, reach->keys[key / PAGE_TOKENS], reach->is_cold);
    ROLLED for (i64 next = 0, turn = 0; next < queries + 16; next += 16, turn ^= 1) {
      if (next < queries) multiply_bytes(products[turn], query + next * QUERY_FLOATS, keys);
      if (next) store_scores(own, products[!turn], query, keys, next - 16, MIN(16, queries - (next - 16)), key);
    }
  }
}

// e^x for x up to 0, to 13 bits. It is exactly 0 at -INFINITY.
INLINE vf rough_exponential(vf x) {
  vf twos = larger(splat(-127), x * 1.44269504f), shifted = twos + ROUNDER, rest = twos - (shifted - ROUNDER);
  vf power =
      fused(fused(fused(splat(0.05500893f), rest, splat(0.24221096f)), rest, splat(0.69328293f)), rest, splat(1));
  return (vf)((vu)power + ((vu)shifted << 23));
}

// Turns one query's scores into weights in bf16, which start at the beginning of its row.
static void weigh(float *scores, const Reach *reach, int q, Mix *mix) {
  vf largest = mask_scores(scores, reach, q), total = splat(0);
  if (reach->from % BLOCK >= LANES) ((vf *)scores)[reach->from / LANES - 1] = splat(-INFINITY);  // beyond the masking
  if ((reach->to - 1) % BLOCK < LANES) ((vf *)scores)[CEIL_DIV(reach->to, LANES)] = splat(-INFINITY);
  vu *weights = (vu *)scores;
  _Pragma("GCC unroll 2") EACH_BLOCK(key, reach) {
    vf both[2];
    UNROLLED for (int w = 0; w < 2; w++) {
      total += both[w] = rough_exponential(((vf *)(scores + key))[w] - largest);
      const vhalf *value_scales = (const vhalf *)(reach->keys[key / PAGE_TOKENS] + KEYS_START - PAGE_TOKENS);
      if (Q8_0) both[w] = choose(both[w] == 0, splat(0), both[w] * load_f16(value_scales + w));
    }
    *weights++ = rounded_pair(both[0], both[1]);
  }
  mix->largest = largest[0], mix->total = lanes_sum(total)[0];
}

// BLOCK columns of the segment's values. If they are cold, the next keys are fetched meanwhile.
INLINE int prepare_values(Right *values, const Reach *reach, i64 column) {
  const int from = reach->from, to = reach->to, is_cold = reach->is_cold;
  Right *block = values;
  EACH_BLOCK(key, reach) {
    const int page = key / PAGE_TOKENS;
    const Stored *rows = keys_of(reach->keys[page]) + PAGE_TOKENS * DIM + column;
    const Stored *soon = keys_of(reach->afterwards[page]) + column * PAGE_TOKENS;
    if (Q8_0 && is_cold && !column) prefetch_far(reach->afterwards[page], 2 * KEYS_START);
    _Pragma("GCC unroll 4") for (i64 i = 0; i < LANES; i++, soon += 2 * BLOCK) {
      if (is_cold) prefetch_far(soon, 2 * BLOCK * sizeof(Stored));
      UNROLLED for (int w = 0; w < 2; w++)
        block->rows[w][i] = rounded_pair(load_stored(rows + i * DIM + w * LANES),
                                         load_stored(rows + (i + LANES) * DIM + w * LANES));
    }
    for (int i = 0; i < BLOCK && (key < from || key + BLOCK > to); i++)  // what nobody sees may not even be a number
      for (int w = 0; w < 2 && (key + i < from || key + i >= to); w++)
        block->rows[w][i % LANES] &= i < LANES ? 0xffff0000 : 0xffff;
    block++;
  }
  return block - values;
}

static void mix_values(Scratch *own, const Reach *reach, int queries) {
  _Alignas(64) Right values[SEGMENT / BLOCK];
  ROLLED for (i64 column = 0; column < DIM; column += BLOCK) {
    int depth = prepare_values(values, reach, column);
    multiply((char *)((float *)own->latest->values + column), sizeof(Mix), (const char *)own->weights,
             sizeof own->weights[0], values, depth, queries);
  }
}

INLINE void take_tile(Scratch *own, const float *query, const Reach *reach, int queries) {
  configure_for(queries);
  score(own, query, reach, queries);
  for (int q = 0; q < queries; q++) weigh(own->weights[q], reach, q, &own->latest[q]);
  mix_values(own, reach, queries);
  RELEASE_TILES();
}
