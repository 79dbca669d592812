// Quantises weights on load: the twin of the encoders in formats/quant/, which explain the formats and the search.
// Python prints a number for each format, and which of them SOURCE and TARGET are.
//
// The groups of a span of 256 values are held side by side, [value, group]. An innermost loop over the groups then
// becomes vector instructions, without reordering any sum.
#include "vector.h"

enum {
  SPAN = 256,
  GROUP = TARGET == FORMAT_Q6_K ? 16 : 32,
  GROUPS = SPAN / GROUP,
  FIVE_BITS = TARGET == FORMAT_Q5_0 || TARGET == FORMAT_Q5_1 || TARGET == FORMAT_Q5_K,
  TOP_CODE = FIVE_BITS ? 31 : 15,
  F16_INFINITY = 0x7c00,
  F32_INFINITY = 0x7f800000,
};

#define EACH_VALUE ROLLED for (int i = 0; i < GROUP; i++)
#define EACH_GROUP ROLLED for (int g = 0; g < GROUPS; g++)

typedef union {
  float value;
  u32 bits;
} FloatBits;

INLINE u32 bits_of(float value) {
  FloatBits both;
  both.value = value;
  return both.bits;
}

INLINE float float_of(u32 bits) {
  FloatBits both;
  both.bits = bits;
  return both.value;
}

INLINE float size_of(float x) { return float_of(bits_of(x) & 0x7fffffff); }
INLINE float higher(float a, float b) { return a > b ? a : b; }
INLINE float lower(float a, float b) { return a < b ? a : b; }
INLINE float clipped(float x, float least, float most) { return lower(higher(x, least), most); }
INLINE float rounded(float x) { return x + 0x1.8p23f - 0x1.8p23f; }  // to even, below 2^22

// 0 for a scale so small that it would be stored as 0 anyway.
INLINE float reciprocal(float scale) {
  const float inverse = 1 / scale;
  return size_of(inverse) > 1e38f ? 0 : inverse;
}

INLINE float half_value(u32 half) {
  const u32 size = (half & 0x7fff) << 13, finite = bits_of(float_of(size) * 0x1p112f);
  return float_of(finite | (size >= F16_INFINITY << 13 ? F32_INFINITY : 0) | (half & 0x8000) << 16);
}

// The nearest f16, which is infinite if the value is too large.
INLINE u32 half_bits(float value) {
  const u32 size = bits_of(lower(size_of(value), 65536));
  const u32 subnormal = bits_of(float_of(size) + 0.5f) - 0x3f000000;
  const u32 normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  return (size < 113 << 23 ? subnormal : normal) | (bits_of(value) >> 16 & 0x8000);
}

// This and the encoders that call it return whether a value was too large for its f16.
INLINE int store_half(u8 *to, float value) {
  const u32 half = half_bits(value);
  *(u16 *)to = half;
  return (half & 0x7fff) == F16_INFINITY;
}

// The largest magnitude, as bits: they sort as integers do, with infinity and NaN last.
INLINE u32 largest_bits(const float *values, int count) {
  int largest = 0;
  for (int i = 0; i < count; i++) {
    const int size = bits_of(values[i]) & 0x7fffffff;
    largest = size > largest ? size : largest;
  }
  return largest;
}

