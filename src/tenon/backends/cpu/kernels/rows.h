// Work within one row. `row_code.py` prints a kernel that calls several of these in turn, with every size a constant.
// A row may be read, though not written, for a vector past its end.
#pragma once
#include "kv_cache.h"
#include "maths.h"

INLINE vf constant(u32 bits) { return (vf)splat_int(bits); }

// Loads the vector at `i` of a run of `size` values, with zeros after the run's end.
INLINE vf load_within(const float *run, int i, int size) {
  vf x = *(const vf *)(run + i);
  if (size % LANES) x = choose(LANE_NUMBERS < size - i, x, splat(0));
  return x;
}

INLINE void rms_norm(float *restrict y, const float *x, const float *weight, int width, int size, float eps) {
  for (const float *end = x + width; x < end; x += size, y += size) {
    vf squares = splat(0);
    for (int i = 0; i < size; i += LANES) squares = fused(load_within(x, i, size), load_within(x, i, size), squares);
    float scale = 1 / __builtin_sqrtf(lanes_sum(squares)[0] / size + eps);
    for (int i = 0; i < size; i++) y[i] = x[i] * scale * weight[i];
  }
}

// A token's cosines, then its sines. The angle is rounded to f32, as it was when the model was trained.
// If the token has `mrope_positions`, each pair takes the one on its axis as the position.
INLINE void rope_angles(float *restrict y, const float *frequencies, int pairs, float magnitude, int position,
                        const float *mrope_positions, const float *axes) {
  for (int i = 0; i < pairs; i++) {
    float cosine, sine;
    cosine_and_sine((mrope_positions ? mrope_positions[(int)axes[i]] : position) * frequencies[i], &cosine, &sine);
    y[i] = cosine * magnitude, y[pairs + i] = sine * magnitude;
  }
}

INLINE void rope(float *restrict y, const float *x, const float *angles, int width, int pairs, int adjacent, int before,
                 int after) {
  if (before || after) copy_bytes(y, x, 4 * width);
  for (int start = before; start < width; start += before + 2 * pairs + after)
    for (int i = 0; i < pairs; i++) {
      int first = start + (adjacent ? 2 * i : i), second = first + (adjacent ? 1 : pairs);
      y[first] = x[first] * angles[i] - x[second] * angles[pairs + i];
      y[second] = x[second] * angles[i] + x[first] * angles[pairs + i];
    }
}

// Vector `v` of a row in which each value of x stands `times` times.
INLINE vf repeated(const float *x, int v, int times) {
  if (times == 1) return ((const vf *)x)[v];
  vf values = splat(x[v * LANES / times]);
  if (times % LANES)
    for (int lane = 0; lane < LANES; lane++) values[lane] = x[(v * LANES + lane) / times];
  return values;
}

INLINE void look_up_rows(float *restrict y, const float *ids, const float *table, int count, int width) {
  for (int i = 0; i < count; i++)
    if (ids[i] < 0) __builtin_memset(y + i * width, 0, 4 * width);  // the bias of an expert that another process has
    else copy_bytes(y + i * width, table + (i64)ids[i] * width, 4 * width);
}

INLINE void gather(float *restrict y, const float *x, const float *ids, int count) {
  for (int i = 0; i < count; i++) y[i] = x[(int)ids[i]];
}

INLINE float total(const float *x, int width) {
  vf sum = splat(0);
  for (int i = 0; i < width; i += LANES) sum += load_within(x, i, width);
  return lanes_sum(sum)[0];
}

INLINE void softmax(float *restrict y, const float *x, int width) {
  vf largest = splat(x[0]);
  for (int i = 0; i < width; i += LANES)
    largest = choose(LANE_NUMBERS < width - i, larger(*(const vf *)(x + i), largest), largest);
  largest = lanes_max(largest);
  for (int i = 0; i < width; i += LANES) store_some(y + i, exponential(*(const vf *)(x + i) - largest), width - i);
  float sum = total(y, width);
  for (int i = 0; i < width; i++) y[i] /= sum;
}

