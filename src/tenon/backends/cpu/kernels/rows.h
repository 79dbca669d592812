// Work within one row. `row_code.py` prints a kernel that calls several of these in turn, with every size a constant.
// A row may be read, though not written, for a vector past its end.
#pragma once
#include "kv_page.h"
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

// A position's cosines, then its sines. The angle is rounded to f32, as it was when the model was trained.
INLINE void rope_angles(float *restrict y, const float *frequencies, int pairs, float magnitude, int position) {
  for (int i = 0; i < pairs; i++) {
    float cosine, sine;
    cosine_and_sine((float)position * frequencies[i], &cosine, &sine);
    y[i] = cosine * magnitude, y[pairs + i] = sine * magnitude;
  }
}

INLINE void rope(float *restrict y, const float *x, const float *angles, int width, int pairs, int adjacent) {
  for (const float *end = x + width; x < end; x += 2 * pairs, y += 2 * pairs)
    for (int i = 0; i < pairs; i++) {
      int first = adjacent ? 2 * i : i, second = adjacent ? 2 * i + 1 : i + pairs;
      y[first] = x[first] * angles[i] - x[second] * angles[pairs + i];
      y[second] = x[second] * angles[i] + x[first] * angles[pairs + i];
    }
}

// A page never holds an infinity or a NaN. Attention multiplies what is left in it from other sequences by zero.
INLINE vhalf finite_f16(vf x) { return to_f16(smaller(larger(x, splat(-65504)), splat(65504))); }

INLINE void store(const Step *step, int row, char *layer, const float *k, const float *v, int heads, int dim) {
  int slot = step->position[row] % PAGE_TOKENS;
  for (int head = 0; head < heads; head++, k += dim, v += dim) {
    u16 *keys = keys_of(step, layer, step->page[row], head, dim), *values = values_after(keys, dim);
    for (int i = 0; i < dim; i += LANES) {
      vhalf key = finite_f16(load_within(k, i, dim));
      UNROLLED for (int lane = 0; lane < LANES; lane++)
        if (dim % LANES == 0 || i + lane < dim) keys[(i + lane) * PAGE_TOKENS + slot] = key[lane];
      *(vhalf *)(values + slot * PADDED(dim) + i) = finite_f16(load_within(v, i, dim));
    }
  }
}

// Rounds a row to 8 bits, with a scale for each span, as the `Input` of linear_int.c. A NaN reaches the scale.
INLINE void quantize(char *restrict y, const float *x, int width, int span, int group, int zero, int minimum) {
  for (const float *end = x + width; x < end; x += span, y += span + 4 + MAX(4, span / group * 2)) {
    vi largest = (vi)splat(1e-30f);
    for (int i = 0; i < span; i += LANES) largest = larger_int(largest, *(const vi *)(x + i) & 0x7fffffff);
    vf limit = (vf)lanes_max_int(largest), inverse = 127 / limit;
    float scale = limit[0] * (1 / 127.f);
    copy_bytes(y + span, &scale, 4);
    UNROLLED for (int g = 0; g < span / group; g++) {
      vu sums = {0};
      UNROLLED for (int i = g * group; i < (g + 1) * group; i += LANES) {
        vi rounded = nearest(*(const vf *)(x + i) * inverse);
        *(vbyte *)(y + i) = __builtin_convertvector(rounded, vbyte);
        sums += (vu)rounded;
      }
      i16 sum = lanes_sum_int((vi)sums)[0];
      char *after = y + span + 4;
      if (span > group) copy_bytes(after + 2 * (g / 4 * 4 + g % 2 * 2 + g % 4 / 2), &sum, 2);
      else if (minimum) copy_bytes(after, &(float){scale * sum}, 4);
      else copy_bytes(after, &(i32){-zero * sum}, 4);
    }
  }
}