INLINE int encode_halves(const float *values, u8 *to) {
  ROLLED for (int i = 0; i < SPAN; i++) {
    const u32 bits = bits_of(values[i]);
    ((u16 *)to)[i] = TARGET == FORMAT_F16 ? half_bits(values[i]) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return largest_bits(values, SPAN) >= (TARGET == FORMAT_F16 ? bits_of(65520) : 0x7f7f8000);
}

// One block. `peak` is the largest magnitude of its row.
INLINE void encode_fp8(const float *values, float peak, u8 *to) {
  const float scale = peak / 448, divisor = scale > 0 ? scale : 1;
  *(u32 *)to = bits_of(scale);
  ROLLED for (int i = 0; i < BLOCK_VALUES; i++) {
    const float size = lower(size_of(values[i]) / divisor, 448);
    const u32 bits = bits_of(size), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    const u32 subnormal = bits_of(size + 0x1p14f) & 15;  // that sum's last bit counts 2^-9
    to[4 + i] = (size < 0x1p-6f ? subnormal : normal) | bits_of(values[i]) >> 31 << 7;
  }
}

INLINE int encode_q8_0(const float *values, u8 *to) {
  int overflows = 0;
  ROLLED for (int block = 0; block < SPAN / 32; block++, values += 32, to += BLOCK_BYTES) {
    const float scale = float_of(largest_bits(values, 32)) / 127, twice_inverse = 2 * reciprocal(scale);
    overflows |= store_half(to, scale);
    ROLLED for (int i = 0; i < 32; i++) {
      const int halves = (int)(values[i] * twice_inverse);
      to[2 + i] = (halves + (halves > 0)) >> 1;
    }
  }
  return overflows;
}

typedef float Groups[GROUP][GROUPS];

// Each group's value of the largest magnitude. Of two opposites, the first.
INLINE void find_extremes(Groups x, float *extreme) {
  EACH_GROUP extreme[g] = x[0][g];
  EACH_VALUE EACH_GROUP extreme[g] = size_of(x[i][g]) > size_of(extreme[g]) ? x[i][g] : extreme[g];
}

INLINE void find_ranges(Groups x, float *low, float *high) {
  EACH_GROUP low[g] = high[g] = x[0][g];
  EACH_VALUE EACH_GROUP low[g] = lower(x[i][g], low[g]), high[g] = higher(x[i][g], high[g]);
}

// Q4_0, Q4_1, Q5_0 and Q5_1, in which each group is a block.
INLINE int encode_small_blocks(const float *values, Groups x, u8 *to) {
  const int shifted = TARGET == FORMAT_Q4_1 || TARGET == FORMAT_Q5_1, middle = (TOP_CODE + 1) / 2;
  float low[GROUPS], high[GROUPS];
  if (shifted) find_ranges(x, low, high);
  else find_extremes(x, high);
  int overflows = 0;
  ROLLED for (int g = 0; g < GROUPS; g++, values += 32, to += BLOCK_BYTES) {
    const float scale = shifted ? (high[g] - low[g]) / TOP_CODE : high[g] / -middle, inverse = reciprocal(scale);
    overflows |= store_half(to, scale);
    if (shifted) overflows |= store_half(to + 2, low[g]);
    u32 codes[32], fifth_bits = 0;
    ROLLED for (int i = 0; i < 32; i++) {
      const int code = (int)(shifted ? (values[i] - low[g]) * inverse + 0.5f : values[i] * inverse + (middle + 0.5f));
      codes[i] = code < TOP_CODE ? code : TOP_CODE;
      fifth_bits |= codes[i] >> 4 << i;
    }
    for (int i = 0; FIVE_BITS && i < 4; i++) to[BLOCK_BYTES - 20 + i] = fifth_bits >> 8 * i;
    ROLLED for (int i = 0; i < 16; i++) to[BLOCK_BYTES - 16 + i] = (codes[i] & 15) | codes[16 + i] << 4;
  }
  return overflows;
}

// Rounds a number for each group to a multiple, up to `top`, of one f16 unit, which it stores.
INLINE int round_to_units(float *numbers, int *multiples, float top, u8 *to) {
  const float wanted = float_of(largest_bits(numbers, GROUPS)) / top;
  const u32 half = half_bits(wanted);
  const float unit = half_value(half + (half_value(half) * (top + 0.5f) < wanted * top)), inverse = reciprocal(unit);
  EACH_GROUP {
    const float multiple = clipped(rounded(numbers[g] * inverse), -top, top);
    multiples[g] = (int)multiple, numbers[g] = multiple * unit;
  }
  return store_half(to, unit);
}

INLINE void fit_shifted(Groups x, float *scale, float *offset) {
  const float top = TOP_CODE, steps = (float)(top + 0.45);
  float low[GROUPS], range[GROUPS], inverse[GROUPS], mean[GROUPS] = {0};
  find_ranges(x, low, range);
  EACH_GROUP low[g] = lower(low[g], 0), range[g] -= low[g], inverse[g] = reciprocal(range[g]);
  EACH_VALUE EACH_GROUP x[i][g] = (x[i][g] - low[g]) * inverse[g], mean[g] += x[i][g];
  float best_gain[GROUPS] = {0}, best_slope[GROUPS], best_mean_code[GROUPS];
  EACH_GROUP mean[g] /= GROUP, best_slope[g] = 1 / top, best_mean_code[g] = mean[g] * top;
  ROLLED for (int attempt = 0; attempt < 2; attempt++) {
    const float below = attempt ? 0 : 0.45f;
    float sum[GROUPS] = {0}, squares[GROUPS] = {0}, covariance[GROUPS] = {0};
    EACH_VALUE EACH_GROUP {
      const float centred = x[i][g] - mean[g], code = rounded(centred * steps + (mean[g] * steps - below));
      sum[g] += code, squares[g] += code * code, covariance[g] += code * centred;
    }
    EACH_GROUP {
      const float mean_code = sum[g] / GROUP;
      const float slope = covariance[g] * reciprocal(squares[g] - GROUP * (mean_code * mean_code));
      const float gain = slope * covariance[g];
      const int better = (gain > best_gain[g]) & (low[g] < 0);
      best_gain[g] = higher(gain, best_gain[g]);
      best_slope[g] = better ? slope : best_slope[g];
      best_mean_code[g] = better ? mean_code : best_mean_code[g];
    }
  }
  EACH_GROUP {
    scale[g] = best_slope[g] * range[g];
    offset[g] = (best_slope[g] * best_mean_code[g] - mean[g]) * range[g] - low[g];
  }
}

INLINE int encode_q4_k_or_q5_k(const float *values, Groups x, u8 *to) {
  float exact[GROUPS], scale[GROUPS], offset[GROUPS];
  int scales[GROUPS], offsets[GROUPS];
  fit_shifted(x, exact, offset);
  EACH_GROUP scale[g] = exact[g];
  int overflows = round_to_units(scale, scales, 63, to);
  EACH_GROUP offset[g] = higher(offset[g] + (scale[g] - exact[g]) * (TOP_CODE / 2.0f), 0);
  overflows |= round_to_units(offset, offsets, 63, to + 2);
  for (int g = 0; g < 4; g++) {
    to[4 + g] = scales[g] | scales[4 + g] >> 4 << 6;
    to[8 + g] = offsets[g] | offsets[4 + g] >> 4 << 6;
    to[12 + g] = (scales[4 + g] & 15) | offsets[4 + g] << 4;
  }
  u32 words[32] = {0}, fifth_bits[32] = {0};  // each group has a nibble, and a bit
  EACH_GROUP {
    const float inverse = reciprocal(scale[g]);
    EACH_VALUE {
      const u32 code = (int)rounded(clipped((values[32 * g + i] + offset[g]) * inverse, 0, TOP_CODE));
      words[i] |= (code & 15) << 4 * g;
      if (FIVE_BITS) fifth_bits[i] |= code >> 4 << g;
    }
  }
  if (FIVE_BITS) EACH_VALUE to[16 + i] = fifth_bits[i];
  for (int pair = 0; pair < 4; pair++) EACH_VALUE to[BLOCK_BYTES - 128 + 32 * pair + i] = words[i] >> 8 * pair;
  return overflows;
}

INLINE void fit_centred(Groups x, float *scale) {
  float peak[GROUPS], inverse[GROUPS], best_gain[GROUPS] = {0}, best_slope[GROUPS] = {0};
  find_extremes(x, peak);
  EACH_GROUP inverse[g] = reciprocal(peak[g]);
  ROLLED for (int reach = -32; reach <= -31; reach++) {
    float product[GROUPS] = {0}, squares[GROUPS] = {0};
    EACH_VALUE EACH_GROUP {
      const float unit = x[i][g] * inverse[g], code = lower(rounded(unit * reach), 31);
      product[g] += code * unit, squares[g] += code * code;
    }
    EACH_GROUP {
      const float slope = product[g] * reciprocal(squares[g]), gain = slope * product[g];
      best_slope[g] = gain > best_gain[g] ? slope : best_slope[g];
      best_gain[g] = higher(gain, best_gain[g]);
    }
  }
  EACH_GROUP scale[g] = best_slope[g] * peak[g];
}

INLINE int encode_q6_k(const float *values, Groups x, u8 *to) {
  float scale[GROUPS];
  int scales[GROUPS], codes[SPAN];
  fit_centred(x, scale);
  const int overflows = round_to_units(scale, scales, 127, to + 208);
  EACH_GROUP to[192 + g] = scales[g], scale[g] = reciprocal(scale[g]);
  EACH_GROUP EACH_VALUE codes[16 * g + i] = (int)rounded(clipped(values[16 * g + i] * scale[g], -32, 31)) + 32;
  ROLLED for (int half = 0; half < 2; half++) {
    const int *own = codes + 128 * half;
    ROLLED for (int i = 0; i < 64; i++) to[64 * half + i] = (own[i] & 15) | own[64 + i] << 4;
    ROLLED for (int i = 0; i < 32; i++)
      to[128 + 32 * half + i] = own[i] >> 4 | own[32 + i] >> 4 << 2 | own[64 + i] >> 4 << 4 | own[96 + i] >> 4 << 6;
  }
  return overflows;
}

INLINE i64 source_bytes(i64 values) { return values / SOURCE_BLOCK_VALUES * SOURCE_BLOCK_BYTES; }

INLINE void load_source(float *values, const u8 *from, int count) {
  if (SOURCE == FORMAT_Q8_0) {
    ROLLED for (int first = 0; first < count; first += 32, from += SOURCE_BLOCK_BYTES) {
      const float scale = half_value(*(const u16 *)from);
      ROLLED for (int i = 0; i < 32; i++) values[first + i] = scale * (signed char)from[2 + i];
    }
  } else {
    const u16 *halves = (const u16 *)from;
    for (int i = 0; i < count; i++)
      values[i] = SOURCE == FORMAT_F32 ? ((const float *)from)[i]
           : SOURCE == FORMAT_F16 ? half_value(halves[i])
                      : float_of((u32)halves[i] << 16);
  }
}

INLINE int quantize_span(u8 *to, const u8 *from, int count) {
  float values[SPAN];
  load_source(values, from, count);
  ROLLED for (int i = count; i < SPAN; i++) values[i] = 0;
  if (TARGET == FORMAT_F16 || TARGET == FORMAT_BF16) return encode_halves(values, to);
  if (largest_bits(values, SPAN) >= bits_of(1e30f)) return 1;  // no f16 scale reaches that, and less overflows nothing
  if (TARGET == FORMAT_Q8_0) return encode_q8_0(values, to);
  Groups x;
  EACH_VALUE for (int g = 0; g < GROUPS; g++) x[i][g] = values[g * GROUP + i];
  if (TARGET == FORMAT_Q6_K) return encode_q6_k(values, x, to);
  if (BLOCK_VALUES == SPAN) return encode_q4_k_or_q5_k(values, x, to);
  return encode_small_blocks(values, x, to);
}

// This and `quantize_fp8` return whether a value is not finite, or is too large. `blocks` has room for whole spans.
int quantize(u8 *restrict blocks, const u8 *restrict source, i64 values) {
  int refused = 0;
  for (i64 first = 0; TARGET != FORMAT_FP8 && first < values; first += SPAN)
    refused |= quantize_span(blocks + first / BLOCK_VALUES * BLOCK_BYTES, source + source_bytes(first),
                             MIN(values - first, SPAN));
  return refused;
}

// A row has one scale. That comes from `whole`, in which the rows have any columns that a shard leaves out.
int quantize_fp8(u8 *restrict blocks, const u8 *source, i64 rows, i64 columns, const u8 *whole, i64 whole_columns) {
  float values[BLOCK_VALUES];
  for (i64 row = 0; TARGET == FORMAT_FP8 && row < rows; row++) {
    u32 peak = 0;
    for (i64 column = 0; column < whole_columns; column += BLOCK_VALUES, whole += source_bytes(BLOCK_VALUES)) {
      load_source(values, whole, BLOCK_VALUES);
      const u32 largest = largest_bits(values, BLOCK_VALUES);
      peak = MAX(largest, peak);
    }
    if (peak >= F32_INFINITY) return 1;
    for (i64 column = 0; column < columns;
         column += BLOCK_VALUES, source += source_bytes(BLOCK_VALUES), blocks += BLOCK_BYTES) {
      load_source(values, source, BLOCK_VALUES);
      encode_fp8(values, float_of(peak), blocks);
    }
  }
  return 0;
}