// `best` is room for k ranks.
INLINE void top_k(float *restrict y, const float *x, int groups, int width, int k, u64 *best) {
  for (int group = 0; group < groups; group++) {
    for (int i = 0; i < width; i++) {
      u64 rank = rank_of(x[group * width + i], group * width + i);
      if (i >= k && rank < best[k - 1]) continue;
      int at = MIN(i, k - 1);
      for (; at && best[at - 1] < rank; at--) best[at] = best[at - 1];
      best[at] = rank;
    }
    for (int i = 0; i < k; i++) y[i * groups + group] = (u32)~best[i];
  }
}

INLINE void mix(float *restrict y, const float *weights, const float *x, int sums, int parts, int width,
                int transposed) {
  for (int s = 0; s < sums; s++)
    for (int i = 0; i < width; i += LANES) {
      vf sum = splat(0);
      for (int p = 0; p < parts; p++)
        sum = fused(*(const vf *)(x + p * width + i), splat(weights[transposed ? p * sums + s : s * parts + p]), sum);
      store_some(y + s * width + i, sum, width % LANES ? width - i : LANES);
    }
}

INLINE void sinkhorn(float *restrict y, const float *x, int size, int rounds, float eps) {
  for (int i = 0; i < size; i++) softmax(y + i * size, x + i * size, size);
  for (int i = 0; i < size * size; i++) y[i] += eps;
  ROLLED for (int pass = 0; pass < 2 * rounds - 1; pass++) {
    int along = pass % 2 ? 1 : size, across = pass % 2 ? size : 1;  // columns first, then rows, and so on
    for (int line = 0; line < size; line++) {
      float sum = 0;
      for (int i = 0; i < size; i++) sum += y[line * across + i * along];
      for (int i = 0; i < size; i++) y[line * across + i * along] /= sum + eps;
    }
  }
}

// A page never holds an infinity or a NaN. Attention multiplies what is left in it from other sequences by zero.
INLINE vhalf finite_f16(vf x) { return to_f16(smaller(larger(x, splat(-65504)), splat(65504))); }

INLINE void store(const Step *step, int row, const Location *location, const float *k, const float *v, int heads,
                  int dim) {
  u16 *keys = page_at(step, step->block_tables[row], location, step->position[row]);
  int slot = step->position[row] % PAGE_TOKENS;
  for (int head = 0; head < heads; head++, k += dim, v += dim, keys += HEAD_HALVES(dim))
    for (int i = 0; i < dim; i += LANES)
      put_vectors(keys, slot, i, dim, finite_f16(load_within(k, i, dim)), finite_f16(load_within(v, i, dim)));
}

// Rounds `count` values, and zeros up to a whole vector. Returns their f16 scale, rounded up so that none clips.
INLINE u16 round_to_bytes(i8 *codes, const float *x, int count) {
#define FINITE(i) smaller(larger(load_within(x, i, count), splat(-65504)), splat(65504))
  vi largest = {0};
  for (int i = 0; i < count; i += LANES) largest = larger_int(largest, (vi)FINITE(i) & 0x7fffffff);
  vhalf scale = to_f16((vf)lanes_max_int(largest) * (1.0005f / 127) + 0x1p-24f);
  vf inverse = 1 / from_f16(scale);
  for (int i = 0; i < count; i += LANES) *(vbyte *)(codes + i) = narrowed(nearest(FINITE(i) * inverse));
  return scale[0];
}

INLINE void store_q8_0(const Step *step, int row, const Location *location, const float *k, const float *v, int heads,
                       int dim) {
  u16 *scales = page_at(step, step->block_tables[row], location, step->position[row]);
  int slot = step->position[row] % PAGE_TOKENS;
  for (int head = 0; head < heads; head++, k += dim, v += dim, scales += Q8_HEAD_HALVES(dim)) {
    i8 *keys = (i8 *)(scales + Q8_SCALES(dim)), *values = keys + PAGE_TOKENS * dim, block[KEY_BLOCK];
    for (int first = 0; first < dim; first += KEY_BLOCK) {
      int count = MIN(dim - first, KEY_BLOCK);
      scales[first / KEY_BLOCK * PAGE_TOKENS + slot] = round_to_bytes(block, k + first, count);
      for (int i = 0; i < count; i++) keys[(first + i) * PAGE_TOKENS + slot] = block[i];
    }
    scales[Q8_SCALES(dim) - PAGE_TOKENS + slot] = round_to_bytes(values + slot * PADDED(dim), v, dim);
  }
}

INLINE void store_plain(const Step *step, int row, const Location *location, const float *k, int heads, int dim,
                        int stride) {
  if ((step->position[row] + 1) % stride) return;
  vhalf *out = plain_row(step, step->block_tables[row], location, step->position[row] / stride, stride, heads, dim);
  for (int head = 0; head < heads; head++, k += dim)
    for (int i = 0; i < dim; i += LANES) *out++ = finite_f16(load_within(k, i, dim));
}

#if TARGET_AVX2
// Writes a group of a FLIPPED `Input`. See linear_avx2.c.
INLINE void flip(char *input, char *starts, int span, int group, const vf *x, vf inverse) {
  typedef VECTOR(i8, 32) Bytes;
  char *masks = starts + span / 8, *variants = masks + span;
  vpairs pairs = (vpairs)to_bytes(nearest(x[0] * inverse), nearest(x[1] * inverse), nearest(x[2] * inverse),
                                  nearest(x[3] * inverse));
  vpairs flips = (pairs ^ pairs << 8) >= 0;
  Bytes seconds = ((Bytes *)masks)[group] = (Bytes)(flips << 8);
  ((Bytes *)input)[group] = ((Bytes)pairs ^ seconds) - seconds;
  vi sums = multiply_pairs((vi)((pairs & flips) >> 8), splat_int(255 * 0x10001));
  sums -= multiply_pairs(multiply_bytes(splat_int(0x01010101), (vi)pairs), splat_int(128 * 0x10001));
  copy_bytes(starts + 4 * group, &(i32){lanes_sum_int(sums)[0]}, 4);
  vi offsets = multiply_pairs((vi)flips, splat_int((u32)-32 << 16 | (u16)-16));
  offsets = to_bytes(offsets, offsets, offsets, offsets);
  copy_bytes(variants + 8 * group, &offsets, 8);
}
#endif

// Rounds a row to 8 bits, with a scale for each span, as the `Input` of input_int.h. A NaN reaches the scale.
INLINE void quantize(char *restrict y, const float *x, int width, int span, int group, int zero, int has_minimum) {
  int flipped = TARGET_AVX2 && zero == 128, centred = TARGET_AVX2 && zero && !flipped;
  int rest_at = span + 4 + (zero && has_minimum) * 4;  // after the scale, and after `sum` if there are starts too
  int span_bytes = rest_at + MAX(4, span / group * (centred || flipped ? 4 : 2)) + flipped * span * 5 / 4;
  for (const float *end = x + width; x < end; x += span, y += span_bytes) {
    vi largest = (vi)splat(1e-30f);
    for (int i = 0; i < span; i += LANES) largest = larger_int(largest, *(const vi *)(x + i) & 0x7fffffff);
    vf limit = (vf)lanes_max_int(largest), inverse = 127 / limit;
    float scale = limit[0] * (1 / 127.f);
    copy_bytes(y + span, &scale, 4);
#if TARGET_AVX2
    UNROLLED for (int g = 0; g < span / group && flipped; g++)
      flip(y, y + rest_at, span, g, (const vf *)(x + g * group), inverse);
#endif
    UNROLLED for (int g = 0; g < span / group && (!flipped || has_minimum); g++) {
      vu sums = {0};
      UNROLLED for (int i = g * group; i < (g + 1) * group; i += LANES) {
        vi rounded = nearest(*(const vf *)(x + i) * inverse);
        if (!flipped) *(vbyte *)(y + i) = narrowed(rounded);
        sums += (vu)rounded;
      }
      i16 sum = lanes_sum_int((vi)sums)[0];
      char *after = y + rest_at;
      vi halves = (vi)sums + SWAPPED((vi)sums, 4);
      halves = (halves + SWAPPED(halves, 1)) * -zero;
      if (centred) copy_bytes(after + 4 * g, (i16[]){halves[0], halves[2]}, 4);
      else if (span > group) copy_bytes(after + 2 * (g / 4 * 4 + g % 2 * 2 + g % 4 / 2), &sum, 2);
      else if (!flipped) copy_bytes(after, &(i32){-zero * sum}, 4);
      if (has_minimum && span == group) copy_bytes(y + span + 4, &(float){scale * sum}, 4);
    }
  }
}
